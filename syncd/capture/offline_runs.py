"""Tells which folders of offline W&B logs are slices of one run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from syncd.base.paths import name_of
from syncd.capture.starts import is_of_one_start, undated

_SLICE = re.compile(r"offline-run-\d{8}_\d{6}-(.+)")


@dataclass(frozen=True, slots=True)
class OfflineRun:
    """What one slice's log says of its run."""

    id: str = ""
    name: str | None = None
    group: str | None = None
    notes: str | None = None
    tags: tuple[str, ...] = ()
    config: Mapping[str, bool | int | float | str | None] = field(default_factory=dict)
    exit_code: int | None = None


def is_slice(folder: str) -> bool:
    """An online run's folder has no "offline" in its name, and its rows are on the server."""
    return bool(_SLICE.fullmatch(name_of(folder)))


def group_slices(slices: Mapping[str, OfflineRun | None], *, is_one_job: bool) -> list[list[str]]:
    """The folders of each run, the oldest first. None stands for a slice that has no row yet.

    Slices are one run if they have one id, or one name and config. Where they have neither,
    that takes the knowledge that they are of one job.
    """
    runs: dict[object, list[str]] = {}
    by_id: dict[str, list[str]] = {}
    for folder, run in sorted(slices.items()):
        if run is None and is_one_job:
            continue  # it was killed before the SDK wrote anything
        found = _SLICE.fullmatch(name_of(folder))
        run_id = found[1] if found else folder
        if run_id not in by_id:
            looks = _looks(run) if run and (run.name or run.config or is_one_job) else run_id
            by_id[run_id] = runs.setdefault(looks, [])
        by_id[run_id].append(folder)
    return list(runs.values())


def _looks(run: OfflineRun) -> object:
    settings = {k: undated(str(v)) for k, v in run.config.items() if not is_of_one_start(k)}
    return undated(run.name or ""), frozenset(settings.items())
