"""`local_first` call by call, with the test in the place of Ray's driver."""

import os
import pickle
import shutil
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray
from pyarrow import fs
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated.autoscaler_pb2 import DrainNodeReason, NodeStatus
from ray.experimental.internal_kv import internal_kv_get_gcs_client

import syncd
import syncd_ray
from syncd.base.timing import Deadline
from syncd.errors import UsageError
from syncd.store import File
from syncd_ray.cluster import fleet
from syncd_ray.cluster.filesystem import place_of
from syncd_ray.cluster.session import Session
from tests.plugins.cluster.support import (
    LARGE,
    PATIENCE,
    assert_sound,
    digest,
    is_large,
    local_parts,
    stored_checkpoints,
    wait_for_store,
)
from tests.support.clouds import Metadata, serving
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)


def save(filesystem, name, size=10):
    """As Ray does. Returns the checkpoint's digest."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "empty").mkdir()
        Path(directory, "weights").write_bytes(os.urandom(size))
        filesystem.get_file_info("results/job/.validate_storage_marker")
        filesystem.create_dir(f"results/job/{name}")
        fs.copy_files(directory, f"results/job/{name}", destination_filesystem=filesystem)
        return digest(directory)


def load(filesystem, name):
    with tempfile.TemporaryDirectory() as directory:
        fs.copy_files(f"results/job/{name}", directory, source_filesystem=filesystem)
        return digest(directory)


def write(filesystem, name, content):
    with filesystem.open_output_stream(f"results/job/{name}") as file:
        file.write(content)


def read(filesystem, name):
    with filesystem.open_input_stream(f"results/job/{name}") as file:
        return file.read()


def listed(filesystem):
    return [info.base_name for info in filesystem.get_file_info(fs.FileSelector("results/job"))]


class Driver:
    def __init__(self, nodes, store, local_dir, interval=0.1, spot=None, **options):
        self.filesystem = syncd_ray.local_first(store, local_dir, **options)
        self.session = Session(
            place_of(self.filesystem), "job", is_train=True, experiment=None, spot=spot
        )
        self.session.start(syncd.DaemonProcess(local_dir, to=store, interval=interval))
        self._nodes = nodes

    def save(self, node, name, size=10):
        saved = self._nodes.call(node, save, self.filesystem, name, size)
        self.session.seal(name)
        return saved

    def write_state(self, *names):
        listing = ", ".join(f'{{"checkpoint_dir_name": "{name}"}}' for name in names)
        state = f'{{"checkpoint_results": [{listing}]}}'
        write(self.filesystem, "checkpoint_manager_snapshot.json", state.encode())

    def close(self):
        self.session.drain(Deadline())
        problems = self.session.close(Deadline())
        self.session.forget_local_files()
        return problems


@pytest.fixture
def drive(nodes, store, local_dir):
    drivers = []

    def start(**options):
        drivers.append(Driver(nodes, store, local_dir, **options))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.session.close(Deadline(0))


def agents_on(node):
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            is_agent = "".join(process.cmdline()[:1]).startswith("ray::SyncdAgent")
            if is_agent and any(node in argument for argument in process.parent().cmdline()):
                found.append(process)
        except psutil.Error:
            continue
    return found


def idle_nodes():
    """As Ray's autoscaler is told."""
    states = get_cluster_resource_state(internal_kv_get_gcs_client()).node_states
    return {state.node_id.hex() for state in states if state.status == NodeStatus.IDLE}


@pytest.mark.slow
def test_a_reader_has_its_checkpoint_sent_first_and_sees_it_whole(drive, nodes, link, store):
    driver = drive()
    link.fail("hang", only=is_large)
    saved = {name: driver.save("a", name, LARGE * 3) for name in ("1", "2", "3")}

    assert nodes.call("a", load, driver.filesystem, "2") == saved["2"], "its own node has it"
    assert listed(driver.filesystem) == ["1", "2", "3"]
    reader = nodes.start("b", load, driver.filesystem, "3")
    wait_for(lambda: driver.session.registry.current("3").is_wanted, PATIENCE)
    wait_for(partial(driver.session._fleet.has_answered, nodes["a"], time.monotonic()), PATIENCE)
    assert not ray.wait([reader], timeout=0)[0]
    link.fail(None)

    assert ray.get(reader) == saved["3"]
    assert driver.close() == []
    with syncd.Store(store) as opened:
        # By their bytes, since the driver may move both into the experiment with one commit.
        second, third = (opened.snapshot().lookup(f"{name}/weights").content for name in "23")
        entries = (e for info in opened.snapshots() for e in opened.snapshot(info.id).all_entries())
        arrivals = [entry.content for _, entry in entries if isinstance(entry, File)]
    assert arrivals.index(third) < arrivals.index(second)
    assert load(driver.filesystem, "1") == saved["1"]
    assert_sound(store)


@pytest.mark.slow
def test_deletes_reach_the_owner_and_only_safe_copies_are_evicted(
    drive, nodes, link, store, local_dir
):
    def wait_until_a_has(*names):
        expected = [f"{name}/weights" for name in names]
        wait_for(lambda: local_parts(local_dir, nodes["a"]) == expected, PATIENCE)

    driver = drive(keep_local=2500)
    filesystem = driver.filesystem
    saved = {name: driver.save("a", name, 1000) for name in ("1", "2", "3")}
    wait_until_a_has("2", "3")
    assert nodes.call("a", load, filesystem, "1") == saved["1"]

    link.fail("hang", only=is_large)
    driver.save("a", "4", LARGE)
    filesystem.delete_dir("results/job/2")
    assert listed(filesystem) == ["1", "3", "4"]
    driver.write_state("1", "3")
    wait_until_a_has("3", "4")
    wait_for_store(store, ["1", "3"].__eq__)
    with pytest.raises(FileNotFoundError):
        nodes.call("b", load, filesystem, "2")

    link.fail(None)
    wait_until_a_has()
    nodes.call("b", write, filesystem, "4/.metadata.json", b"during")
    assert driver.close() == []
    write(filesystem, "3/.metadata.json", b"after")
    assert [read(filesystem, f"{n}/.metadata.json") for n in (4, 3)] == [b"during", b"after"]
    assert_sound(store)


