"""How much `syncd run` slows a trainer that prints 100,000 lines a second.

The trainer does a fixed amount of work and prints a line, again and again, and times its own loop.
It runs bare and under `syncd run` in turn, with its output in a file, a pipe or a terminal.

That needs an idle machine. With `--busy` one trainer under `syncd run` takes turns of 2,000 lines
through the relay and past it, and leaves out its waits for a core. That shows what the relay costs
the trainer's writes, but not what syncd's processes take from the machine.
"""

import argparse
import os
import pty
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.waiting import installed

KINDS = ("file", "unbuffered-file", "pipe", "terminal")
TRAINER = """
import os, sys, time
result, (lines, work, bare) = sys.argv[1], map(int, sys.argv[2:])
def clock():
    waited = int(open("/proc/self/schedstat").read().split()[1]) / 1e9 if bare else 0
    return time.perf_counter() - waited
outputs, totals, work = [os.dup(1), bare or os.dup(1)], [0, 0], range(work)
time.sleep(0.3)
for turn in range(lines // 2000):
    os.dup2(outputs[turn % 2], 1)
    started = clock()
    for step in range(2000):
        sum(work)
        print(f"step={step} loss={1 / (step + 1):.6f} lr=0.0003 tokens/s=51234")
    sys.stdout.flush()
    totals[turn % 2] += clock() - started
open(result, "w").write("%f %f" % tuple(totals))
"""


def train(kind, lines, work, *, is_synced, is_busy):
    """The seconds of the even turns, and of the odd ones, which `is_busy` sends past the relay."""
    with tempfile.TemporaryDirectory(prefix="syncd-bench-") as directory:
        place = Path(directory)
        if "file" in kind:
            reader, output = None, os.open(place / "output", os.O_WRONLY | os.O_CREAT)
        else:
            source, output = pty.openpty() if kind == "terminal" else os.pipe()
            quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
            reader = subprocess.Popen(["cat"], stdin=source, **quiet)
            os.close(source)
        numbers = map(str, (lines, work, output if is_busy else 0))
        command = [sys.executable, "-c", TRAINER, place / "result", *numbers]
        if is_synced:
            places = [place / "root", "--to", place / "store", "--state", place / "state"]
            command = [installed("syncd"), "run", *places, "--interval", "1", "--", *command]
        env = {**os.environ, "PYTHONUNBUFFERED": "1" if "unbuffered" in kind else ""}
        subprocess.run(
            command, stdout=output, stderr=output, env=env, pass_fds=[output], check=True
        )
        os.close(output)
        if reader:
            reader.wait()
        return [*map(float, (place / "result").read_text().split())]


def measure(kind, lines, repeats, is_busy):
    """For each repeat, the seconds for `lines` with syncd and without."""

    def bare(lines, work):
        return sum(train(kind, lines, work, is_synced=False, is_busy=is_busy))

    idle, working = (bare(20_000, work) / 20_000 for work in (0, 1000))
    work = max(0, round(1000 * (1 / 100_000 - idle) / (working - idle)))
    if is_busy:
        return [train(kind, 2 * lines, work, is_synced=True, is_busy=True) for _ in range(repeats)]
    return [
        (sum(train(kind, lines, work, is_synced=True, is_busy=False)), bare(lines, work))
        for _ in range(repeats)
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.console", description=__doc__)
    parser.add_argument("--output", action="append", choices=KINDS)
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--busy", action="store_true", help="for a machine that is not idle")
    options = parser.parse_args()
    lines = options.seconds * 100_000
    for kind in options.output or KINDS:
        pairs = measure(kind, lines, options.repeats, options.busy)
        rate = lines / statistics.median(bare for _, bare in pairs)
        losses = sorted(100 * (synced / bare - 1) for synced, bare in pairs)
        print(
            f"{kind:<16} {rate:8,.0f} lines a second bare, slowed by "
            f"{statistics.median(losses):+.1f}% ({losses[0]:+.1f} to {losses[-1]:+.1f}), "
            f"at a load of {os.getloadavg()[0]:.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
