"""Rows that show how cost follows the work. Each is measured at one size and at ten times it."""

import json
import os
import time
from collections import defaultdict

from benchmarks.daemons import line, open_store, settled_daemon
from benchmarks.lab import MIB, summary, write_noise
from benchmarks.tools import Syncd
from tests.support.waiting import wait_for

_SHARDS, _SAVE_SECONDS = 8, 20
_SAVES = 5
_PAUSE_SECONDS = 7  # longer than syncd leaves between two checkpoints, and no part of its interval


def checkpoint_latency(lab, tools, repeats):
    """From the marker until the store has the checkpoint. The slowest of five saves counts."""
    results = {}
    for mebibytes in (1, 10):
        tool, root = _place(lab, f"latency-{mebibytes}")
        with settled_daemon(lab, tool, root):
            waits = []
            for step in range(1, _SAVES + 1):
                time.sleep(_PAUSE_SECONDS)
                write_noise(root / f"checkpoint-{step}/model.bin", mebibytes * MIB, seed=step)
                waits.append(_mark_and_wait(lab, tool, root, step))
        results[f"{mebibytes} MiB", "syncd"] = {"seconds": max(waits), "runs": _SAVES}
    return results


def overlap(lab, tools, repeats):
    """A save that takes 20 s to write, under a --bandwidth at which it takes 20 s to send."""
    results = {}
    for mebibytes in (10, 100):
        tool, root = _place(lab, f"overlap-{mebibytes}")
        rate = _SHARDS * mebibytes // _SAVE_SECONDS
        with settled_daemon(lab, tool, root, "--bandwidth", f"{rate}MiB/s"):
            (directory := root / "checkpoint-1").mkdir()
            started = time.monotonic()
            for number in range(1, _SHARDS + 1):
                with open(directory / f"model-{number:05}-of-{_SHARDS:05}.bin", "wb") as shard:
                    shard.write(os.urandom(mebibytes * MIB))
                    end = started + number * _SAVE_SECONDS / _SHARDS
                    time.sleep(max(0, end - time.monotonic()))
            seconds = _mark_and_wait(lab, tool, root, 1)
        results[f"{mebibytes} MiB", "syncd"] = {"seconds": seconds}
    return results


def many_trials(lab, tools, repeats):
    """Trials of 100 files each are stored, and then found unchanged by a new process."""
    costs = defaultdict(list)
    for trials in (100, 1000):
        _, root = _place(lab, f"trials-{trials}")
        (root / "metrics.jsonl").unlink()
        for number in range(trials):
            _write_samples(root / f"trial-{number}/samples", 99)
            (root / f"trial-{number}/metrics.jsonl").write_bytes(line(0))
        for repeat in range(repeats):
            tool = Syncd(lab, f"trials-{trials}-{repeat}")
            for work in ("store", "restart"):
                costs[f"{work} {trials}", "syncd"].append(lab.measure(tool.store(root)))
    return summary(costs)


def one_folder(lab, tools, repeats):
    results = {}
    for files in (25_000, 250_000):
        tool, root = _place(lab, f"folder-{files}")
        _write_samples(root / "samples", files)
        results[str(files), "syncd"] = lab.measure(tool.store(root))._asdict()
    return results


def new_node(lab, tools, repeats):
    """`syncd run` restores a trial that kept all of its checkpoints, around an empty command."""
    results = {}
    for checkpoints in (100, 1000):
        tool, root = _place(lab, f"node-{checkpoints}")
        for step in range(1, checkpoints + 1):
            write_noise(root / f"checkpoint-{step}/model.bin", 4096, seed=step)
            _mark(root, step)
        lab.run(*tool.store(root))
        new = root.with_name(f"{root.name}-new")
        resumed = f'test "$SYNCD_RESUME_FROM" = {new}/checkpoint-{checkpoints}'
        command = "syncd", "run", new, "--to", f"s3://{tool.place}", "--", "sh", "-c", resumed
        results[str(checkpoints), "syncd"] = lab.measure(command)._asdict()
    return results


def _place(lab, name):
    (root := lab.directory / f"root-{name}").mkdir()
    (root / "metrics.jsonl").write_bytes(line(0))
    return Syncd(lab, name), root


def _write_samples(directory, files):
    directory.mkdir(parents=True)
    for number in range(files):
        (directory / f"{number}.png").write_bytes(os.urandom(200))


def _mark(root, step):
    (root / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps({"global_step": step}))


def _mark_and_wait(lab, tool, root, step):
    def is_stored():
        time.sleep(0.1)
        return store.snapshot().lookup(f"checkpoint-{step}/trainer_state.json")

    with open_store(lab, tool.prefix) as store:
        store.snapshot()  # so that its own start is not timed
        _mark(root, step)
        marked = time.monotonic()
        wait_for(is_stored, timeout=120)
        return time.monotonic() - marked
