"""How much `syncd run` slows a trainer that prints 100,000 lines a second.

The trainer does a fixed amount of work and prints a line, again and again, and times its own loop.
It runs bare and under `syncd run` in turn, with its output in a file, a pipe or a terminal.
"""

import argparse
import os
import pty
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.waiting import installed

RATE = 100_000
TRAINER = """
import sys, time
lines, work, result = int(sys.argv[1]), range(int(sys.argv[2])), sys.argv[3]
time.sleep(0.3)
started = time.perf_counter()
for step in range(lines):
    sum(work)
    print(f"step={step} loss={1 / (step + 1):.6f} lr=0.0003 tokens/s=51234")
sys.stdout.flush()
open(result, "w").write(str(time.perf_counter() - started))
"""


def seconds(kind, lines, work, *, options=None):
    """Of the trainer's loop. With `options` it runs under `syncd run`."""
    with tempfile.TemporaryDirectory(prefix="syncd-bench-") as directory:
        place = Path(directory)
        flags = ["-u"] if "unbuffered" in kind else []
        command = [sys.executable, *flags, "-c", TRAINER, str(lines), str(work), place / "result"]
        if options is not None:
            places = [place / "root", "--to", place / "store", "--state", place / "state"]
            command = [installed("syncd"), "run", *places, *options, "--", *command]
        if "file" in kind:
            reader, output = None, os.open(place / "output", os.O_WRONLY | os.O_CREAT)
        else:
            source, output = pty.openpty() if kind == "terminal" else os.pipe()
            quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
            reader = subprocess.Popen(["cat"], stdin=source, **quiet)
            os.close(source)
        env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
        subprocess.run(command, stdout=output, stderr=output, env=env, check=True)
        os.close(output)
        if reader:
            reader.wait()
        return float((place / "result").read_text())


def work_for_the_rate(kind):
    idle, busy = (min(seconds(kind, 20_000, n) for _ in range(2)) / 20_000 for n in (0, 1000))
    return max(0, round(1000 * (1 / RATE - idle) / (busy - idle)))


def main():
    kinds = ("file", "unbuffered-file", "pipe", "terminal")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.console", description=__doc__)
    parser.add_argument("--output", action="append", choices=kinds)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--repeats", type=int, default=5)
    arguments, started = parser.parse_args(), time.monotonic()
    lines = int(arguments.seconds * RATE)
    for kind in arguments.output or kinds:
        work = work_for_the_rate(kind)
        pairs = [
            (seconds(kind, lines, work), seconds(kind, lines, work, options=["--interval", "1"]))
            for _ in range(arguments.repeats)
        ]
        rate = lines / statistics.median(bare for bare, _ in pairs)
        losses = sorted(100 * (under / bare - 1) for bare, under in pairs)
        print(
            f"{kind:<16} {rate:8,.0f} lines a second bare, slowed by "
            f"{statistics.median(losses):+.1f}% ({losses[0]:+.1f} to {losses[-1]:+.1f})",
            flush=True,
        )
    print(f"took {time.monotonic() - started:.0f} s, at a load of {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
