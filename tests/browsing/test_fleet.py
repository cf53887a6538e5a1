"""`syncd status STORE`, on stores that are filled by hand."""

import json
import os
import struct
import time
from collections import Counter
from pathlib import Path

import pytest

from syncd.browsing.fleet import Fleet
from syncd.browsing.stores import Stores
from syncd.cli._fleet_view import render
from syncd.cli._terminal import width_of
from syncd.metrics.readers.tfrecord import checksum
from syncd.snapshotter.ranks import with_rank
from syncd.store import Change, Checkpoint, File, Limits, Store
from syncd.store.backends.local import LocalBackend
from syncd.store.heartbeats import Heartbeat, Heartbeats, Pulse
from tests.store.helpers import Bytes

FIXTURES = Path(__file__).parents[1] / "fixtures/runs"
MINUTE = 60


def rows(last, first=1):
    return "".join(f'{{"step": {n}, "loss": {1 / n}}}\n' for n in range(first, last + 1))


def change(writer, trial, files, age=0, saves=(), **fields):
    mtime = int((time.time() - age) * 1e9)
    data = {p: text.encode() if isinstance(text, str) else text for p, text in files.items()}
    entries = {f"{trial}/{p}": File(0o644, mtime, writer.upload(Bytes(data[p]))) for p in data}
    recorded = {f"{trial}/{p}": Checkpoint(*how) for p, how in dict(saves).items()}
    return Change(trial, entries, checkpoints=recorded, **fields)


def train(writer, trial="t", age=0, **fields):
    """To step 130, with a save at 100."""
    files = {"metrics.jsonl": rows(130), "step_100.pt": "w"}
    writer.commit([change(writer, trial, files, age, {"step_100.pt": ("file", 100)}, **fields)])


def beat(store, writer, trials, age=0, lead=0, root="", **fields):
    """`lead` is that of the node's clock."""
    then = time.time() - age
    fields = {"every": 300, "snapshot": writer.head.id, **fields}
    heartbeats = Heartbeats(store)
    heartbeats.take_up(writer.name, root, [o.writer for o in owners(store)])
    heartbeats.write(
        Heartbeat(writer=writer.name, root=root, time=then + lead, trials=trials, **fields)
    )
    for path in (store.local_path / "heartbeats").glob(f"{writer.name}.*") if age else ():
        os.utime(path, (then, then))


def owners(store):
    return [
        owner for trial in store.snapshot().trials().values() for owner in trial.owners.values()
    ]


def look(url, most=None, **options):
    with Stores(str(url)) as stores:
        return Fleet(stores, **options).look(most)


def only(url, **options):
    (trial,) = look(url, **options).trials
    return trial


@pytest.fixture
def long_ago(monkeypatch):
    """Runs a function with the clock set back, so that its commits are no signs of life."""

    def run(work, seconds=60 * MINUTE):
        now = time.time
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now() - seconds)
            work()

    return run


@pytest.fixture
def reads(monkeypatch):
    """Requests by folder, and all bytes."""
    counts, read = Counter(), LocalBackend.read

    def counting(self, name, span=None):
        data = read(self, name, span)
        counts.update({name.partition("/")[0]: 1, "bytes": len(data)})
        return data

    monkeypatch.setattr(LocalBackend, "read", counting)
    return counts


def test_a_live_trial(cli, store, writer, url):
    train(writer, age=5)
    beat(store, writer, {"t": Pulse("running")})
    (trial,) = json.loads(cli("status", url, "--json").out)["trials"]
    assert (trial["state"], trial["hung"], trial["node"]) == ("running", False, "a")
    assert (trial["step"], trial["at_risk"]["steps"], trial["at_risk"]["is_all"]) == (
        130,
        30,
        False,
    )
    assert 5 <= trial["step_age"] < MINUTE
    assert trial["checkpoint"]["url"] == f"syncd://t/step_100.pt::{url}"
    assert trial["curve"] == sorted(trial["curve"], reverse=True)
    assert (trial["metric"], trial["curve"][-1]) == ("loss", 1 / 130)
    assert "30+ steps" in cli("status", url).out


@pytest.mark.parametrize(
    ("minutes_since_row", "minutes_since_beat", "condition", "words"),
    [
        (60, 1, "hung", "heartbeat 60 s ago, but no new row for 60 min"),
        (60, 59, "silent", "no heartbeat for 59 min"),
        (12, 9, "running", "running"),  # it may have died, but is not seen to hang
    ],
)
@pytest.mark.parametrize("lead", [0, 7200, -7200])
def test_a_hung_trial_is_told_from_a_dead_one_whatever_its_clock(
    cli, store, writer, url, long_ago, minutes_since_row, minutes_since_beat, condition, words, lead
):
    long_ago(lambda: train(writer), minutes_since_row * MINUTE - lead)
    beat(store, writer, {"t": Pulse("running")}, minutes_since_beat * MINUTE, lead)
    assert (trial := only(url)).condition == condition
    assert trial.step_age == pytest.approx(minutes_since_row * MINUTE, abs=30)
    out = cli("status", url, expect=int(condition != "running")).out
    assert words.replace("60 s", "S") in out.replace("60 s", "S").replace("61 s", "S")
    assert "safe" not in out.replace(str(url), "")


