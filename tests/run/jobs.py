"""Jobs under `syncd run`, and the processes that they consist of."""

import contextlib
import json
import os
import shutil
import signal
import sys
import uuid
from pathlib import Path

from syncd import Store
from tests.support.command import syncd, syncd_in_background
from tests.support.waiting import wait_for

TRAINER = Path(__file__).with_name("trainer.py")


class Job:
    def __init__(self, place, *options, store=None):
        self.place = place
        self.root, self.state = place / "root", place / "state"
        self.store = store or place / "store"
        self.options = ["--to", self.store, "--state", self.state, "--settle", "0.1", *options]

    def trainer(self, *options):
        return [sys.executable, TRAINER, self.root, *options]

    def run(self, *command, options=(), **how):
        return syncd("run", self.root, *self.options, *options, "--", *command, **how)

    @contextlib.contextmanager
    def running(self, *command, options=(), **how):
        arguments = ["run", self.root, *self.options, *options, "--", *command]
        with syncd_in_background(*arguments, log=self.new_log(), **how) as job:
            try:
                yield job
            finally:
                lose_node(job.process)

    def new_log(self):
        return self.place / f"log-{uuid.uuid4().hex[:8]}"

    def move_to_a_new_node(self):
        shutil.rmtree(self.root)
        shutil.rmtree(self.state)

    def stored(self, path=""):
        """The names in a directory of the newest snapshot."""
        with Store(self.store) as store:
            return set(store.snapshot().list(path)) if store.snapshots() else set()

    def stored_steps(self):
        if "metrics.jsonl" not in self.stored():
            return []
        with Store(self.store) as store, store.snapshot().open("metrics.jsonl") as log:
            return [json.loads(line)["step"] for line in log]

    def notes(self, trial=""):
        with Store(self.store) as store:
            return store.snapshot().trial(trial).notes


def python(code):
    return [sys.executable, "-c", code]


def wait_for_line(job, text):
    def is_there():
        has_ended = job.process.poll() is not None
        assert text in job.log or not has_ended, job.log
        return text in job.log

    wait_for(is_there, timeout=180, what=repr(text))


def descendants(pid):
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, children.read_text().split())
    return found + [below for child in found for below in descendants(child)]


def daemon_of(pid):
    for child in descendants(pid):
        with contextlib.suppress(OSError):
            if b"syncd.daemon.child" in Path(f"/proc/{child}/cmdline").read_bytes():
                return child
    return None


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def lose_node(process):
    """Kill a process and all below it, with no chance for any of them to react."""
    if process.poll() is not None:
        return
    process.send_signal(signal.SIGSTOP)
    below = descendants(process.pid)
    for pid in below:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.kill()
    process.wait()
    wait_for(lambda: not any(map(is_alive, below)))
