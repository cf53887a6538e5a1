"""Measure syncd beside s5cmd, rclone, restic and pyarrow, against a real MinIO on loopback.

It needs Linux, openssl, what `make bench` puts in .tools, and 22 GB of disk under TMPDIR.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import daemons, lab, report, scale, targets, tensors, trackers, transfers
from benchmarks.tools import TOOLS, Syncd


class Row(NamedTuple):
    measure: Callable
    tools: tuple[str, ...] = ("syncd",)
    repeats: int = 1
    delay: float = 0
    tls: bool = False
    rate: float | None = None


_PAIRED = ("syncd", "s5cmd", "restic")
_COPIERS = (*_PAIRED, "rclone")
ROWS = {
    "help": Row(transfers.start_up, repeats=9),
    "checkpoint": Row(transfers.checkpoint, (*TOOLS,), repeats=3),
    "tensors": Row(tensors.saves, _COPIERS),
    "link": Row(tensors.saves, _COPIERS, repeats=3, rate=targets.LINK),
    "small": Row(transfers.small_files_and_a_pass, (*TOOLS,), repeats=5),
    "distant": Row(transfers.uploads, _PAIRED, repeats=3, delay=0.03),
    "tls": Row(transfers.uploads, _PAIRED, repeats=3, tls=True),
    "large": Row(transfers.large_checkpoint),
    "safe": Row(scale.checkpoint_latency),
    "overlap": Row(scale.overlap),
    "trials": Row(scale.many_trials, repeats=5),
    "folder": Row(scale.one_folder),
    "node": Row(scale.new_node),
    "sweep": Row(daemons.sweep),
    "lines": Row(daemons.fast_trainer),
    "torn": Row(daemons.torn_copies, (*TOOLS,)),
    "latency": Row(trackers.latency),
    "backlog": Row(trackers.backlog, repeats=3),
    "log": Row(daemons.growing_log),
    "frozen": Row(transfers.frozen_weights, _PAIRED),
}


def main():
    options, started = _parse(), time.monotonic()
    waiting, failed, results = deque(options.rows or ROWS), [], {}

    def run_rows(seconds=float("inf")):
        """Also called by `sweep`, whose daemon has nothing to do for minutes."""
        end = time.monotonic() + seconds
        while waiting and time.monotonic() < end:
            row = ROWS[name := waiting.popleft()]
            if name == "sweep":
                row = row._replace(measure=partial(row.measure, meanwhile=run_rows))
            row = row._replace(
                tools=[tool for tool in row.tools if tool in (options.tool or TOOLS)],
                repeats=options.repeats or row.repeats,
            )
            try:
                _show(name, result := _measure(row))
            except Exception:  # noqa: BLE001 - the other rows are still worth having
                traceback.print_exc()
                failed.append(name)
                result = None
            results[name] = result
            if options.save:
                report.save(name, result)

    run_rows()
    print(*targets.verdicts(results), sep="\n")
    print(f"took {(time.monotonic() - started) / 60:.1f} minutes")
    if failed:
        sys.exit(f"these rows failed: {' '.join(failed)}")


def _parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    rows = f"of {', '.join(ROWS)}; by default all"
    parser.add_argument("rows", nargs="*", metavar="ROW", help=rows)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="only this; can be repeated")
    parser.add_argument("--repeats", type=int, help="runs of each tool, for the median")
    parser.add_argument("--save", action="store_true", help="rewrite docs/performance.md")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    if options.save and options.tool:
        parser.error("--save needs the figures of every tool; leave out --tool")
    if not (lab.TOOLS / "bin/minio").exists():
        parser.error(f"MinIO and the peers are not in {lab.TOOLS}; `make bench` installs them")
    return options


def _measure(row):
    started, load = time.monotonic(), os.getloadavg()[0]
    with (
        tempfile.TemporaryDirectory(prefix="syncd-bench-") as directory,
        lab.open_lab(Path(directory), delay=row.delay, rate=row.rate, tls=row.tls) as place,
    ):
        (empty := place.directory / "empty").mkdir()
        place.run(*Syncd(place, "warm").store(empty))  # compiles the bytecode, as installing does
        found = row.measure(place, row.tools, row.repeats)
    works = {}
    for (work, tool), figures in found.items():
        works.setdefault(work, {})[tool] = {name: round(v, 3) for name, v in figures.items()}
    return {"load": round(load, 1), "took": round(time.monotonic() - started), "works": works}


def _show(name, result):
    print(f"{name}: {result['took']} s, at a load of {result['load']}")
    for work, tools in result["works"].items():
        for tool, figures in tools.items():
            cells = "  ".join(f"{figure} {value:g}" for figure, value in figures.items())
            print(f"  {work:<10} {tool:<10} {cells}", flush=True)


if __name__ == "__main__":
    main()
