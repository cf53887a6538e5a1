"""A head without CPUs and the nodes `a` and `b`, each a raylet with a folder of its own."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import ray
from ray._private import services
from ray.cluster_utils import Cluster

import syncd
from syncd.store import PARTS
from tests.support.ray import keep_ray_local
from tests.support.waiting import free_port, wait_for

LARGE = 2 << 20
PATIENCE = 800

# A killed raylet refuses connections at once, so it is soon found dead; a slow one has two minutes.
_SETTINGS = {
    "enable_metrics_collection": False,
    "worker_niceness": 0,
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_timeout_ms": 40_000,
    "health_check_failure_threshold": 3,
}


def _agent_ports():
    """A raylet ends if one of Ray's own agents takes over 15 s to tell it a port."""
    names = "metrics_agent", "metrics_export", "runtime_env_agent"
    return {"dashboard_agent_listen_port": 0} | {f"{name}_port": free_port() for name in names}


def _with_listen_port(start):
    """The fourth of those ports, which Ray's Python does not pass on."""

    def start_process(command, kind, *arguments, **options):
        if kind == "raylet":
            command = [*command, f"--dashboard_agent_listen_port={free_port()}"]
        return start(command, kind, *arguments, **options)

    return start_process


class Nodes:
    def __init__(self, cluster, starter):
        self._cluster, self._starter, self._named = cluster, starter, {}

    def __getitem__(self, name):
        """Ray's id of the node."""
        return self._named[name].node_id

    def add(self, name):
        if name not in self._named:
            options = {"num_cpus": 1, "resources": {name: 10}, **_agent_ports()}
            starting = self._starter.submit(self._cluster.add_node, wait=False, **options)
            self._named[name] = starting.result()
            self._cluster.wait_for_nodes(timeout=PATIENCE)

    def remove(self, name, local_dir):
        """With SIGKILL, and its disk goes with it."""
        node = self._named.pop(name)
        self._cluster.remove_node(node, allow_graceful=False)
        shutil.rmtree(local_dir / node.node_id, ignore_errors=True)

    def start(self, name, function, *arguments):
        """Call a function in a worker of that node."""
        return ray.remote(num_cpus=0, resources={name: 1})(function).remote(*arguments)

    def call(self, name, function, *arguments):
        return ray.get(self.start(name, function, *arguments), timeout=PATIENCE)


@contextlib.contextmanager
def running_cluster():
    keep_ray_local()
    driver = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # the paths of its sockets must be short
    head = {"num_cpus": 0, "include_dashboard": False, "temp_dir": f"{driver}/ray"}
    start, port = _with_listen_port(services.start_ray_process), free_port()
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, driver, ignore_errors=True)
        # Or it would become the machine's current cluster, and Train would look for any other.
        private = {"RAY_TMPDIR": driver, "RAY_ADDRESS": f"127.0.0.1:{port}"}
        stack.enter_context(mock.patch.dict(os.environ, private))
        stack.enter_context(mock.patch.object(services, "start_ray_process", start))
        # Only the main thread may set one, and nodes are added while Ray has that.
        stack.enter_context(mock.patch("ray._private.utils.set_sigterm_handler"))
        starter = stack.enter_context(ThreadPoolExecutor(1))  # a raylet dies with its thread
        cluster = Cluster(initialize_head=False)
        stack.callback(cluster.shutdown)
        stack.callback(ray.shutdown)
        cluster.add_node(**head, **_agent_ports(), gcs_server_port=port, _system_config=_SETTINGS)
        ray.init(address=cluster.address)
        yield Nodes(cluster, starter)


def is_large(request):
    return request.method == "PUT" and request.size > LARGE // 2


@contextlib.contextmanager
def meanwhile(steer):
    """Run `steer` beside the block, which Ray needs the main thread for. It must end first."""
    failures = []

    def run():
        try:
            steer()
        except BaseException as error:  # noqa: BLE001 - raised again below
            failures.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    yield
    thread.join(PATIENCE)
    assert not thread.is_alive()
    if failures:
        raise failures[0]


def meet(directory, name):
    """Wait for a file that another process makes, and give its text."""
    path = Path(directory, name)
    wait_for(path.exists, timeout=PATIENCE, what=name)
    return path.read_text()


def tell(directory, name, text=""):
    (partial := Path(directory, f".{name}.{os.getpid()}")).write_text(str(text))
    partial.rename(Path(directory, name))


def digest(directory):
    found = hashlib.sha256()
    for path in sorted(filter(Path.is_file, Path(directory).rglob("*"))):
        found.update(bytes(path.relative_to(directory)) + path.read_bytes())
    return found.hexdigest()


def stored_checkpoints(url):
    """Those of the newest snapshot, by path."""
    with syncd.Store(url) as store:
        trials = store.snapshot().trials().values() if store.snapshots() else ()
        return sorted(path for trial in trials for path in trial.checkpoints)


def wait_for_store(url, condition):
    """Of the list of checkpoints. Asking often would take the emulator's time from the nodes."""
    wait_for(lambda: condition(stored_checkpoints(url)) or time.sleep(0.3), PATIENCE)


def local_parts(local_dir, node):
    """The paths of the files that a node has for checkpoints."""
    found = []
    for parent, _, files in os.walk(local_dir / node / "parts"):
        found += ["/".join(Path(parent, f).relative_to(local_dir).parts[3:]) for f in files]
    return sorted(found)


def assert_sound(url):
    with syncd.Store(url) as store:
        assert store.verify(data=True).ok
        assert not store.snapshot().list(PARTS)
