"""Many W&B runs under a cap on queries: the real SDK, against the tests' stand-in for the server.

The runs are opened by a flush with no cap. Then each logs a row every 5 s, under the cap.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import wandb_standin
from tests.support.trackers import WandbProject
from tests.support.waiting import free_port, installed, running_server

_BETWEEN_ROWS = 5
_CAP = 200


def measure(project, home, runs, seconds):
    def write(trial, step):
        with (root / f"t{trial}/metrics.jsonl").open("a") as log:
            print(json.dumps({"step": step, "loss": 1 / (step + 1), "at": time.time()}), file=log)

    root, rows = home / "root", seconds // _BETWEEN_ROWS
    for trial in range(runs):
        (root / f"t{trial}").mkdir(parents=True)
        write(trial, 0)
    syncd, where = installed("syncd"), [root, "--state", home / "state"]
    environment = os.environ | {"WANDB_API_KEY": "0123456789" * 4, "HOME": str(home)}
    project.control(graphql_per_minute=0, read_lag=3)
    command = [syncd, "watch", *where, "--track", project.url, "--experiment", "bench"]
    with subprocess.Popen(command, env=environment) as daemon:
        try:
            while subprocess.call([syncd, "flush", *where], stdout=subprocess.DEVNULL):
                assert daemon.poll() is None
            opening = _count(project.requests(), "query")
            project.control(graphql_per_minute=_CAP, counts_from=(start := time.time()))
            for turn in range(runs * rows):
                time.sleep(max(0, start + turn * _BETWEEN_ROWS / runs - time.time()))
                write(turn % runs, 1 + turn // runs)
            end = time.time()
            daemon.send_signal(signal.SIGINT)
            code = daemon.wait()
        finally:
            daemon.kill()
    steady = [request for request in project.requests() if start <= request[0] < end]
    minutes, seen = (end - start) / 60, project.runs()
    delays = [
        arrived - row["at"]
        for run in seen
        for row, arrived in zip(run.rows[1:], run.raw["arrived"][1:], strict=True)
    ]
    return {
        "complete runs": sum([r["step"] for r in run.rows] == [*range(rows + 1)] for run in seen),
        "exit code": code,
        "429s": _count(steady, "429"),
        "queries a minute": _count(steady, "query") / minutes,
        "posts a run and minute": _count(steady, "post") / minutes / runs,
        "median delay": statistics.median(delays),
        "p95 delay": statistics.quantiles(delays, n=20)[-1],
        "queries to open a run": opening / runs,
        "seconds to stop": time.time() - end,
    }


def _count(requests, kind):
    return sum(what.startswith(kind) for _, what in requests)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wandb_runs", description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seconds", type=int, default=120)
    options, port = parser.parse_args(), free_port()
    command = [sys.executable, wandb_standin.__file__, "--port", str(port)]
    with (
        tempfile.TemporaryDirectory(prefix="syncd-bench-") as home,
        running_server(command, port, Path(home, "server.log")),
    ):
        project = WandbProject(f"http://127.0.0.1:{port}")
        figures = measure(project, Path(home), options.runs, options.seconds)
    for name, figure in figures.items():
        print(f"{name:<24}{figure:8.1f}")
    if figures["complete runs"] < options.runs or figures["exit code"] or figures["429s"]:
        sys.exit("a run is incomplete, or syncd drew a 429")


if __name__ == "__main__":
    main()
