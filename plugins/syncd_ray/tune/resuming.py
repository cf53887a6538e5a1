"""One call that serves the first node of a sweep and every later one."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from pyarrow import fs
from ray import tune

import syncd
from syncd.errors import StoreError, UsageError
from syncd.snapshotter import is_rolled_back
from syncd.store import TEMPORARY_PREFIX, NoSnapshotError, Snapshot
from syncd_ray import private
from syncd_ray.callback import SyncdCallback, standing_in
from syncd_ray.cluster.filesystem import place_of
from syncd_ray.cluster.place import Place
from syncd_ray.log import log
from syncd_ray.tune import arguments
from syncd_ray.tune.identity import Identity, is_behind
from syncd_ray.tune.moving import repoint_search
from syncd_ray.tune.states import STATE_FILES, newest_of
from syncd_ray.tune.takeover import PlainSweep


def restore_or_start(
    trainable: Any,
    *,
    run_config: Any,
    param_space: Any = None,
    tune_config: Any = None,
    resume_errored: bool = False,
    restart_errored: bool = False,
) -> Any:
    """A `Tuner` that goes on with the experiment if it has begun, and otherwise starts it.

    The arguments are those of `Tuner` and `Tuner.restore`. The experiment comes from the
    callback's store, unless `storage_path` has it as new or newer. A store that cannot be read
    raises `SyncdError`, since to start afresh would double the runs. So does one that holds another
    sweep. A sweep that has begun takes `callbacks` and `stop`; any other change is warned of.
    If the store has no sweep, and Ray itself has stored this one at its URL, that is taken over.
    """
    if not run_config.name:
        raise UsageError(
            "an experiment without a name cannot be found again", "give RunConfig a name"
        )
    ours = [each for each in run_config.callbacks or () if isinstance(each, SyncdCallback)]
    storage = os.path.expanduser(run_config.storage_path)
    if not run_config.storage_filesystem and "://" not in storage:
        storage = os.path.abspath(storage)
    # A URI's query stays at its end.
    base, mark, query = storage.partition("?") if "://" in storage else (storage, "", "")
    experiment = f"{base.rstrip('/')}/{run_config.name}{mark}{query}"
    filesystem, path = run_config.storage_filesystem, experiment
    if filesystem is None:
        filesystem, path = fs.FileSystem.from_uri(experiment)
    store = next((each.to for each in ours if each.to), None)
    if store and isinstance(filesystem, fs.LocalFileSystem):
        _bring_up_to_date(Path(path).resolve(), run_config.name, store)
    elif (place := place_of(filesystem)) and not _has_begun(filesystem, path):
        experiment_name = next(filter(None, (each._experiment for each in ours)), run_config.name)
        _take_into_the_store(place, filesystem, path, experiment_name)
    if not _has_begun(filesystem, path):
        run_config = arguments.remembering(run_config, param_space)
        return tune.Tuner(
            trainable, param_space=param_space, tune_config=tune_config, run_config=run_config
        )
    if isinstance(filesystem, fs.LocalFileSystem):
        repoint_search(Path(path), filesystem, path)
    with standing_in(ours):
        tuner = tune.Tuner.restore(
            experiment,
            trainable,
            param_space=param_space,
            storage_filesystem=run_config.storage_filesystem,
            resume_errored=resume_errored,
            restart_errored=restart_errored,
        )
    if private.TunerParts.is_here(tuner):
        arguments.Restored(tuner, filesystem, path).take(run_config, tune_config, param_space)
    else:
        log.warning("syncd: through Ray Client, the sweep goes on with the arguments that it had")
    return tuner


def _has_begun(filesystem: Any, path: str) -> bool:
    entries = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True))
    return bool(newest_of(entry.base_name for entry in entries))


def _bring_up_to_date(root: Path, name: str, url: str) -> None:
    # Beside the root first, so that a download that is cut short never passes for the sweep.
    partial = root.with_name(f"{TEMPORARY_PREFIX}{root.name}")
    with syncd.Store(url) as store:
        try:
            snapshot = store.snapshot()
            _check_name(root, name, url, snapshot)
        except NoSnapshotError:
            snapshot = None
        if snapshot and (is_behind(root, snapshot) or is_rolled_back(root, snapshot)):
            partial = partial.with_name(f"{partial.name}-{snapshot.id}")
            syncd.restore(store, partial, snapshot=snapshot.id, force=True)
            source = f"snapshot {snapshot.id} of {store.url}"
        elif not any(root.glob(STATE_FILES)) and (plain := _plain_sweep(url, name)):
            shutil.rmtree(partial, ignore_errors=True)
            plain.fetch(partial)
            source = f"what Ray had stored at {syncd.redact(plain.url)}"
        else:
            return
    if root.exists() and any(root.iterdir()):
        aside = root.rename(tempfile.mkdtemp(prefix=f"{root.name}.stale-", dir=root.parent))
        log.warning(
            "syncd: %s was older than the store's or rolled back, and is now %s", root, aside
        )
    partial.rename(root)
    log.info("syncd: restored %s to %s", source, root)


def _take_into_the_store(place: Place, filesystem: Any, path: str, experiment: str) -> None:
    """`local_first` restores from the store alone."""
    if not (plain := _plain_sweep(place.store, Path(path).name)):
        return
    with place.scratch() as scratch:
        plain.fetch(root := Path(scratch, "root"))
        repoint_search(root, filesystem, path)
        options = {"experiment": experiment, "trials": "*", "state": f"{scratch}/state"}
        with syncd.DaemonProcess(root, to=place.store, **options) as daemon:
            status = daemon.flush(final=True)
    if not status.is_safe:
        causes = [*status.problems, *(f"{item.path} {item.reason}" for item in status.waiting)]
        raise StoreError(f"cannot take over {plain.url}: {causes[0]}", "start the sweep again")
    log.info("syncd: the store now has what Ray had stored at %s", plain.url)


def _plain_sweep(url: str, name: str) -> PlainSweep | None:
    plain = PlainSweep.at(url, name)
    if plain and (found := Identity.of(plain.state)) and found.name not in (None, name):
        raise found.refusal(url, f"the sweep {name}")
    return plain


def _check_name(root: Path, name: str, url: str, snapshot: Snapshot) -> None:
    stored = Identity.stored_in(snapshot)
    if stored and stored.name not in (None, name):
        newest = max(root.glob(STATE_FILES), default=None)
        local = Identity.of(newest.read_bytes()) if newest else None
        if not stored.is_in(root, local.trial_ids if local else ()):
            raise stored.refusal(url, f"the sweep {name}")
