"""One run a trial and every row once, through the real command. SYNCD_TEST_FULL=1 runs longer."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import threading
import time

import psutil
import pytest

from tests.support.nodes import keep_lines, write_rows
from tests.support.proxy import FaultProxy
from tests.support.trackers import POST_INTERVAL
from tests.support.waiting import installed, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

FULL = bool(os.getenv("SYNCD_TEST_FULL"))


class Both:
    """Both trackers at once, which is also a test that each has a cursor of its own."""

    def __init__(self, *projects):
        self.projects = projects
        self.urls = [project.url for project in projects]

    def series(self):
        return [
            {run.name: run.series("loss") for run in project.runs()} for project in self.projects
        ]

    def show(self, **points):
        return self.series() == [points, points]

    def check(self, **points):
        for project in self.projects:
            found = [(run.name, run.series("loss")) for run in project.runs()]
            assert found == sorted(points.items()), project.kind


@pytest.fixture
def both(mlflow_project, wandb_project):
    return Both(mlflow_project, wandb_project)


@pytest.fixture
def syncd(tmp_path):
    """Starts `syncd watch`. Whatever is still running at the end of the test is killed."""
    started = []

    def start(root, urls, *options, state="state", prefix=()):
        command = [
            *prefix, installed("syncd"), "watch", root, "--state", tmp_path / state,
            "--settle", "0.2", "--interval", "0.5", "--grace", "120",
            *(f"--track={url}" for url in urls),
            *(options if "--to" in options else ("--experiment", "sweep", *options)),
        ]  # fmt: skip
        output = tmp_path / f"syncd-{len(started)}.log"
        with output.open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file)
        process.output = output.read_text
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
        assert "Traceback" not in process.output()


def ends_with(code, process):
    assert process.wait() == code, process.output()


def stop(process, code=0):
    process.send_signal(signal.SIGINT)  # SIGTERM would wait for the trainer to fall quiet
    ends_with(code, process)


@contextlib.contextmanager
def training(**logs):
    """Write to the logs until the block ends. Yields the points so far, by trial."""
    points, ended = {name: [] for name in logs}, threading.Event()

    def train():
        while True:
            for name, log in logs.items():
                points[name] += write_rows(log, [len(points[name])])
            if ended.wait(0.1):
                return

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        yield points
    finally:
        ended.set()
        trainer.join()


def wait_for_more_rows(project, daemon):
    def count():
        assert daemon.poll() is None, daemon.output()
        time.sleep(0.2)
        return sum(len(run.rows) for run in project.runs())

    before = count()
    wait_for(lambda: count() > before, timeout=120)


def test_kills_at_random_moments(both, syncd, log, tmp_path, monkeypatch):
    if FULL:
        monkeypatch.delenv(POST_INTERVAL)
        both.projects[1].control(read_lag=3)
    chance, root = random.Random(3), log.parents[1]
    with training(a=log, b=root / "b/metrics.jsonl") as points:
        for kill in range(50 if FULL else 3):
            daemon = syncd(root, both.urls)
            if kill % 3 != 2:  # the others strike while it starts and takes its runs over
                wait_for_more_rows(both.projects[1 - kill % 3], daemon)
            time.sleep(chance.uniform(0, 1.5))
            workers = psutil.Process(daemon.pid).children(recursive=True)
            daemon.kill()
            daemon.wait()
            if kill % 4 == 1:
                shutil.rmtree(tmp_path / "state", ignore_errors=True)
    ends_with(0, syncd(root, both.urls, "--once"))
    both.check(**points)
    assert not [w for w in workers if w.is_running() and w.status() != psutil.STATUS_ZOMBIE]


def test_a_log_overwritten_with_an_older_prefix(both, syncd, log):
    points = write_rows(log, range(1, 101))
    daemon = syncd(log.parents[1], both.urls)
    wait_for(lambda: both.show(a=points))
    keep_lines(log, 60)
    points += write_rows(log, range(61, 121), loss=0.25)
    stop(daemon)
    both.check(a=points)
    for project in both.projects:
        assert [row["attempt"] for row in project.run().rows] == [1] * 100 + [2] * 60
    assert both.projects[1].run().raw["summary"]["step"] == 120


def test_trackers_that_are_down_for_the_whole_training(both, syncd, log, tmp_path):
    def stored():
        copy = tmp_path / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        subprocess.run(
            [installed("syncd"), "restore", store, copy], capture_output=True, check=False
        )
        return (copy / "a" / log.name).exists() and (copy / "a" / log.name).read_text()

    store = tmp_path / "store"
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(FaultProxy(project.server)) for project in both.projects]
        urls = [p.url_at(proxy.url) for p, proxy in zip(both.projects, proxies, strict=True)]
        for proxy in proxies:
            proxy.fail(503)
        points = write_rows(log, range(20))
        daemon = syncd(log.parents[1], urls, "--to", store, "--grace", "1")
        wait_for(lambda: all(proxy.requests for proxy in proxies))
        keep_lines(log, 10)
        points += write_rows(log, range(10, 30), loss=0.25)
        wait_for(lambda: stored() == log.read_text())
        stop(daemon, code=1)
        assert "lacks 40 rows" in daemon.output()

        for proxy in proxies:
            proxy.requests.clear()
        restarted = syncd(log.parents[1], urls, "--to", store, "--once")
        wait_for(lambda: all(proxy.requests for proxy in proxies))
        for proxy in proxies:
            proxy.fail(None)
        ends_with(0, restarted)
    both.check(a=points)


def test_a_displaced_node_that_is_still_sending(both, syncd, log, tmp_path):
    moved = tmp_path / "moved/a" / log.name
    with training(a=log) as old_points:
        old = syncd(log.parents[1], both.urls)
        wait_for(lambda: all(len(seen.get("a", ())) > 3 for seen in both.series()))
        moved.parent.mkdir(parents=True)
        write_rows(moved, range(3))
        points = write_rows(moved, range(3, 30), loss=0.25)
        new = syncd(moved.parents[1], both.urls, state="state-new")
        wait_for(lambda: old.output().count("another node now sends") == 2)
        stop(old, code=1)
        ends_with(1, syncd(log.parents[1], both.urls, "--once"))
        points += write_rows(moved, range(30, 40), loss=0.25)
        stop(new)
    for project in both.projects:
        series = project.series("loss")
        from_old = [point for point in series if point not in points]
        assert [point for point in series if point in points] == points
        assert from_old == old_points["a"][: len(from_old)]


def test_training_goes_on_at_another_path_with_no_state(both, syncd, log, tmp_path):
    store, moved = tmp_path / "store", tmp_path / "moved"
    points = write_rows(log, range(20))
    ends_with(0, syncd(log.parents[1], both.urls, "--to", store, "--once"))
    subprocess.run([installed("syncd"), "restore", store, moved], check=True)
    points += write_rows(moved / "a" / log.name, range(20, 30))
    ends_with(0, syncd(moved, both.urls, "--to", store, "--once", state="state-new"))
    both.check(a=points)


def test_a_relay_with_read_only_access(both, syncd, log):
    def listing():
        return {path: path.stat().st_ctime_ns for path in (root, *root.rglob("*"))}

    root, points = log.parents[1], write_rows(log, range(5))
    # Root may write anywhere and take leases on anything, unless it gives up its capabilities.
    is_root = os.geteuid() == 0 and shutil.which("setpriv")
    prefix = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") if is_root else ()
    for path in listing() if is_root else ():
        os.chown(path, 12345, 12345)

    with log.open("a") as trainer:
        for path in listing():
            path.chmod(0o555)
        relay = syncd(root, both.urls, "--poll", prefix=prefix)
        wait_for(lambda: both.show(a=points))
        trainer.write('{"step": 5, "loss": 5.5}\n{"step": 6, "lo')
        trainer.flush()
        wait_for(lambda: both.show(a=[*points, (5, 5.5)]))
        stop(relay)
        trainer.write('ss": 6.5}\n')
    before = listing()
    ends_with(0, syncd(root, both.urls, "--once", prefix=prefix))
    both.check(a=[*points, (5, 5.5), (6, 6.5)])
    assert listing() == before
    for path in before:
        path.chmod(0o755)


def test_pauses_with_changed_hyperparameters_cost_nothing(both, syncd, log):
    def usage():
        processes = [psutil.Process(daemon.pid), *psutil.Process(daemon.pid).children(True)]
        descriptors = sum(process.num_fds() for process in processes)
        return len(processes), descriptors, sum(p.memory_info().rss for p in processes) >> 20

    def resume(pause):
        for name in names:
            (root / name).mkdir(exist_ok=True)
            (root / name / "params.json").write_text(json.dumps({"lr": 1 / (pause + 2)}))
            with (root / name / "result.json").open("a") as results:
                for since in (1, 2):
                    points[name].append((len(points[name]) + 1, pause + since / 4))
                    step, loss = points[name][-1]
                    result = {"training_iteration": step, "loss": loss, "trial_id": name}
                    results.write(json.dumps(result | {"iterations_since_restore": since}) + "\n")
        wait_for(is_shown, timeout=120)

    def is_shown():
        # During a flush, so many changes do not wait for W&B's budget of queries.
        flush = [installed("syncd"), "flush", root, "--state", root.with_name("state")]
        subprocess.call([*flush, "--timeout", "1s"])
        return both.show(**points)

    both.projects[1].control(graphql_per_minute=0)
    log.parent.rmdir()
    root, (trials, pauses) = log.parents[1], (10, 50) if FULL else (3, 4)
    names = [f"trial_{number}" for number in range(trials)]
    points = {name: [] for name in names}
    daemon = syncd(root, both.urls)
    resume(0)
    resume(1)
    processes, descriptors, memory = usage()
    for pause in range(2, pauses + 1):
        resume(pause)
    print("processes, descriptors, MiB:", (processes, descriptors, memory), "then", usage())
    assert usage()[0] == processes
    assert usage()[1] <= descriptors + 20
    assert usage()[2] <= memory + 40
    stop(daemon)
    both.check(**points)
    for run in (run for project in both.projects for run in project.runs()):
        assert run.config == {"lr": str(1 / (pauses + 2))}
        assert run.rows[-1]["attempt"] == pauses + 1
