"""One training, led through life after life and fault after fault."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from tests.run.jobs import daemon_of, lose_node, wait_for_line
from tests.soak.judge import Judge
from tests.soak.trainers import STYLES
from tests.support.command import in_background, syncd, syncd_in_background

GRACE = 15
NODES = 3
FAULTS = (503, 500, "hang", "reset", "lose reply")
REPOSITORY = Path(__file__).parents[2]
STOPWATCH = Path(__file__).with_name("stopwatch.py")


class Training:
    def __init__(self, name, style, place, store, project, proxies, chance):
        self.name, self.style_name, self.style = name, style, STYLES[style]
        self.place, self.store, self.project = place, store, project
        self.disk = place
        self.proxies, self.chance = proxies, chance
        self.judge = Judge(name, self.style, place, store, project)
        self.events = Counter()
        self.slowest_exit = 0

    def live_until(self, is_over):
        while not is_over.is_set():
            self._live()
            if self.chance.random() < 0.3:
                self._sync_an_idle_node()
        with self._started(as_sidecar=False, STEPS="20") as (syncing, _):
            code = syncing.process.wait(300)
        self.judge.expect(6, code == 0, "the last life did not end well")
        self.judge.check_exit(code, self.root, syncing.log)
        states = [run.state for run in self.project.runs()]
        self.judge.expect(3, states == ["finished"], f"the runs are {states}")

    def _live(self):
        judge = self.judge
        with self._started(as_sidecar=self.chance.random() < 0.25) as (syncing, training):
            for _ in range(self.chance.randint(1, 3)):
                self._heal()
                judge.check_memory(daemon_of(syncing.process.pid) or syncing.process.pid)
                self._disturb(syncing)
                judge.check_newest_snapshot()
                judge.expect(5, training.process.poll() is None, "the trainer has ended")
                judge.expect(2, syncing.process.poll() is None, "syncd has ended")
            if self.chance.random() < 0.4:
                self.events["recovery awaited"] += 1
                self._heal()
                judge.check_progress()
            if self.chance.random() < 0.5:
                self._terminate(syncing, training)
            else:
                self.events["kill -9"] += 1
        judge.check_an_older_snapshot(self.chance)

    @contextlib.contextmanager
    def _started(self, as_sidecar, **variables):
        self.judge.life += 1
        node = self.disk / f"node-{self.chance.randrange(NODES)}"
        is_new = as_sidecar or not node.exists() or self.chance.random() < 0.4
        self.events["start on an empty node" if is_new else "start on a used node"] += 1
        if is_new:
            shutil.rmtree(node, ignore_errors=True)
        self.root, self.state = node / "root", node / "state"
        self._heal()
        environment = self._environment() | variables | {
            "LIFE": str(self.judge.life), "OUT": str(self.root), "AUDIT": str(self.judge.audit),
        }  # fmt: skip
        log = self.place / f"life-{self.judge.life}.log"
        how = {"log": log, "env": environment, "cwd": REPOSITORY}
        trainer = [sys.executable, "-m", "tests.soak.trainers", self.style_name]
        options = self._options(node)
        with contextlib.ExitStack() as stack:
            if as_sidecar:
                self.events["start as a sidecar"] += 1
                syncd("restore", self.store, self.root, "--trial", self.name, "--if-exists")
                newest = self.style.checkpoints(self.root)[-1:]
                environment["SYNCD_RESUME_FROM"] = "".join(map(str, newest))
                syncing = stack.enter_context(syncd_in_background("watch", *options, **how))
                wait_for_line(syncing, "found")
                training = stack.enter_context(in_background(*trainer, **how))
            else:
                running = syncd_in_background("run", *options, "--", *trainer, **how)
                syncing = training = stack.enter_context(running)
            stack.callback(lose_node, syncing.process)
            wait_for_line(training, "training from")
            self.judge.check_resumption(int(re.search(r"training from (\d+)", training.log)[1]))
            yield syncing, training
        self.judge.check_remains(self.root, self.state, syncing.log)

    def _disturb(self, syncing):
        daemon = daemon_of(syncing.process.pid)
        what = self.chance.choice(["store", "tracker", "daemon" if daemon else "store", None])
        if what == "daemon":
            self.events["daemon killed"] += 1
            os.kill(daemon, signal.SIGKILL)
        elif what:
            self.events[f"{what} fault"] += 1
            fault, times = self.chance.choice(FAULTS), self.chance.choice([1, 3, None])
            self.proxies[what].fail(fault, times)
            if times is None and self.chance.random() < 0.3:
                self.events["outage awaited in the status"] += 1
                self.judge.check_outage_shows(self.root, self.state)
        time.sleep(self.chance.uniform(1, 5))

    def _terminate(self, syncing, training):
        judge, pids = self.judge, [str(each.process.pid) for each in (syncing, training)]
        took = float(subprocess.check_output([sys.executable, "-IS", STOPWATCH, *pids]))
        code = syncing.process.wait(10)
        self.slowest_exit = max(self.slowest_exit, took)
        self.events[f"SIGTERM, exit {code}"] += 1
        judge.expect(6, took < GRACE + 0.5, f"took {took:.1f} s to end")
        judge.expect(5, training is syncing or training.process.wait(60) == 0, "the trainer failed")
        judge.check_exit(code, self.root, syncing.log)

    def _sync_an_idle_node(self):
        """Its files are stale, or someone has removed them, and a daemon starts there again."""
        node = self.disk / f"node-{self.chance.randrange(NODES)}"
        is_emptied = not node.exists() or self.chance.random() < 0.5
        self.events["pass over an emptied root" if is_emptied else "pass over an old root"] += 1
        if is_emptied:
            shutil.rmtree(node / "root", ignore_errors=True)
            (node / "root").mkdir(parents=True)
        self._heal()
        options = [*self._options(node), "--once"]
        result = syncd("watch", *options, env=self._environment(), expect=None)
        (self.place / f"after-life-{self.judge.life}.log").write_text(result.stderr)
        self.judge.check_newest_snapshot()
        self.judge.check_runs(())

    def _options(self, node):
        return [
            node / "root", "--to", self.store, "--trial", self.name, "--state", node / "state",
            "--track", self.project.url_at(self.proxies["tracker"].url),
            "--interval", "1", "--settle", "0.5", "--grace", GRACE,
        ]  # fmt: skip

    def _environment(self):
        return os.environ | {"AWS_ENDPOINT_URL": self.proxies["store"].url}

    def _heal(self):
        for proxy in self.proxies.values():
            proxy.fail(None)
