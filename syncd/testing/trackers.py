"""What syncd relies on in a tracker."""

import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from syncd.base.threads import in_thread
from syncd.metrics import (
    Attempt,
    Checkpoint,
    Claim,
    Details,
    Extras,
    Gpu,
    Printed,
    Receipt,
    Row,
    Run,
    RunLostError,
    Sample,
    Tracker,
)
from syncd.metrics.readers import Value
from syncd.metrics.trackers import create_trackers

_PATIENCE_PER_SECOND_OF_LAG = 20
_POLL_SECONDS = 0.1
_LARGEST_ID = 2**53 - 1
_CHECKPOINT = Checkpoint("trial/step-1", "syncd://@1/trial/step-1::s3://bucket/sweep", 1)
_SAMPLE = Sample(
    time=1.7e9, cpu_percent=50, memory_used=1, memory_total=2, disk="/", disk_used=0, disk_total=0,
    network_sent=3, network_received=4, gpus=(Gpu(0, 99, 1, 2, 300, 400, 60), Gpu(1)),
)  # fmt: skip


class TrackerContract:
    """Supply the fixture `url` with the scope "class", and the methods `curve` and `delete`.

    The tracker is found by the URL's scheme, so its package must be installed. Each test makes
    runs of its own, and leaves them there.
    """

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls) -> str:
        raise NotImplementedError("supply a class-scoped fixture `url`, as given to --track")

    def curve(self, url: str, run_id: str, key: str) -> Sequence[tuple[int, float]]:
        """The steps and values that a person sees for one key of a run, in any order."""
        raise NotImplementedError("supply the method `curve`")

    def delete(self, url: str, run_id: str) -> None:
        """Delete a run as a person would. Call `pytest.skip` if no one can."""
        raise NotImplementedError("supply the method `delete`")

    @pytest.fixture(scope="class")
    @classmethod
    def tracker(cls, url: str, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Tracker]:
        with closing(_create(url, tmp_path_factory.mktemp("node"))) as tracker:
            yield tracker

    @pytest.fixture(scope="class")
    @classmethod
    def other(cls, url: str, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Tracker]:
        """The same place as another node sees it, with nothing local in common."""
        with closing(_create(url, tmp_path_factory.mktemp("node"))) as tracker:
            yield tracker

    @pytest.fixture
    def key(self) -> str:
        return uuid.uuid4().hex[:20]

    def test_creating_it_writes_nothing(self, url: str, tracker: Tracker, tmp_path: Path) -> None:
        with closing(_create(url, tmp_path)) as unused:
            assert unused.location == tracker.location
            assert unused.lag >= 0
        assert list(tmp_path.iterdir()) == []

    def test_racing_nodes_find_one_empty_run(
        self, tracker: Tracker, other: Tracker, key: str
    ) -> None:
        def open_run(node: Tracker) -> None:
            node.check()
            node.open(key, "trial")

        races = [in_thread("race", partial(open_run, node)) for node in (tracker, other)]
        errors = [race.exception() for race in races]
        assert None in errors, errors  # the loser may fail, since the core asks again
        run = tracker.open(key, "trial")
        assert other.open(key, "another name").id == run.id
        assert tracker.open(key[::-1], "trial").id != run.id
        view = run.inspect()
        assert (view.claim, view.length, view.ended) == (None, 0, None)
        assert list(run.read_back(0)) == []
        assert run.url
        assert all(isinstance(value, str) for value in tracker.environment(run.id).values())

    def test_a_claim_is_seen_at_once(self, tracker: Tracker, other: Tracker, key: str) -> None:
        ours, theirs = _take(tracker, key), other.open(key, "trial")
        assert theirs.inspect().claim == Claim(1, "first", "jsonl")
        theirs.claim(Claim(2, "second", "jsonl"))
        assert ours.inspect().claim == Claim(2, "second", "jsonl")

    def test_another_node_reads_the_rows_back(
        self, url: str, tracker: Tracker, other: Tracker, key: str
    ) -> None:
        """With a rollback, two equal rows in one instant, and a row that has only text."""
        points = [(1, 0.5), (2, 0.25), (3, 0.125), (2, 0.75), (3, 0.625), (3, 0.625)]
        rows = [
            _row(position, step, {"loss": loss}, attempt=1 + (position > 2))
            for position, (step, loss) in enumerate(points)
        ]
        rows.append(_row(6, 4, {"a b/é@1": math.nan, "big": 2**70, "ok": True}, attempt=2))
        rows.append(_row(7, 4, {"phase": "done"}, attempt=2))
        run, reader = _take(tracker, key), other.open(key, "trial")
        _send(run, rows[:2])
        _send(run, rows[2:])
        _expect(tracker, lambda: _receipts(reader), _receipts_of(rows))
        assert reader.inspect().length == len(rows)
        assert _receipts(reader, start=4) == _receipts_of(rows[4:])
        assert _receipts(reader, start=len(rows)) == []
        _expect(tracker, lambda: sorted(self.curve(url, run.id, "loss")), sorted(points))

    def test_a_run_ends_and_goes_on(self, tracker: Tracker, other: Tracker, key: str) -> None:
        run, reader = _take(tracker, key), other.open(key, "trial")

        def shown() -> tuple[str, str | None]:
            view = reader.inspect()
            return view.fingerprint, view.ended

        for details, ended in [
            (Details("trial", config={"lr": 0.1, "a": None}, fingerprint="1"), None),
            (Details("trial", config={"lr": 0.2}, state="failed", fingerprint="2"), "failed"),
            (Details("renamed", "group", ("tag",), state="paused", fingerprint="3"), None),
            (Details("renamed", state="finished", fingerprint="4"), "finished"),
        ]:
            run.inspect()
            run.update(details)
            _expect(tracker, shown, (details.fingerprint, ended))
        assert other.open(key, "trial").inspect() == reader.inspect()
        assert shown() == ("4", "finished")
        assert reader.inspect().claim == Claim(1, "first", "jsonl")

    def test_a_successor_sends_after_a_node_that_closed(
        self, url: str, other: Tracker, key: str, tmp_path: Path
    ) -> None:
        rows = [_row(position, position, {"loss": 0.5}) for position in range(4)]
        checkpoint = Checkpoint("step-1", "syncd://trial/step-1::s3://bucket/sweep", 1)
        with closing(_create(url, tmp_path)) as leaving:
            run = _take(leaving, key)
            _send(run, rows[:2])
            run.note(checkpoint)
            _expect(leaving, lambda: _receipts(run), _receipts_of(rows[:2]))
        run = other.open(key, "trial")
        assert run.inspect().ended is None, "closing a tracker must end no run"
        run.claim(Claim(2, "second", "jsonl"))
        run.inspect()
        run.note(checkpoint)
        _send(run, rows[2:])
        _expect(other, lambda: _receipts(run), _receipts_of(rows))

    def test_extras_touch_no_row_and_no_state(
        self, url: str, tracker: Tracker, other: Tracker, key: str
    ) -> None:
        run, reader = _take(tracker, key), other.open(key, "trial")
        show, printed = _optional(run, "show"), getattr(run, "printed", None)
        assert printed, "a run with `show` needs `printed` too"
        assert printed() == {}
        rows = [_row(position, position, {"loss": 0.5}) for position in range(2)]
        attempts = (Attempt(1.7e9, {}), Attempt(1.8e9, {"host": "é '", "a b": "\udce9"}))
        for row in rows:
            text = Printed("logs/é out", "a line\n", 7 * (row.position + 1))
            show(Extras(attempts, _CHECKPOINT, "paused", (_SAMPLE,), (text,)))
            assert printed() == {text.console: text.end}
            _send(run, [row])
        show(Extras(is_last=True))
        run.update(Details("trial", state="failed", fingerprint="1"))
        _expect(tracker, lambda: run.inspect().ended, "failed")
        _expect(tracker, lambda: _receipts(reader), _receipts_of(rows))
        before = reader.inspect()
        show(Extras(attempts, _CHECKPOINT, "the store fails", (_SAMPLE,)))
        assert reader.inspect() == before
        assert sorted(self.curve(url, run.id, "loss")) == [(0, 0.5), (1, 0.5)]

    def test_a_guest_changes_nothing_of_the_run(
        self, tracker: Tracker, other: Tracker, key: str
    ) -> None:
        run, guest = _take(tracker, key), other.open(key, "trial")
        refer = _optional(guest, "refer")
        run.update(Details("trial", state="finished", fingerprint="1"))
        _expect(tracker, lambda: run.inspect().ended, "finished")
        before = run.inspect()
        for _ in range(2):
            refer(_CHECKPOINT, _CHECKPOINT)
        assert run.inspect() == before

    def test_a_model_is_linked_to_the_run_that_is_here(self, tracker: Tracker, key: str) -> None:
        register, run = _optional(tracker, "register"), tracker.open(key, "trial")
        elsewhere, before = "https://tracker.invalid/runs/0123456789abcdef", run.inspect()
        linked = register(_CHECKPOINT, f"model-{key}", [elsewhere, run.url])
        assert linked.run == run.url
        assert f"model-{key}" in linked.name
        assert run.inspect() == before
        assert register(_CHECKPOINT, f"other-{key}", [elsewhere]).run is None

    def test_our_own_run_is_no_rival(self, tracker: Tracker, key: str, tmp_path: Path) -> None:
        find_rival = _optional(tracker, "find_rival")
        attempt = Attempt(time.time(), {"user": "me", "command": "python train.py"})
        run = _take(tracker, key)
        if show := getattr(run, "show", None):
            show(Extras((attempt,)))
        assert find_rival(attempt, tmp_path) is None

    def test_a_deleted_run_has_one_successor(
        self, url: str, tracker: Tracker, other: Tracker, key: str
    ) -> None:
        run = _take(tracker, key)
        self.delete(url, run.id)
        with pytest.raises(RunLostError):
            run.inspect()
        run.abandon()
        successor = tracker.open(key, "trial")
        assert successor.id != run.id
        assert successor.inspect().claim is None
        assert other.open(key, "trial").id == successor.id