@pytest.mark.slow
def test_saves_under_one_name_are_not_mixed_and_half_a_save_is_not_stored(
    drive, nodes, store, local_dir
):
    driver = drive()
    first, second = nodes.call("a", lambda f: [save(f, "last"), save(f, "last")], driver.filesystem)
    for expected in (first, second):
        driver.session.seal("last")
        assert nodes.call("b", load, driver.filesystem, "last") == expected
    nodes.call("a", save, driver.filesystem, "never sealed")

    assert driver.close() == []
    assert stored_checkpoints(store) == ["last"]
    assert local_parts(local_dir, nodes["a"]) == []


@pytest.mark.slow
def test_an_agent_holds_its_node_only_while_data_is_pending_and_is_restarted(
    drive, nodes, link, store, monkeypatch
):
    monkeypatch.setattr(fleet, "IDLE_SECONDS", PATIENCE)
    driver = drive()
    wait_for(lambda: agents_on(nodes["a"]) and agents_on(nodes["b"]), PATIENCE)
    assert ray.available_resources()["CPU"] == 2
    link.fail("hang", only=is_large)
    saved = driver.save("a", "1", LARGE)
    wait_for(lambda: any(map(is_large, link.requests)), PATIENCE)
    wait_for(lambda: idle_nodes().isdisjoint([nodes["a"], nodes["b"]]), PATIENCE)  # its view lags
    monkeypatch.setattr(fleet, "IDLE_SECONDS", 0.5)
    wait_for(lambda: nodes["b"] in idle_nodes(), PATIENCE)
    assert nodes["a"] not in idle_nodes()

    (agent,) = agents_on(nodes["a"])
    agent.send_signal(signal.SIGKILL)
    link.fail(None)
    wait_for_store(store, any)
    wait_for(lambda: nodes["a"] in idle_nodes(), PATIENCE)
    assert load(driver.filesystem, "1") == saved


@pytest.mark.slow
def test_a_node_that_is_drained_waits_for_no_round(drive, nodes, store, local_dir):
    nodes.add("spot")
    driver = drive(interval=3600)
    driver.save("spot", "1")
    wait_for_store(store, any)
    driver.save("spot", "2")
    wait_for(partial(driver.session._fleet.has_answered, nodes["spot"], time.monotonic()), PATIENCE)
    assert stored_checkpoints(store) == ["1"]

    reason = DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
    internal_kv_get_gcs_client().drain_node(nodes["spot"], reason, "a spot notice", 2**62)
    wait_for_store(store, ["1", "2"].__eq__)
    nodes.remove("spot", local_dir)


@pytest.mark.slow
def test_a_node_with_a_spot_notice_waits_for_no_round(drive, store):
    with serving(Metadata()) as metadata:
        driver = drive(interval=3600, spot=("aws", f"http://{metadata.address}"))
        driver.save("a", "1")
        wait_for_store(store, any)
        driver.save("a", "2")
        assert stored_checkpoints(store) == ["1"]
        metadata.give_notice(100)
        wait_for_store(store, ["1", "2"].__eq__)


@pytest.mark.slow
def test_what_cannot_be_stored_is_named_and_stays_on_its_node(
    drive, nodes, link, store, local_dir, rays_log
):
    driver = drive()
    link.fail("hang", only=is_large)
    driver.save("a", "1", LARGE)
    wait_for(lambda: any(map(is_large, link.requests)), PATIENCE)
    driver.save("a", "2", LARGE)
    shutil.rmtree(next(local_dir.glob("*/parts/*/2")))
    driver.write_state("1")
    driver.session.drain(Deadline(0))

    problems = driver.session.close(Deadline(0))
    (kept,) = local_dir.glob("*/parts/*/1/weights")
    assert f"1 is not stored; it is in {kept.parents[1]}" in problems
    assert "last state is not stored" in problems[-1]
    with syncd.Store(store) as opened:
        assert opened.snapshot().list() == {}
    with pytest.raises(UsageError, match="holds the experiment job, not other"):
        driver.filesystem.open_output_stream("results/other/.validate_storage_marker")


def test_wrong_settings_are_refused(tmp_path):
    def refusal(*arguments, **options):
        with pytest.raises(UsageError) as raised:
            syncd_ray.local_first(*arguments, **options)
        return str(raised.value)

    assert "needs a store" in refusal(None)
    assert "hunter2" not in refusal("s3://user:hunter2@bucket/job")
    assert "local_dir" in refusal(tmp_path, "s3://bucket")
    assert "keep_local" in refusal(tmp_path, keep_local="lots")
    filesystem = pickle.loads(pickle.dumps(syncd_ray.local_first(tmp_path / "store", tmp_path)))
    with pytest.raises(UsageError, match="add SyncdCallback"):
        filesystem.create_dir("results/sweep/trial/checkpoint_000000")
    with pytest.raises(UsageError, match="add SyncdCallback"):
        filesystem.open_output_stream("results/sweep/trial/result.json")
    with pytest.raises(UsageError, match='storage_path="results"'):
        filesystem.open_output_stream("/driver/me/ray_results/sweep/.validate_storage_marker")
