"""Rows in which a command runs to its end. The tools take turns, so all meet the same machine."""

import shutil
import signal
import statistics
import time
from collections import defaultdict

from benchmarks.daemons import line, settled_daemon
from benchmarks.lab import GIB, KIB, MIB, digest_of, summary, write_noise, write_weights
from benchmarks.tools import TOOLS, Syncd

_SETTLE = 2  # seconds for which syncd waits when files are fresh


def checkpoint(lab, tools, repeats, restores=True):
    """Store 1 GiB of weights, and restore it until it is on the disk."""
    root, copy = lab.directory / "root", lab.directory / "copy"
    write_weights(root / "trial/checkpoint-0.pt", GIB)
    digest, costs = digest_of(root), defaultdict(list)
    for name, tool in _turns(lab, tools, repeats, rival="s5cmd"):
        costs["store", name].append(lab.measure(tool.store(root)))
        if restores:
            then_sync = ["sh", "-c", '"$@" && sync', "sh", *tool.restore(copy)]
            costs["restore", name].append(lab.measure(then_sync))
            assert digest_of(copy) == digest, name
            lab.discard(copy.name)
        lab.discard(tool.prefix)
    return summary(costs)


def small_files(lab, tools, repeats):
    root, costs = lab.directory / "small", defaultdict(list)
    for number in range(5000):
        write_noise(root / f"trial/samples/{number}.png", 4 * KIB)
    time.sleep(_SETTLE)
    for name, tool in _turns(lab, tools, repeats, rival="restic"):
        costs["small", name].append(lab.measure(tool.store(root)))
    return summary(costs)


def small_files_and_a_pass(lab, tools, repeats):
    """Also a daemon that is running when the files appear, from a request until the snapshot."""
    results, times = small_files(lab, tools, repeats), []
    for repeat in range(repeats):
        (root := lab.directory / f"live-{repeat}/trial").mkdir(parents=True)
        (root / "metrics.jsonl").write_bytes(line(0))
        tool = Syncd(lab, f"pass-{repeat}")
        with settled_daemon(lab, tool, root.parent, "--interval", "1h") as daemon:
            shutil.copytree(lab.directory / "small/trial/samples", root / "samples")
            time.sleep(_SETTLE)
            started = time.monotonic()
            daemon.send_signal(signal.SIGUSR1)
            while (lab.directory / "log").read_text().count("5000 changed") <= repeat:
                assert time.monotonic() < started + 60, "no snapshot has all the files"
                time.sleep(0.01)
            times.append(time.monotonic() - started)
    results["pass", "syncd"] = {"seconds": statistics.median(times), "runs": repeats}
    return results


def uploads(lab, tools, repeats):
    """The rows that are repeated over a slower line."""
    return checkpoint(lab, tools, repeats, restores=False) | small_files(lab, tools, repeats)


def large_checkpoint(lab, tools, repeats):
    """With coding on, which takes the most memory."""
    root, copy = lab.directory / "root", lab.directory / "copy"
    write_weights(root / "trial/checkpoint-1.pt", 10 * GIB)
    digest, tool = digest_of(root), Syncd(lab, "large")
    stored = lab.measure([*tool.store(root), "--compress", "on"])
    lab.discard(root.name)
    restored = lab.measure(tool.restore(copy))
    assert digest_of(copy) == digest
    return summary({("store", "syncd"): [stored], ("restore", "syncd"): [restored]})


def frozen_weights(lab, tools, repeats):
    root, costs = lab.directory / "root", defaultdict(list)
    for number in range(10):
        write_noise(root / f"trial-{number}/base.pt", 64 * MIB)
    time.sleep(_SETTLE)
    for name, tool in _turns(lab, tools, repeats):
        costs["store", name].append(lab.measure(tool.store(root)))
    return summary(costs)


def start_up(lab, tools, repeats):
    return summary({("help", "syncd"): [lab.measure(["syncd", "--help"]) for _ in range(repeats)]})


def _turns(lab, tools, repeats, rival=None):
    """A tool with an empty store for each run. Only syncd and its target's rival are repeated."""
    for repeat in range(repeats):
        for name in tools:
            if not repeat or name in ("syncd", rival):
                yield name, TOOLS[name](lab, f"{name}-{rival}-{repeat}")
