"""A tracker in memory, for testing the core's rules quickly and with exact faults."""

import itertools
import threading
from dataclasses import dataclass, field

from syncd.metrics import Claim, Details, Receipt, RowRefusedError, RunLostError, RunView


@dataclass(eq=False)
class MemoryRun:
    tracker: "MemoryTracker" = field(repr=False)
    id: str
    url: str = "memory://run"
    rows: dict = field(default_factory=dict)
    """By position. As in W&B, a row sent to a taken position replaces the one there."""

    claimed: Claim | None = None
    details: Details = field(default_factory=lambda: Details(""))
    checkpoints: set = field(default_factory=set)
    deleted: bool = False
    rows_at_end: int | None = None

    def series(self, key="loss"):
        return [(row.step, row.values[key]) for row in self.in_order() if key in row.values]

    def attempts(self):
        return [row.attempt for row in self.in_order()]

    def in_order(self):
        return [row for _, row in sorted(self.rows.items())]

    def inspect(self):
        self._request("inspect")
        return self.view()

    def view(self):
        ended = self.details.state if self.details.state in ("finished", "failed") else None
        length = max(self.rows, default=-1) + 1
        return RunView(self.claimed, length, ended, self.details.fingerprint)

    def read_back(self, start):
        self._request("read_back")
        rows = (row for row in self.in_order() if start <= row.position < self.tracker.visible)
        return [Receipt(row.id, row.position, row.attempt) for row in rows]

    def claim(self, claim):
        self._request("claim")
        self.claimed = claim

    def send(self, rows):
        self._request("send")
        for taken, row in enumerate(rows):
            if self.tracker.refuses(row):
                if taken:
                    return taken
                raise RowRefusedError("too large")
            if not self.tracker.loses(row):
                self.rows = self.rows | {row.position: row}
        self.tracker.on_request("reply")
        return len(rows)

    def update(self, details):
        self._request("update")
        self.details = details
        self.rows_at_end = len(self.rows) if details.state == "finished" else None

    def note(self, checkpoint):
        self._request("note")
        self.checkpoints.add(checkpoint)

    def abandon(self):
        pass

    def _request(self, name):
        self.tracker.request(name)
        if self.deleted:
            raise RunLostError("deleted")


@dataclass(eq=False)
class RunWithExtras(MemoryRun):
    shown: list = field(default_factory=list)
    """Each `Extras`, with the state that the run had."""

    def printed(self):
        return {text.console: text.end for extras, _ in self.shown for text in extras.printed}

    def show(self, extras):
        self._request("show")
        self.shown.append((extras, self.details.state))

    def refer(self, checkpoint, newest):
        self._request("refer")
        self.checkpoints.add(checkpoint)

    @property
    def extras(self):
        return self.shown[-1][0]

    def lines(self):
        return [
            line for e, _ in self.shown for text in e.printed for line in text.text.splitlines()
        ]

    def samples(self):
        return [sample for extras, _ in self.shown for sample in extras.samples]


class MemoryTracker:
    def __init__(self, location="memory://", lag=0.0, kind=MemoryRun):
        self.location, self.lag, self._kind = location, lag, kind
        self.by_key, self.requests, self.visible = {}, [], 2**63
        self.on_request = self.refuses = self.loses = lambda _: False
        self._lock, self._numbers = threading.Lock(), itertools.count()

    @property
    def runs(self):
        return [run for run in self.by_key.values() if not run.deleted]

    @property
    def run(self):
        (only,) = self.runs
        return only

    def series(self, key="loss"):
        return self.run.series(key) if self.runs else []

    def fail(self, error, only=None):
        def on_request(name):
            if only in (None, name):
                raise error

        self.on_request = on_request

    def recover(self):
        self.on_request = lambda _: None

    def request(self, name):
        self.requests.append(name)
        self.on_request(name)

    def open(self, key, name):
        self.request("open")
        with self._lock:
            if key not in self.by_key or self.by_key[key].deleted:
                self.by_key = self.by_key | {key: self._kind(self, f"run-{next(self._numbers)}")}
            return self.by_key[key]

    def close(self):
        pass
