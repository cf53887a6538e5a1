"""Rows in which syncd runs beside a trainer. They count CPU, requests and bytes, not time."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

from benchmarks.lab import BUCKET, KIB, MIB, cpu_seconds, peak_mib
from benchmarks.tools import TOOLS, Syncd
from syncd.store import Change, File, Store, restore
from tests.end_to_end import hostile_trainer
from tests.support.waiting import wait_for

_IDLE_SECONDS = 305  # long enough for the full scan that the daemon makes every five minutes
_BUSY_SECONDS = 60  # two passes
_COPIES = 20


def line(step):
    row = {"step": step, "loss": 1 / (step + 1), "lr": 3e-4, "time": time.time()}
    return json.dumps(row).encode() + b"\n"


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def write_log(path, size):
    """About that many bytes of rows, of which no block repeats another."""
    block = b"".join(map(line, range(10_000)))
    for number in range(size // len(block) + 1):
        append(path, block.replace(b'"step": ', b'"step": %d' % (number + 1)))


def sweep(lab, tools, repeats, meanwhile):
    """1,000 trials of 100 files each: idle, then with one line appended, then with 100 active."""
    root = lab.directory / "root"
    logs = [root / f"trial-{number}/metrics.jsonl" for number in range(1000)]
    for log in logs:
        (samples := log.with_name("samples")).mkdir(parents=True)
        log.write_bytes(line(0))
        for number in range(99):
            (samples / f"{number}.png").write_bytes(os.urandom(200))
    write_log(logs[500], 200_000_000)
    tool = Syncd(lab, "sweep")
    lab.run(*tool.store(root))
    results = {}

    def cost_of(edits):
        before = lab.counts()
        for log in edits:
            append(log, line(1))
        lab.run("syncd", "flush", root, "--state", lab.directory / tool.prefix)
        requests, sent = lab.counts_since(before)
        return requests, sent / KIB

    with settled_daemon(lab, tool, root) as daemon:
        before, cpu, started = lab.counts(), cpu_seconds(daemon), time.monotonic()
        meanwhile(_IDLE_SECONDS)
        time.sleep(max(0, started + _IDLE_SECONDS - time.monotonic()))
        results["idle", "syncd"] = {
            "percent_of_a_core": 100 * (cpu_seconds(daemon) - cpu) / (time.monotonic() - started),
            "requests": lab.counts_since(before)[0],
            "peak_mib": peak_mib(daemon),
        }
    # With no pass and no prune of its own, so that each count is that of one pass.
    with settled_daemon(lab, tool, root, "--interval", "1h"):
        cost_of(logs[:1])  # the first sign of work brings a heartbeat
        audit, _ = cost_of([])  # a flush also asks the store what it has, and a pass does not
        one = [cost_of(logs[500:501]) for _ in range(5)]
        many = [cost_of(logs[start::10]) for start in range(1, 6)]
    for work, costs in (("line", one), ("active", many)):
        assert all(sent for _, sent in costs), "a flush stored nothing"
        requests, sent = map(max, zip(*costs, strict=True))
        results[work, "syncd"] = {"requests": requests - audit, "sent_kib": sent, "runs": 5}
    return results


def fast_trainer(lab, tools, repeats):
    """10,000 lines a second, each a write of its own, to a log that has 1 GB already."""
    root = lab.directory / "root"
    (log := root / "trial/metrics.jsonl").parent.mkdir(parents=True)
    write_log(log, 10**9)
    tool = Syncd(lab, "fast")
    lab.run(*tool.store(root))
    append(log, line(0))  # a daemon's first look at a changed log reads all of it
    with open(log, "ab", buffering=0) as file, settled_daemon(lab, tool, root) as daemon:
        before, cpu, started = lab.counts(), cpu_seconds(daemon), time.monotonic()
        for step in range(10_000 * _BUSY_SECONDS):
            file.write(line(step))
            if step % 100 == 0:
                time.sleep(max(0, started + step / 10_000 - time.monotonic()))
        share = (cpu_seconds(daemon) - cpu) / (time.monotonic() - started)
        requests, sent = lab.counts_since(before)
        figures = {"percent_of_a_core": 100 * share, "peak_mib": peak_mib(daemon)}
    assert sent, "the daemon stored nothing while it was measured"
    figures |= {"requests": requests, "sent_mib": sent / MIB}
    return {("lines", "syncd"): figures}


def growing_log(lab, tools, repeats):
    """Through the Python API, since a daemon would take 1,000 intervals. Nothing compresses."""
    log, content, before = _Log(), None, lab.counts()
    with open_store(lab, "log") as store:
        writer = store.writer("bench")
        for _ in range(1000):
            log.data += os.urandom(100_000)
            content = writer.upload(log, previous=content, append=True)
            writer.commit([Change("trial", {"trial/log": File(0o644, 0, content)})])
    sent = lab.counts_since(before)[1]
    restored = lab.measure(Syncd(lab, "log").restore(lab.directory / "copy"))
    assert (lab.directory / "copy/trial/log").read_bytes() == log.data
    figures = {"times_its_size_sent": sent / log.size, "requests_to_restore": restored.requests}
    return {("log", "syncd"): figures}


def torn_copies(lab, tools, repeats):
    """Each tool copies a hostile trainer's directory again and again, and each copy is judged."""
    results = {}
    for name in tools:
        root, tool = lab.directory / f"root-{name}", TOOLS[name](lab, name)
        with lab.running(sys.executable, hostile_trainer.__file__, root / "trial", 10**6, 0.5):
            time.sleep(1)
            copies = [*(_snapshots if name == "syncd" else _copies)(lab, tool, root)]
        unusable = sum(any(hostile_trainer.faults_in(copy / "trial")) for copy in copies)
        saved = sum(any(copy.glob("trial/checkpoint-*")) for copy in copies)
        assert saved, f"no copy by {name} has a checkpoint, so none could be torn"
        figures = {"copies": len(copies), "unusable": unusable, "with_a_checkpoint": saved}
        results["copies", name] = figures | {"percent_unusable": 100 * unusable / len(copies)}
    return results


