"""Mixes trainers, kills and faults for a given time, and checks the six promises.

    python -m tests.soak.soak --minutes 20

Two trainings share a store on moto. One feeds MLflow, and one the stand-in for W&B. A third has
a store that is put back to older states, and a disk that is filled.
"""

import argparse
import contextlib
import os
import random
import shutil
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import requests

sys.path.insert(0, str(Path(__file__).parents[2]))

import tests.conftest  # noqa: F401 - it turns the SDKs' telemetry off
from syncd import Store
from tests.soak.hardships import HardPressed, small_disk
from tests.soak.judge import PROMISES
from tests.soak.lives import GRACE, REPOSITORY, Training
from tests.support.proxy import FaultProxy
from tests.support.trackers import MlflowProject, WandbProject
from tests.support.waiting import free_port, installed, running_server

STORE = "s3://bucket/soak"


def start_servers(stack, place):
    def start(*command):
        port = free_port()
        command = [*command, str(port)]
        stack.enter_context(running_server(command, port, place / "servers.log", cwd=place))
        return f"http://127.0.0.1:{port}"

    s3 = start(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p")
    requests.put(f"{s3}/bucket", timeout=120).raise_for_status()
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        os.environ.pop(name, None)
    os.environ.update(
        AWS_ENDPOINT_URL=s3,
        AWS_ACCESS_KEY_ID="labuser",
        AWS_SECRET_ACCESS_KEY="labsecret123",
        AWS_DEFAULT_REGION="us-east-1",
        WANDB_API_KEY="0123456789" * 4,
    )
    mlflow = start(
        installed("mlflow"), "server", "--backend-store-uri", f"sqlite:///{place}/mlflow.db",
        "--workers", "1", "--host", "127.0.0.1", "--port",
    )  # fmt: skip
    wandb = start(sys.executable, REPOSITORY / "tests/support/wandb_standin.py", "--port")
    return s3, [MlflowProject(mlflow), WandbProject(wandb), MlflowProject(mlflow)]


def soak(minutes, seed, place):
    """Tells whether every promise was kept."""
    styles = random.Random(seed).sample(["rotating", "overwriting"], 2)
    with contextlib.ExitStack() as stack:
        s3, projects = start_servers(stack, place)

        def arguments(name, style, store, project):
            (place / name).mkdir()
            upstreams = {"store": s3, "tracker": project.server}
            proxies = {to: stack.enter_context(FaultProxy(url)) for to, url in upstreams.items()}
            chance = random.Random(f"{seed} {name}")
            return name, style, place / name, store, project, proxies, chance

        trainings = [
            Training(*arguments(f"{style}-{project.kind}", style, STORE, project))
            for project, style in zip(projects[:2], styles, strict=True)
        ]
        if not (can_fill := stack.enter_context(small_disk(disk := place / "disk"))):
            print("this user cannot mount a small disk, so none is filled", flush=True)
        alone = arguments("hard-pressed", "rotating", f"{STORE}-alone", projects[2])
        trainings.append(HardPressed(*alone, disk=disk, can_fill=can_fill))
        live(trainings, 60 * minutes)
        snapshots = 0
        for training in trainings[1:]:
            with Store(training.store) as store:
                verified, snapshots = store.verify(data=True), snapshots + store.snapshot().id
            training.judge.expect(1, verified.ok, f"the store is damaged: {verified.damaged}")
        return report(trainings, snapshots)


def live(trainings, seconds):
    """After Ctrl-C, or an error in one of them, the trainings still end in good order."""
    is_over = threading.Event()
    with ThreadPoolExecutor() as pool:
        lives = [pool.submit(training.live_until, is_over) for training in trainings]
        with contextlib.suppress(KeyboardInterrupt):
            wait(lives, seconds, FIRST_EXCEPTION)
        print("ending the trainings", flush=True)
        is_over.set()
    for life in lives:
        life.result()


def report(trainings, snapshots):
    for training in trainings:
        judge = training.judge
        rows = sum(len(run.rows) for run in training.project.runs())
        print(
            f"{training.name}: {judge.life} lives, {judge.safe_step} steps, {rows} rows; "
            f"{judge.snapshots_checked} snapshots restored and read, "
            f"{judge.snapshots_with_deltas} with deltas; "
            f"daemon at most {judge.megabytes} MB; "
            f"slowest exit {training.slowest_exit:.1f} s of {GRACE}"
        )
    events = sum((training.events for training in trainings), Counter(snapshot=snapshots))
    for event, times in sorted(events.items()):
        print(f"{times:6}  {event}")
    broken = Counter(promise for training in trainings for promise, _ in training.judge.broken)
    for number, promise in PROMISES.items():
        verdict = f"BROKEN {broken[number]} times" if broken[number] else "kept"
        print(f"{number}. {promise}: {verdict}")
    return not broken


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    place = Path(tempfile.mkdtemp(prefix="syncd-soak-"))
    print(f"seed {options.seed}; the logs are in {place}, and stay if anything fails", flush=True)
    if not soak(options.minutes, options.seed, place):
        sys.exit(1)
    shutil.rmtree(place)


if __name__ == "__main__":
    main()