def test_a_slow_logger_can_be_given_more_time(cli, store, writer, url, long_ago):
    long_ago(lambda: train(writer))
    beat(store, writer, {"t": Pulse("running")})
    cli("status", url, "--hung-after=2h")
    assert "give a duration" in cli("status", url, "--hung-after=long", expect=2).err


def test_a_commit_is_a_sign_of_life(store, writer, url):
    train(writer)
    beat(store, writer, {"t": Pulse("running")}, age=60 * MINUTE)
    assert only(url).state == "running"


@pytest.mark.parametrize(
    ("pulse", "fields", "shown", "code"),
    [
        (Pulse("finished"), {}, ["finished", "nothing"], 0),
        (Pulse("finished"), {"every": 300}, ["finished", "unknown"], 0),
        (Pulse("finished"), {"has_problems": True}, ["finished", "unknown"], 0),
        (Pulse("finished"), {"snapshot": 0}, ["finished", "unknown"], 0),
        (Pulse("finished", waiting=1, waiting_size=2048), {}, ["2.0 KiB not stored"], 1),
        (Pulse("paused"), {}, ["paused", "30 steps"], 0),
        (Pulse("failed"), {}, ["failed", "30 steps"], 1),
        (Pulse(), {}, ["unknown", "30 steps"], 0),
    ],
)
@pytest.mark.parametrize("root", ["", "t"])
def test_how_a_job_ended(cli, store, writer, url, long_ago, pulse, fields, shown, code, root):
    long_ago(lambda: train(writer))
    beat(store, writer, {"t": pulse}, 30 * MINUTE, root=root, **{"every": None, **fields})
    row = cli("status", url, expect=code).out.splitlines()[3]
    assert all(words in row for words in shown), row


def test_an_end_is_void_once_the_trial_goes_on(store, writer, other, url, long_ago):
    long_ago(lambda: train(writer))
    beat(store, writer, {"t": Pulse("finished")}, 30 * MINUTE, every=None)
    train(other, take_over=True)
    assert (only(url).state, only(url).node) == ("unknown", "b")
    beat(store, other, {"t": Pulse("running")})
    beat(store, writer, {"t": Pulse("failed")})  # a displaced node has no say
    assert (only(url).state, only(url).node) == ("running", "b")


def test_a_forgotten_trial_is_gone(store, writer, url):
    train(writer, "kept")
    train(writer)
    beat(store, writer, {"t": Pulse("failed")}, every=None)
    store.forget("t")
    assert only(url).name == "kept"


def test_a_trial_that_began_after_the_heartbeat_runs(store, writer, url):
    train(writer, "first", age=MINUTE)
    beat(store, writer, {"first": Pulse("finished")}, age=30)
    train(writer, "second")
    assert [(t.name, t.state) for t in look(url).trials] == [
        ("second", "running"),
        ("first", "finished"),
    ]


@pytest.mark.parametrize("content", [None, "{", "[]"])
def test_without_a_sound_heartbeat_nothing_is_claimed(store, writer, url, content):
    train(writer)
    if content:
        beat(store, writer, {"t": Pulse("finished")}, every=None)
        next((url / "heartbeats").iterdir()).write_text(content)
    assert (only(url).state, only(url).step, only(url).at_risk.is_all) == ("unknown", 130, False)


@pytest.mark.parametrize(
    ("folder", "step", "metric"),
    [
        ("huggingface", 6, "train/loss"),
        ("huggingface/checkpoint-4", 4, "loss"),
        ("lightning", 5, "train_loss"),
        ("keras", 2, "loss"),
    ],
)
def test_the_logs_of_real_frameworks(writer, url, folder, step, metric):
    top = FIXTURES / folder
    files = {str(p.relative_to(top)): p.read_bytes() for p in top.rglob("*") if p.is_file()}
    writer.commit([change(writer, "t", files)])
    assert (only(url).step, only(url).metric) == (step, metric)


def events(last):
    def frame(step):
        value = b"\x0a\x04loss\x15" + struct.pack("<f", 1 / step)
        summary = b"\x0a" + bytes([len(value)]) + value
        varint = bytes([step & 127 | 128, step >> 7 & 127 | 128, step >> 14])
        data = b"\x09" + bytes(8) + b"\x10" + varint + b"\x2a" + bytes([len(summary)]) + summary
        head = struct.pack("<Q", len(data))
        return head + struct.pack("<I", checksum(head)) + data + struct.pack("<I", checksum(data))

    return b"".join(map(frame, range(1, last + 1)))


def table(last):
    return "loss,step\n" + "".join(f"{1 / n},{n}\n" for n in range(1, last + 1))


