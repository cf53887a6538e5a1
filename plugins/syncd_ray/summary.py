"""Says at the end of a sweep what is safe and what is not."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from syncd import redact
from syncd_ray.log import log

if TYPE_CHECKING:
    from syncd.status import Status

_MOST_LINES = 10


def with_problem(status: "Status", problem: str) -> "Status":
    return replace(status, problems=(problem, *status.problems))


def report(status: "Status", store: str | None, root: Path) -> None:
    safe = (
        [f"snapshot {status.snapshot} is in {redact(store)}"] if store and status.snapshot else []
    )
    rows, runs = Counter[str](), Counter[str]()
    for run in (run for of_trial in status.runs.values() for run in of_trial if run.url):
        rows[run.tracker] += run.delivered
        runs[run.tracker] += 1
    safe += [f"{rows[tracker]} rows of {runs[tracker]} runs are in {tracker}" for tracker in runs]
    for warning in status.warnings[:_MOST_LINES]:
        log.warning("syncd: %s", warning)
    if status.is_safe:
        log.info("syncd: all is safe%s", _listed(safe))
    else:
        unsafe = [*status.problems, *(f"{item.path} {item.reason}" for item in status.waiting)]
        rest = f"\nSafe{_listed(safe)}" if safe else ""
        remedy = f"The files are in {root}. Restoring the sweep sends what is left."
        log.error("syncd: not all is safe%s%s\n%s", _listed(unsafe), rest, remedy)


def _listed(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return ":" * bool(lines) + "".join(f"\n  {line}" for line in [*lines[:_MOST_LINES], *more])
