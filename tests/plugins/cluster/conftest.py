import uuid

import pytest

from tests.plugins.cluster.support import running_cluster
from tests.plugins.ray.conftest import projects, rays_log  # noqa: F401
from tests.support.proxy import FaultProxy
from tests.support.stores import BUCKET


@pytest.fixture(scope="package")
def _cluster(s3_endpoint, tmp_path_factory):
    """One for all tests. Its workers inherit this environment, and no test's own."""
    with FaultProxy(s3_endpoint) as proxy, pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        environment = {
            "AWS_ACCESS_KEY_ID": "labuser",
            "AWS_SECRET_ACCESS_KEY": "labsecret123",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": proxy.url,
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one process fewer to start
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
            "TUNE_GLOBAL_CHECKPOINT_S": "2",
            "WANDB_API_KEY": "0123456789" * 4,
            "XDG_STATE_HOME": str(tmp_path_factory.mktemp("state-driver")),
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        with running_cluster() as nodes:
            yield nodes, proxy


@pytest.fixture
def nodes(_cluster):
    nodes, _ = _cluster
    nodes.add("a")
    nodes.add("b")
    return nodes


@pytest.fixture
def link(_cluster):
    """What lies between all nodes and the store."""
    _, proxy = _cluster
    proxy.requests.clear()
    yield proxy
    proxy.fail(None)
    proxy.rate = None


@pytest.fixture
def store(link):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def local_dir(tmp_path):
    return tmp_path / "disks"
