"""Orbax: renamed into place, or marked where a rename is not atomic."""

import re

from syncd.capture.kind import Candidate, CheckpointKind, Unproven, Verdict

_MARKER = "commit_success.txt"
_METADATA = "_CHECKPOINT_METADATA"
_UNCOMMITTED = re.compile(rb'"commit_timestamp_nsecs": ?null')


class Orbax(CheckpointKind):
    """Until the rename, its name is one of the temporary ones that are left out."""

    rank = 20

    def claims_directory(self, candidate: Candidate) -> bool:
        return _MARKER in candidate.series_entries or _METADATA in candidate.series_entries

    def judge(self, candidate: Candidate) -> Verdict:
        if _MARKER in candidate.entries:
            return Verdict(marker=_MARKER)
        if _MARKER in candidate.series_entries:
            return Verdict(lacks=f"has no {_MARKER}")
        if _METADATA not in candidate.entries:
            return Verdict(lacks=f"has no {_METADATA}")
        if _UNCOMMITTED.search((candidate.path / _METADATA).read_bytes()):
            return Unproven(doubt=f"has no commit time in its {_METADATA}")
        return Verdict(marker=_METADATA)
