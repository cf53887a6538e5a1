"""A metrics pipeline over a directory of trials, driven as the daemon drives it."""

import json
import time

from syncd.capture.trial import Stamp, Trial
from syncd.metrics import Experiment, MetricsPipeline
from syncd.metrics.readers import Catalog

EXPERIMENT = Experiment("experiment-id", "experiment")


def write_rows(path, steps, loss=0.5, mode="a", **more):
    """Write a row for each step, and return the points that a run should get for "loss"."""
    path.parent.mkdir(parents=True, exist_ok=True)
    points = [(step, loss + step) for step in steps]
    with path.open(mode) as log:
        log.writelines(json.dumps({"step": s, "loss": value, **more}) + "\n" for s, value in points)
    return points


def keep_lines(path, count):
    """Roll a log back, in place."""
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:count]))


def trial_at(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    stamps = {str(path.relative_to(directory)): Stamp.of(path.stat()) for path in files}
    return Trial(directory.name, directory, stamps)


class Node(MetricsPipeline):
    def __init__(self, urls, root, state_dir, **options):
        options = {"experiment": lambda: EXPERIMENT, "catalog": Catalog(), "settle": 0.1} | options
        super().__init__(urls, root=root, state_dir=state_dir, **options)
        self.root = root

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.close()

    def scan(self):
        for directory in self.root.iterdir():
            self.observe(trial_at(directory))

    def sync(self, timeout=60):
        """Whether all is safe. The time-out only ends a failing test."""
        self.scan()
        deadline = time.monotonic() + timeout
        safe = self.drain(lambda: time.monotonic() > deadline)
        assert time.monotonic() < deadline, self.problems()
        return safe

    def run_status(self, name="a"):
        return next(iter(self.status().get(name, [])), None)
