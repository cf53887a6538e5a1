"""Checks the promises on one training, from what its root, its store and its tracker hold."""

import json
import os
import re
import shutil
import time
from collections import Counter
from pathlib import Path

from syncd import Store, SyncdError, restore
from syncd.store import File
from tests.soak.trainers import OWN_NAMES
from tests.support.command import syncd

PROMISES = {
    1: "whole or absent",
    2: "files in flight are normal",
    3: "one trial, one run; every row once",
    4: "absence erases nothing",
    5: "the trainer is not harmed",
    6: "no silent failure",
}
MOST_MEGABYTES = 400
MOST_STATE_MEGABYTES = 100


class Judge:
    patience = 180
    """Seconds. It has to cover the time-out of a hung request, on a busy machine."""

    def __init__(self, name, style, place, store, project):
        self.name, self.style, self.store, self.project = name, style, store, project
        self.life = self.safe_step = self.megabytes = self.snapshots_with_deltas = (
            self.snapshots_checked
        ) = 0
        self.broken = []
        self.audit = place / "audit"
        """Where the trainers note each row before they log it."""
        self._copy = place / "copy"

    def expect(self, promise, holds, complaint):
        finding = promise, f"{self.name}, life {self.life}: {complaint}"
        if not holds and finding not in self.broken:
            self.broken.append(finding)
            print(f"promise {promise} is broken: {finding[1]}", flush=True)

    def check_newest_snapshot(self):
        """Returns its rows."""
        step, rows = self._read_snapshot(None)
        if step is not None:
            holds = step >= self.safe_step
            self.expect(4, holds, f"the store fell from step {self.safe_step} to {step}")
            self.safe_step = step
        return rows

    def check_an_older_snapshot(self, chance):
        with Store(self.store) as store:
            if older := store.snapshots()[:-1]:
                self._read_snapshot(chance.choice(older).id)

    def check_progress(self):
        """With a sound store, a later checkpoint arrives although the trainer never rests."""
        step = self._written()[-1][0] if self._written() else 0

        def has_arrived():
            self.check_newest_snapshot()
            return self.safe_step > step

        self.expect(2, self._comes_true(has_arrived), f"no checkpoint after step {step} arrives")

    def check_outage_shows(self, root, state):
        def is_shown():
            result = syncd("status", root, "--state", state, "--json", expect=None)
            return result.returncode == 1 and json.loads(result.stdout)["problems"]

        self.expect(6, self._comes_true(is_shown), "the status does not show an outage")

    def check_resumption(self, step):
        self.expect(4, step >= self.safe_step, f"resumed at {step}, not {self.safe_step}")

    def check_memory(self, pid):
        try:
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        except OSError:
            return  # it is being started again
        self.megabytes = max(self.megabytes, int(peak[1]) >> 10 if peak else 0)
        self.expect(5, self.megabytes < MOST_MEGABYTES, f"the daemon took {self.megabytes} MB")

    def check_remains(self, root, state, log):
        """Of a life that is over."""
        faults = re.findall(r".*(?:Traceback|please report|STARTED OVER).*", log)
        self.expect(2, not faults, f"the log says {faults[:1]}")
        foreign = [path.name for path in root.rglob("*") if not _is_expected(path, root)]
        self.expect(5, not foreign, f"the root has {foreign}")
        size = sum(path.lstat().st_size for path in state.rglob("*")) >> 20
        self.expect(5, size < MOST_STATE_MEGABYTES, f"the state takes {size} MB")

    def check_exit(self, code, root, log):
        is_said = "not all is safe" in log
        self.expect(6, code == int(is_said), f"exit {code}, and the log says otherwise")
        if code != 0:
            self.check_runs(())
            return
        rows, saved = self.style.rows(root), int(re.search(r"saved (\d+)", log)[1])
        self.expect(6, self.check_newest_snapshot() == rows, "exit 0, but the stored log differs")
        self.expect(6, self.safe_step >= saved, f"exit 0, but checkpoint {saved} is not stored")
        self.check_runs(rows)

    def check_runs(self, delivered):
        runs = self.project.runs()
        self.expect(3, len(runs) <= 1, f"there are {len(runs)} runs")
        shown = Counter(point for run in runs for point in run.series("loss"))
        for rows, fault in (
            ([row for row, times in shown.items() if times > 1], "came twice"),
            ([row for row in delivered if row not in shown], "are lacking"),
            (sorted(shown.keys() - set(self._written())), "were never written"),
        ):
            self.expect(3, not rows, f"{len(rows)} rows {fault}: {rows[:3]}")

    def _read_snapshot(self, number):
        """The step of its newest checkpoint, or None if it is unusable; and its rows."""
        shutil.rmtree(self._copy, ignore_errors=True)
        with Store(self.store) as store:
            try:
                if not store.snapshots() or not store.snapshot(number).lookup(self.name):
                    return 0, []
                restore(store, self._copy, snapshot=number, path=self.name, strip=True)
                self.snapshots_with_deltas += _has_deltas(store.snapshot(number), self.name)
            except SyncdError as error:
                is_pruned = number and number not in [kept.id for kept in store.snapshots()]
                self.expect(1, is_pruned, f"a snapshot cannot be restored: {error}")
                return None, []
        self.snapshots_checked += 1
        try:
            rows = self.style.rows(self._copy)
            step = max(map(self.style.load, self.style.checkpoints(self._copy)), default=0)
            for path in self._copy.glob("progress.json"):
                json.loads(path.read_text())
        except Exception as error:  # noqa: BLE001 - whatever a torn file raises
            self.expect(1, False, f"a snapshot cannot be used: {error!r}")
            return None, []
        lacking = set(range(1, step + 1)) - {row[0] for row in rows}
        self.expect(1, not lacking, f"checkpoint {step} is ahead of its log: {sorted(lacking)[:5]}")
        return step, rows

    def _written(self):
        lines = self.audit.read_text().split("\n")[:-1] if self.audit.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def _comes_true(self, condition):
        deadline = time.monotonic() + self.patience
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(1)
        return True


def _is_expected(path, root):
    is_set_aside = os.path.relpath(path, root).startswith(".syncd-aside")
    return is_set_aside or OWN_NAMES.fullmatch(path.name)


def _has_deltas(snapshot, path):
    files = (entry for _, entry in snapshot.walk(path) if isinstance(entry, File))
    return any(extent.base for file in files for extent in file.content.extents)
