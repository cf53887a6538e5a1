"""The logs that a trial's rows come from, and their order."""

from collections.abc import Sequence
from dataclasses import dataclass

from syncd.metrics.readers import names


@dataclass(frozen=True, slots=True)
class Source:
    """A log that a trial's rows come from."""

    path: str

    prefix: str = ""
    """Keeps its keys apart from the same keys in other files."""

    attempt_group: str = ""
    """Files that differ in this were written by different attempts."""

    step_key: str | None = None
    """The step, where the rows show a better one than the reader would take by its name."""

    lineage: str | None = None
    """Stands for a log that each save writes anew under another path."""

    reader: str | None = None
    """For a log that only its content shows to be in this format."""


@dataclass(frozen=True, slots=True)
class Sources:
    choice: str
    """Names the format, and any `step_key` of its files: `csv`, `jsonl:current_steps`.

    Record it, and pass it as `chosen` from then on, so that a run's axis never changes.
    """

    files: Sequence[Source]
    """Oldest first."""


def oldest_first(files: Sequence[Source]) -> list[Source]:
    started: dict[str, int] = {}
    for source in files:
        start = names.start_time(source.path)
        started[source.attempt_group] = min(start, started.get(source.attempt_group, start))
    # By names and not by mtimes, which change as files grow and when they are copied.
    return sorted(
        files,
        key=lambda source: (
            started[source.attempt_group],
            names.natural_order(source.attempt_group),
            names.start_time(source.path),
            names.natural_order(source.path),
        ),
    )
