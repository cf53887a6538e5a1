"""Measures how long `tune.report` blocks a trial for one checkpoint, on a capped link to S3.

    python -m benchmarks.ray_local_first [--mib 256] [--rate 50MB/s] [--checkpoints 5]

S3 is a MinIO on loopback, which `python -m benchmarks help` installs. The trial runs on a node of
its own, and after each checkpoint it idles until the store has it.
"""

import argparse
import contextlib
import os
import socket
import statistics
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import tests.conftest  # noqa: F401 - turns telemetry off
from benchmarks.lab import BUCKET, MIB, open_lab, write_noise
from syncd.config.units import parse_rate
from tests.plugins.cluster.support import running_cluster, stored_checkpoints

CHOICES = ("s3", "local_first", "local")
_SLICE = 256 * 1024


@contextlib.contextmanager
def capped(port, rate, on_sent=lambda _: None):
    """Gives a port that leads to `port`, with `rate` bytes a second for all uploads together."""
    lock, free_at = threading.Lock(), 0.0

    def take_turn(data):
        nonlocal free_at
        on_sent(data)
        with lock:
            # The slack makes up for late wake-ups, which would lower the rate.
            free_at = due = max(free_at, time.monotonic() - 0.05) + len(data) / rate
        time.sleep(max(0, due - time.monotonic()))

    def pump(source, target, wait):
        with contextlib.suppress(OSError):
            while data := source.recv(_SLICE):
                wait(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay(client):
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pump, args=(client, server, take_turn), daemon=True).start()
            pump(server, client, lambda _: None)

    def accept(listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=listener.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=(listener,), daemon=True).start()
        yield listener.getsockname()[1]


def trial(config):
    from ray import tune

    for number in range(config["checkpoints"]):
        with tempfile.TemporaryDirectory() as directory:
            write_noise(Path(directory, "weights"), config["size"], seed=number)
            started = time.monotonic()
            tune.report({"number": number}, checkpoint=tune.Checkpoint.from_directory(directory))
            blocked = time.monotonic() - started
        while config["store"] and len(stored_checkpoints(config["store"])) <= number:
            time.sleep(0.25)
        tune.report({"blocked": blocked, "stored": time.monotonic() - started})


def measure(choice, directory, endpoint, options):
    from ray import tune

    import syncd_ray

    store = None
    if choice == "s3":
        query = f"scheme=http&region=us-east-1&endpoint_override={endpoint}"
        storage = {"storage_path": f"s3://{BUCKET}/plain?{query}"}
    elif choice == "local":
        storage = {"storage_path": str(directory / "local")}
    else:
        store = f"s3://{BUCKET}/store"
        storage = {
            "storage_path": "results",
            "storage_filesystem": syncd_ray.local_first(store, directory / "disks"),
            "callbacks": [syncd_ray.SyncdCallback(interval=1)],
        }
    (result,) = tune.Tuner(
        trial,
        param_space={"checkpoints": options.checkpoints, "size": options.mib * MIB, "store": store},
        run_config=tune.RunConfig(name="sweep", verbose=0, **storage),
    ).fit()
    if result.error:
        raise result.error
    return {key: list(result.metrics_dataframe[key].dropna()) for key in ("blocked", "stored")}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mib", type=int, default=256, help="the size of a checkpoint")
    parser.add_argument("--rate", type=parse_rate, default="50MB/s", help="the cap on uploads")
    parser.add_argument("--checkpoints", type=int, default=5, help="for the median")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="syncd-bench-")))
        lab = stack.enter_context(open_lab(directory))
        port = stack.enter_context(capped(urlsplit(lab.endpoint).port, options.rate))
        os.environ.update(
            {name: value for name, value in lab.environment.items() if name.startswith("AWS_")},
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
            XDG_STATE_HOME=str(directory / "state"),
        )
        stack.enter_context(running_cluster()).add("worker")
        found = {}
        for choice in CHOICES:
            found[choice] = measure(choice, directory, f"127.0.0.1:{port}", options)
            found[choice]["load"] = os.getloadavg()[0]
    for choice, figures in found.items():
        blocked = figures["blocked"]
        share = statistics.median(blocked) / statistics.median(found["s3"]["blocked"])
        print(
            f"{choice:<12} blocked {statistics.median(blocked):.2f} s"
            f" ({min(blocked):.2f} to {max(blocked):.2f}), {share:.3f} of s3;"
            f" stored after {statistics.median(figures['stored']):.1f} s;"
            f" load {figures['load']:.1f}"
        )


if __name__ == "__main__":
    main()
