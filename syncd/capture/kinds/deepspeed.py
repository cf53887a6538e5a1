"""DeepSpeed: `global_stepN`, named by the file `latest` once it is saved."""

import re
from collections.abc import Iterable

from syncd.capture.checkpoints.names import any_is
from syncd.capture.kind import Candidate, CheckpointKind, Unproven, Verdict

_NAME = re.compile(r"global_step\d+")
_STATES = re.compile(r"_model_states\.pt\Z")
_POINTER = "latest"


class DeepSpeed(CheckpointKind):
    rank = 30

    def claims_directory(self, candidate: Candidate) -> bool:
        return bool(_NAME.fullmatch(candidate.path.name)) or any_is(
            _STATES.search, candidate.series_entries
        )

    def judge(self, candidate: Candidate) -> Verdict:
        # `latest` precedes the last barrier, so even a named checkpoint has to settle.
        latest = candidate.path.with_name(_POINTER)
        if not latest.is_file():
            is_first = len(candidate.series) == 1  # the pointer is optional; a second one tells
            return Unproven(doubt=f"has no file {_POINTER} beside it" if is_first else None)
        named = latest.read_text(errors="replace").strip()
        if named == candidate.path.name:
            return Verdict()
        if named and latest.stat().st_mtime_ns > candidate.path.stat().st_mtime_ns:
            return Verdict()
        if (self.step(named) or 0) > (self.step(candidate.path.name) or 0):
            return Verdict()
        return Verdict(lacks=f"is not yet named by the file {_POINTER}")

    def is_pointer(self, name: str) -> bool:
        return name == _POINTER

    def pointed_to(self, pointer: bytes) -> Iterable[str]:
        if not pointer.strip():
            raise ValueError("it is empty")
        return pointer.decode(errors="replace").strip().splitlines()[:1]