def trainer_state(last):
    history = [{"loss": 1 / n, "step": n} for n in range(1, last + 1)]
    return json.dumps({"log_history": history, "stateful_callbacks": {"a": {"b": 1}}}, indent=2)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("metrics.jsonl", rows),
        ("metrics.csv", table),
        ("events.out.tfevents.1.host", events),
        ("trainer_state.json", trainer_state),
    ],
)
def test_only_the_end_of_a_long_log_is_read(url, reads, name, make):
    with Store(url, limits=Limits(chunk_size=4096)) as store:
        writer = store.writer("a")
        writer.commit([change(writer, "t", {name: make(20_000)})])
        pieces = len(store.snapshot().lookup(f"t/{name}").content.extents)
    reads.clear()
    assert ((trial := only(url)).step, trial.curve[-1]) == (20_000, pytest.approx(1 / 20_000))
    assert trial.curve[0] < 1 / 10_000
    assert reads["packs"] < 30 < pieces / 4


def test_a_thousand_trials_take_few_requests(url, reads):
    with Store(url) as store:
        writer = store.writer("a")
        writer.commit(
            [change(writer, f"t{n}", {"metrics.csv": table(n % 7 + 1)}) for n in range(1000)]
        )
        heartbeats = Heartbeats(store)
        for n in range(1000):  # as the tasks of an array leave them
            trials = {f"t{n}": Pulse("failed" if n == 700 else "finished")}
            fields = {"time": time.time(), "every": None, "snapshot": 1, "trials": trials}
            heartbeats._listed = []
            heartbeats.write(Heartbeat(writer="a", root=f"t{n}", **fields))
    reads.clear()
    view = look(url)
    assert view.counts == {"failed": 1, "finished": 999}
    assert [(t.name, t.step) for t in view.trials[:3]] == [("t700", 1), ("t0", 1), ("t1", 2)]
    assert reads.total() - reads["bytes"] < 10


def test_the_worst_trials_are_those_that_are_shown(cli, store, writer, url):
    for trial in "abc":
        train(writer, trial)
    beat(store, writer, {"a": Pulse("finished"), "b": Pulse("running"), "c": Pulse("failed")})
    lines = cli("status", url, "--top=2", expect=1).out.splitlines()
    assert [line.split()[:2] for line in lines[3:5]] == [["c", "failed"], ["b", "running"]]
    assert lines[-2:] == [
        "and 1 more, which --top 3 shows",
        "3 trials: 1 failed, 1 running, 1 finished",
    ]


def test_a_second_look_fetches_nothing_that_stands(store, writer, url, reads):
    train(writer)
    beat(store, writer, {"t": Pulse("running")})
    with Stores(str(url)) as stores:
        fleet = Fleet(stores)
        fleet.look()
        reads.clear()
        assert fleet.look().trials[0].step == 130
        assert not reads
        writer.commit([change(writer, "t", {"metrics.jsonl": rows(140)})])
        assert fleet.look().trials[0].step == 140


@pytest.mark.parametrize("width", [40, 60, 160])
def test_names_stay_text_and_lines_fit(store, writer, url, width):
    log = '{"step": 1, "\\u001b[2Jloss": 1e308}\n{"step": 2, "\\u001b[2Jloss": -1e308}\n'
    log += '{"step": 3, "\\u001b[2Jloss": NaN}\n'
    writer.commit([change(writer, "\x1b]0;x\x07\udcff", {"metrics.jsonl": log})])
    lines = render(look(url), width)[2:]
    assert all(line.isprintable() and width_of(line) <= width for line in lines)
    assert "█▁! nan" in "\n".join(lines)


def test_a_root_with_a_store_in_it_is_still_a_root(cli, writer, tmp_path):
    train(writer)
    result = cli("status", tmp_path, "--json", expect=1)
    assert json.loads(result.out)["daemon"]["state"] == "absent"
    assert f"file://{tmp_path}" in result.err
    assert "store/t " in cli("status", f"file://{tmp_path}").out


@pytest.mark.slow
@pytest.mark.parametrize("cloud", ["s3", "gcs", "azure"])
def test_the_clock_is_the_buckets(request, monkeypatch, cloud):
    url = request.getfixturevalue(f"{cloud}_url")
    with Store(url) as store:
        train(writer := store.writer("a"))
        beat(store, writer, {"t": Pulse("running")})
    now = time.time
    ahead = type("Clock", (), {"time": staticmethod(lambda: now() + 3600)})
    for module in ("clouds", "retrying"):  # the reader's clock, but not that of the signatures
        monkeypatch.setattr(f"syncd.store.backends.{module}.time", ahead)
    assert (trial := only(url)).state == "running"
    assert trial.heartbeat_age < MINUTE


@pytest.mark.parametrize(
    ("pulse", "every", "risk"),
    [
        (Pulse("finished"), None, (0, True)),
        (Pulse("finished", waiting=2), None, (2, False)),
        (Pulse("running"), 300, (0, False)),
        (None, None, (0, False)),
    ],
)
def test_rank_0_does_not_vouch_for_the_other_ranks(store, url, pulse, every, risk):
    first, second = store.writer("a"), store.writer(with_rank("b", 1))
    train(first, age=5)
    second.commit([change(second, "t", {"shard": "w"}, rank=1)])
    beat(store, first, {"t": Pulse("finished")}, every=None)
    if pulse:
        beat(store, second, {"t": pulse}, every=every)
    at_risk = only(url).at_risk
    assert (at_risk.waiting, at_risk.is_all) == risk
