"""Replays traces with a stop after each operation, and judges what a new node would get there.

python -m tests.frameworks.replay [--faults] [--mode MODE] [TRACE...]
"""

import argparse
import contextlib
import itertools
import logging
import os
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.frameworks.oracle import Oracle, differences
from tests.frameworks.player import Player
from tests.frameworks.subject import Node
from tests.frameworks.trace import Line, read_trace, trace_names
from tests.support.command import picture

# On a disk, most of the time would go to the store's fsync.
_SCRATCH = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Stop(NamedTuple):
    mode: str
    after: Line
    faults: list[str]


class _Run:
    """A trainer and its node, from an empty root and an empty store."""

    def __init__(self, oracle, player, node):
        self.oracle, self.player, self.node = oracle, player, node
        self.had_a_checkpoint = False

    def judge(self, mode, line):
        disk, resume_from = self.node.what_a_new_node_gets()
        faults = self.oracle.faults(disk, resume_from)
        # Or storing nothing would pass.
        if not resume_from and (self.had_a_checkpoint or line.verb == "exit"):
            faults.append("there is nothing to resume from any more")
        return Stop(mode, line, faults)

    def note_what_is_safe(self):
        disk, resume_from = self.node.what_a_new_node_gets()
        self.had_a_checkpoint |= bool(resume_from) and not self.oracle.faults(disk, resume_from)


@contextlib.contextmanager
def _run(trace):
    with tempfile.TemporaryDirectory(dir=_SCRATCH, prefix="replay-") as directory:
        home = Path(directory)
        with Player(home / "out") as player, Node(player.root, home) as node:
            yield _Run(Oracle(trace, player.root, home / "oracle"), player, node)


def pauses(trace):
    """One daemon makes a pass after every operation, and sees the trainer to its end."""
    with _run(trace) as run:
        run.node.make_pass()
        for line in trace[:-1]:
            if line.is_mark:
                run.oracle.pass_mark(line)
                continue
            run.player.play(line)
            # Nobody can tell a long pause there from a finished save, so this one is short.
            is_blind = run.oracle.is_blind(picture(run.player.root), run.player.open_paths)
            run.node.make_pass(has_settled=not is_blind)
            yield run.judge("short pause" if is_blind else "pause", line)
            run.note_what_is_safe()
        yield _end_well(run, trace[-1])


def exits(trace):
    """The daemon has seen nothing before the end, as in a job shorter than its interval."""
    with _run(trace) as run:
        run.node.make_pass()
        for line in trace:
            if not line.is_mark:
                run.player.play(line)
        yield _end_well(run, trace[-1])


def _end_well(run, line):
    with run.player.dead():
        run.node.trainer_ended_well()
    stop = run.judge("exit", line)
    if difference := differences(run.node.newest_snapshot(), picture(run.player.root)):
        stop.faults.append(f"the newest snapshot is not the disk: it {difference}")
    return stop


def deaths(trace):
    """The daemon makes a pass after each save. Each death is undone, and the trainer goes on."""
    with _run(trace) as run:
        last = None
        for line in trace[:-1]:
            if line.is_mark:
                run.node.make_pass()
                run.note_what_is_safe()
                continue
            run.player.play(line)
            if line.verb == "close":  # the death before this one closed the file too
                yield last._replace(after=line)
                continue
            with run.node.undone_after(), run.player.dead():
                run.node.trainer_died()
                last = run.judge("death", line)
            yield last


def losses(trace):
    """Large uploads stick from some save on, while the trainer saves and rotates to its end.

    Each stop is the loss of the node. It fails if it does so for any number of stored saves.
    """
    stops = {}
    for number in sorted({"0", *(_save_number(line) for line in trace)} - {None}, key=int):
        for stop in _losses_after(trace, number):
            faults = [f"with uploads stuck after save {number}, {fault}" for fault in stop.faults]
            stops.setdefault(stop.after, stop._replace(faults=[])).faults.extend(faults)
    yield from stops.values()


def _losses_after(trace, number):
    start = max((at for at, line in enumerate(trace) if _save_number(line) == number), default=0)
    # Its pointer belongs to it.
    for at, line in enumerate(trace[start:], start):
        if number == "0" or (at > start and line.verb == "saved"):
            break
        if line.verb == "names":
            start = at
            break
    with _run(trace) as run:
        for line in trace[:start]:
            if line.is_mark:
                run.oracle.pass_mark(line)
            else:
                run.player.play(line)
        run.node.make_pass()
        run.note_what_is_safe()
        with run.node.large_files_stuck():
            for line in trace[start:-1]:
                if line.is_mark:
                    run.oracle.pass_mark(line)
                    continue
                run.player.play(line)
                is_blind = run.oracle.is_blind(picture(run.player.root), run.player.open_paths)
                run.node.make_pass(has_settled=not is_blind)
                yield run.judge("loss", line)


def _save_number(line):
    return line.rest.partition(" ")[0] if line.verb == "saved" else None


WAYS = {"pause": pauses, "death": deaths, "loss": losses, "exit": exits}
MODES = ("pause", "short pause", "death", "loss", "exit")


def replay(name, ways=WAYS):
    trace = read_trace(name)
    return [stop for way in ways for stop in WAYS[way](trace)]


def failures(stops):
    """A paragraph for each run of stops that fail alike."""
    for (mode, faults), group in itertools.groupby(stops, lambda stop: (stop.mode, stop.faults)):
        first, *more = group
        if faults:
            also = f", and each stop up to line {more[-1].after.number}" if more else ""
            yield "\n    ".join([f"{mode} after {first.after}{also}:", *faults])


def _row(name, stops):
    total, failing = Counter(s.mode for s in stops), Counter(s.mode for s in stops if s.faults)
    cells = [f"{failing[mode]}/{total[mode]}" for mode in MODES]
    return _cells(name, *cells, f"{failing.total()}/{total.total()}")


def _cells(name, *cells):
    return f"{name:20}" + "".join(f"{cell:>13}" for cell in cells)


def main():
    parser = argparse.ArgumentParser(description="Count the stops that fail, of all stops.")
    parser.add_argument("traces", nargs="*", default=trace_names())
    parser.add_argument("--mode", choices=WAYS, action="append")
    parser.add_argument("--faults", action="store_true", help="list each stop that fails")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(_cells("failing/stops", *MODES, "all"))
    everything = []
    for name in arguments.traces:
        stops = replay(name, arguments.mode or WAYS)
        everything += stops
        print(_row(name, stops), flush=True)
        if arguments.faults:
            print(*(f"  {failure}\n" for failure in failures(stops)), sep="", end="")
    print(_row("all", everything), f"\n{time.process_time():.0f} CPU seconds")
    return any(stop.faults for stop in everything)


if __name__ == "__main__":
    raise SystemExit(main())
