"""Counts the requests that one busy trial of Ray Tune makes to S3, for each kind of storage.

    python -m benchmarks.ray_requests [--minutes 20] [--period 5] [s3 to local_first]

S3 is a MinIO on loopback, which `python -m benchmarks help` installs. The trial reports once a
second, and its checkpoints have as many files as those of RLlib's PPO.
"""

import argparse
import contextlib
import math
import os
import re
import tempfile
import time
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

from ray import tune

import syncd_ray
import tests.conftest  # noqa: F401 - turns telemetry off
from benchmarks.lab import BUCKET, open_lab
from benchmarks.ray_local_first import capped
from tests.support.ray import running_ray

CHOICES = ("s3", "to", "local_first")
_FILES, _FILE_BYTES = 24, 32 << 10
_WARM_UP_SECONDS = 45  # in which an agent starts, also on a busy machine
_REQUEST = re.compile(rb"^[A-Z]+ /\S* HTTP/1\.1")


class Trial(tune.Trainable):
    def step(self):
        time.sleep(1)
        return {"score": self.iteration}

    def save_checkpoint(self, directory):
        for number in range(_FILES):
            Path(directory, str(number)).write_bytes(os.urandom(_FILE_BYTES))


class Window(tune.Callback):
    """Counts for some minutes in the middle of the sweep, and then ends it."""

    def __init__(self, requests, minutes):
        self.requests, self.counts, self._seconds = requests, [], 60 * minutes

    def on_trial_result(self, trial, result, **_):
        if result["training_iteration"] == 1:
            self._start = time.monotonic() + _WARM_UP_SECONDS
        if time.monotonic() >= self._start + self._seconds * len(self.counts):
            self.counts.append(len(self.requests))
        if len(self.counts) == 2:
            trial.stopping_criterion = {"training_iteration": 0}


def measure(choice, directory, endpoint, requests, options):
    store, window = f"s3://{BUCKET}/{choice}", Window(requests, options.minutes)
    storage = {
        "storage_path": str(directory),
        "callbacks": [syncd_ray.SyncdCallback(store), window],
    }
    if choice == "s3":
        query = f"scheme=http&region=us-east-1&endpoint_override={endpoint}"
        storage = {"storage_path": f"{store}?{query}", "callbacks": [window]}
    elif choice == "local_first":
        filesystem = syncd_ray.local_first(store, directory)
        storage |= {"storage_path": "results", "storage_filesystem": filesystem}
    keeping = tune.CheckpointConfig(num_to_keep=3, checkpoint_frequency=options.period)
    config = tune.RunConfig(name=choice, verbose=0, checkpoint_config=keeping, **storage)
    (result,) = tune.Tuner(Trial, run_config=config).fit()
    if result.error:
        raise result.error
    return requests[slice(*window.counts[:2])]


def price_class(request):
    """As S3 bills them: a list costs as much as a write, and a deletion nothing."""
    if request.startswith(b"DELETE") or b"?delete" in request:
        return "deletions"
    is_a_read = request.startswith((b"HEAD", b"GET")) and b"list-type" not in request
    return "reads" if is_a_read else "writes and lists"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=20, help="long enough to hold prunes")
    parser.add_argument("--period", type=int, default=5, help="iterations between checkpoints")
    parser.add_argument("choices", nargs="*", default=CHOICES)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="syncd-bench-")))
        lab = stack.enter_context(open_lab(directory))
        sent, port = [], urlsplit(lab.endpoint).port
        relay = capped(port, math.inf, lambda data: sent.extend(_REQUEST.findall(data)))
        endpoint = f"127.0.0.1:{stack.enter_context(relay)}"
        os.environ.update(
            {name: value for name, value in lab.environment.items() if name.startswith("AWS_")},
            AWS_ENDPOINT_URL=f"http://{endpoint}",
            XDG_STATE_HOME=str(directory / "state"),
        )
        stack.enter_context(running_ray())
        for choice in options.choices:
            requests = measure(choice, directory / "disk", endpoint, sent, options)
            counts = Counter(map(price_class, requests)).items()
            rates = (f"{number / options.minutes:.1f} {name}" for name, number in counts)
            print(f"{choice:<12} a minute: {', '.join(rates)}", flush=True)


if __name__ == "__main__":
    main()
