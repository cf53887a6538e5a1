"""torch.distributed.checkpoint: shards, then `.metadata`."""

import re

from syncd.capture.checkpoints.names import any_is
from syncd.capture.kind import Candidate, CheckpointKind, Unproven, Verdict

_MARKER = ".metadata"
_MEGATRONS, _MEGATRONS_LAST = "common.pt", "metadata.json"
_DATA = re.compile(r"\.distcp\Z")
_SHARD = re.compile(r"__(\d+)_\d+\.distcp")


class TorchDistributed(CheckpointKind):
    rank = 20

    def claims_directory(self, candidate: Candidate) -> bool:
        return any_is(_DATA.search, candidate.series_entries)

    def judge(self, candidate: Candidate) -> Verdict:
        if _MARKER in candidate.entries:
            if _MEGATRONS in candidate.entries and _MEGATRONS_LAST not in candidate.entries:
                return Unproven(doubt=f"has no {_MEGATRONS_LAST}")
            return Verdict(marker=_MARKER)
        # Without collectives each rank writes its own marker, and none shows that all are in.
        ranks = {shard[1] for shard in map(_SHARD.fullmatch, candidate.entries) if shard}
        if ranks and all(f"__{rank}{_MARKER}" in candidate.entries for rank in ranks):
            return Verdict()
        return Verdict(lacks=f"has no {_MARKER}")
