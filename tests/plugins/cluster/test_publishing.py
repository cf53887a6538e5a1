"""The driver's decisions, step by step, with the test in the place of Ray and of the agents."""

import json
import threading
from types import SimpleNamespace

import pytest

import syncd
from syncd.errors import StoreError
from syncd.store import PARTS, Change, Directory, File
from syncd_ray.cluster import pace, publisher
from syncd_ray.cluster.agent import AgentReport
from syncd_ray.cluster.driver_state import DriverState
from syncd_ray.cluster.kv import Part
from syncd_ray.cluster.registry import CheckpointRegistry
from syncd_ray.cluster.uploading import NODE_RANK, NODE_WRITER, Bytes, staged

STATE = "checkpoint_manager_snapshot.json"


class Driver:
    def __init__(self, store, name="driver"):
        self.store, self.driver, self.kv = store, DriverState(), {}
        self.registry = CheckpointRegistry(1000, self.kv.__setitem__)
        self._agent = store.writer(NODE_WRITER)
        lock = threading.Condition()
        self.publisher = publisher.Publisher(
            store.writer(name), self.registry, lock, self.driver, set
        )

    def save(self, path, nodes="a"):
        self.registry.add(path, "", [Part(f"{path}{node}", path, node, node, 0) for node in nodes])

    def list_only(self, *paths):
        listed = [{"checkpoint_dir_name": path} for path in paths]
        self.driver.write_state(STATE, json.dumps({"checkpoint_results": listed}).encode())

    def upload_one(self, node="a"):
        self.registry.release()
        self.upload_what_is_due(node)

    def upload_what_is_due(self, node="a"):
        part = self.registry.orders()[node].send[0]
        shard = File(0o644, 0, self._agent.upload(Bytes(part.id.encode())))
        put = {staged(part.id): Directory(0o755, 0), f"{staged(part.id)}/{node}": shard}
        self._agent.commit([Change("", put, rank=NODE_RANK)])
        self.hear(node, staged={part.id: 1})

    def hear(self, node, *, staged=(), is_short_of_space=False):
        self.registry.hear(node, AgentReport(dict(staged), [], [], 0, is_short_of_space, None))

    def step(self):
        """The stored checkpoints, and those that the stored state names."""
        self.publisher.step()
        if not self.store.snapshots():
            return [], None
        snapshot, named = self.store.snapshot(), None
        if snapshot.lookup(STATE):
            listed = json.load(snapshot.open(STATE))["checkpoint_results"]
            named = [each["checkpoint_dir_name"] for each in listed]
        return sorted(snapshot.list().keys() - {STATE}), named


@pytest.fixture
def driver(tmp_path):
    with syncd.Store(tmp_path / "store") as store:
        yield Driver(store)


def test_states_get_through_though_checkpoints_rotate_faster_than_they_upload(driver):
    states = set()
    for number in range(1, 31):
        driver.save(str(number))
        driver.list_only(str(number))
        driver.registry.delete(str(number - 1))
        if number % 5 == 0:
            driver.upload_one()
        stored, named = driver.step()
        assert set(named or ()) <= set(stored)
        assert len(stored) <= 2
        assert len(driver.registry.pending) <= 3
        states.update(named or ())
    assert len(states) == 6


@pytest.mark.parametrize(("period", "commits", "longest_wait"), [(5, 10, 62), (150, 11, 3)])
def test_a_round_makes_one_commit_and_a_rare_checkpoint_waits_for_none(
    driver, monkeypatch, period, commits, longest_wait
):
    clock, logs_sent, made, waits = SimpleNamespace(monotonic=lambda: now, time_ns=int), [], {}, []
    monkeypatch.setattr(pace, "time", clock)
    monkeypatch.setattr(publisher, "time", clock)
    driver.publisher.pace = pace.Pace(60, lambda: logs_sent.append(now))
    for now in range(560):
        if now % period == 0:
            driver.save(path := str(now))
            made[path] = now
        state = {"checkpoint_results": [{"checkpoint_dir_name": path}], "time": now}
        driver.driver.write_state(STATE, json.dumps(state).encode())
        while driver.registry.is_sending:
            driver.upload_what_is_due()
        driver.publisher.step()
        for stored in [*filter(driver.registry.is_stored, made)]:
            assert made[stored] <= logs_sent[-1] + 1 <= now
            waits.append(now - made.pop(stored))
    assert driver.publisher.commits == commits
    assert max(waits) < longest_wait


def test_a_lost_shard_leaves_the_last_checkpoint_and_its_state(driver):
    driver.save("1", nodes="ab")
    driver.list_only("1")
    driver.upload_one("a")
    assert driver.step() == ([], None)
    driver.upload_one("b")
    driver.step()
    driver.save("2", nodes="ab")
    driver.list_only("2")
    driver.registry.delete("1")
    driver.upload_one("a")
    assert driver.step() == (["1"], ["1"])

    ((save, part),) = driver.registry.lose(lambda part: part.node == "b")
    assert (save.path, part.node) == ("2", "b")
    assert driver.step() == (["1"], ["1"])
    assert driver.publisher.is_done
    assert not driver.publisher.has_stored_the_state
    assert not driver.store.snapshot().list(PARTS)
    assert "2a" in driver.registry.orders()["a"].remove


def test_a_state_that_ray_writes_before_it_hears_of_a_loss_is_not_stored(driver):
    driver.save("1")
    driver.registry.lose(lambda _: True)
    driver.list_only("1")
    assert driver.step() == ([], None)
    driver.list_only()
    assert driver.step() == ([], [])


def test_a_part_that_is_staged_outlives_its_node(driver):
    driver.save("1")
    driver.upload_one()
    assert driver.registry.lose(lambda _: True) == []
    assert driver.step() == (["1"], None)


def test_a_torn_state_is_not_stored(driver):
    driver.list_only()
    assert driver.step() == ([], [])
    driver.driver.write_state(STATE, b'{"checkpoint_res')
    assert driver.step() == ([], [])


def test_a_clone_can_read_what_ray_has_deleted_of_its_donor(driver):
    for path in "12":
        driver.save(path)
        driver.upload_one()
    driver.registry.borrow("clone", "1")
    driver.registry.delete("1")
    driver.list_only("2")
    assert driver.step()[0] == ["1", "2"]
    assert driver.kv["1"].state == "stored"
    driver.registry.borrow("clone", None)
    assert driver.kv["1"].state == "absent"
    assert driver.step()[0] == ["2"]


def test_a_full_disk_loses_its_safe_copies_alone(driver):
    driver.save("1")
    driver.save("2")
    driver.upload_one()
    driver.step()
    assert driver.registry.orders()["a"].remove == []
    driver.hear("a", is_short_of_space=True)
    assert driver.registry.orders()["a"].remove == ["1a"]


def test_a_driver_that_another_has_followed_stores_no_more(driver):
    driver.list_only()
    driver.step()
    later = Driver(driver.store, "later")
    later.save("1")
    later.upload_one()
    later.step()

    driver.save("2")
    driver.upload_one()
    with pytest.raises(StoreError, match="taken the trial over"):
        driver.step()
    assert later.step() == (["1"], [])