def _optional(owner: object, name: str) -> Any:
    return getattr(owner, name, None) or pytest.skip(f"it does without the optional `{name}`")


def _create(url: str, state: Path) -> Tracker:
    return create_trackers([url], state)[0]


def _take(tracker: Tracker, key: str) -> Run:
    """The calls that the core makes before its first write."""
    run = tracker.open(key, "trial")
    run.inspect()
    run.claim(Claim(1, "first", "jsonl"))
    run.inspect()
    return run


def _row(position: int, step: int, values: Mapping[str, Value], attempt: int = 1) -> Row:
    values = {"step": step, **values}
    return Row(_LARGEST_ID - position, position, attempt, step, "step", 1.7e9, False, values)


def _send(run: Run, rows: Sequence[Row]) -> None:
    while rows:
        taken = run.send(rows)
        assert 1 <= taken <= len(rows)
        rows = rows[taken:]


def _receipts(run: Run, start: int = 0) -> list[Receipt]:
    run.inspect()
    return sorted(run.read_back(start), key=lambda receipt: receipt.position)


def _receipts_of(rows: Sequence[Row]) -> list[Receipt]:
    return [Receipt(row.id, row.position, row.attempt) for row in rows]


def _expect(tracker: Tracker, look: Callable[[], object], expected: object) -> None:
    """A tracker without lag says that its writes are acknowledged, so it gets no second look."""
    deadline = time.monotonic() + tracker.lag * _PATIENCE_PER_SECOND_OF_LAG
    while (shown := look()) != expected and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    assert shown == expected
