"""Takes up what an earlier driver left of a sweep."""

import contextlib
import io
import json
import shutil
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pyarrow import fs
from ray.tune.experiment import Trial

from syncd_ray import media
from syncd_ray.files import RESULTS, TRIAL, Facts, read_facts, write_facts


def fetch_from_cloud(trial: Trial, directory: Path) -> None:
    """Ray restores no trial's files to a new node, and would replace them by shorter ones."""
    cloud = trial.storage.storage_filesystem
    for name in (TRIAL, media.FOLDER, RESULTS):
        source, target = f"{trial.path}/{name}", directory / name
        if target.exists() or (kind := cloud.get_file_info(source).type) == fs.FileType.NotFound:
            continue
        (target if kind == fs.FileType.Directory else directory).mkdir(parents=True, exist_ok=True)
        fs.copy_files(source, str(target), source_filesystem=cloud)


def fetch_pbt_logs(trial: Trial) -> None:
    """PBT appends to its lineage among the staged files, which Ray copies over the stored ones."""
    storage, staging = trial.storage.storage_filesystem, Path(trial.local_path).parent
    for entry in storage.get_file_info(fs.FileSelector(trial.storage.experiment_fs_path)):
        if fnmatch(entry.base_name, "pbt_*.txt") and not (staging / entry.base_name).exists():
            fs.copy_files(entry.path, str(staging / entry.base_name), source_filesystem=storage)


def results_of(trial: Trial) -> Iterator[dict[str, Any]]:
    """All that its storage has. Ray's own log stands in for a trial that had no callback."""
    storage = trial.storage.storage_filesystem
    logs = storage.get_file_info([f"{trial.path}/{name}" for name in (RESULTS, "result.json")])
    for log in [log for log in logs if log.size][:1]:
        with io.BufferedReader(storage.open_input_stream(log.path)) as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # a killed driver may have left half a line
                    yield json.loads(line)


class Forgotten:
    """The trials that began after Ray last saved its state, and that it therefore does not know.

    A grid or random search makes them again, with the same ids and in new directories. Other
    searchers never do.
    """

    def __init__(self, root: Path, known: Sequence[Trial]) -> None:
        directories = {Path(trial.path).name for trial in known}
        searches = {_search_of(trial.trial_id) for trial in known} - {""}
        self.returning: dict[Path, Facts] = {}
        self._gone: dict[Path, Facts] = {}
        for directory in root.iterdir():
            if directory.name not in directories and (facts := read_facts(directory)):
                returns = _search_of(facts.trial_id) in searches
                (self.returning if returns else self._gone)[directory] = facts

    def end_the_gone(self) -> None:
        for directory, facts in self._gone.items():
            if facts.state in ("running", "paused"):
                facts.state = "failed"
                write_facts(directory, facts)

    def hand_over(self, trial_id: str, directory: Path) -> None:
        """Give a trial that has returned its earlier rows, some of which may not be delivered."""
        logs = [
            old / RESULTS for old, facts in self.returning.items() if facts.trial_id == trial_id
        ]
        if (logs := [log for log in logs if log.exists()]) and not (directory / RESULTS).exists():
            longest = max(logs, key=lambda log: log.stat().st_size)
            directory.mkdir(parents=True, exist_ok=True)
            if (pictures := longest.with_name(media.FOLDER)).exists():
                shutil.copytree(pictures, directory / media.FOLDER, dirs_exist_ok=True)
            shutil.copyfile(longest, directory / RESULTS)


def _search_of(trial_id: str) -> str:
    return trial_id.rpartition("_")[0]