def _snapshots(lab, tool, root):
    command = [*tool.watch(root), "--interval", "0.5", "--keep", "all"]
    with lab.running(*command), open_store(lab, tool.prefix) as store:
        wait_for(lambda: time.sleep(0.5) or len(store.snapshots()) >= _COPIES, timeout=300)
        for number in range(1, _COPIES + 1):
            restore(store, copy := Path(f"{root}-{number}"), snapshot=number)
            yield copy


def _copies(lab, tool, root):
    """A run that reports errors counts too: what it left is all that a lost node would leave."""
    options = {"mirror": True} if tool.prefix == "s5cmd" else {}
    for number in range(_COPIES):
        lab.run(*tool.store(root, **options), check=False)
        lab.run(*tool.restore(copy := Path(f"{root}-{number}")), check=False)
        yield copy


def open_store(lab, prefix):
    key, secret = (
        lab.environment[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
    )
    options = {"endpoint_url": lab.endpoint, "key": key, "secret": secret}
    return Store(f"s3://{BUCKET}/{prefix}", storage_options=options)


@contextlib.contextmanager
def settled_daemon(lab, tool, root, *options):
    """One that has stored all, and is through with its start."""
    flush = "syncd", "flush", root, "--state", lab.directory / tool.prefix
    with lab.running(*tool.watch(root), *options) as daemon:
        wait_for(lambda: not lab.run(*flush, check=False).returncode, timeout=600)
        earlier = -1.0
        while (cpu := cpu_seconds(daemon)) - earlier > 0.1:
            earlier = cpu
            time.sleep(2)
        yield daemon


class _Log:
    def __init__(self):
        self.data = bytearray()

    @property
    def size(self):
        return len(self.data)

    def read(self, offset, length):
        return bytes(self.data[offset : offset + length])
