"""The tracker against the MLflow servers that people run. `make mlflow-servers` installs them."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import requests

from syncd_mlflow.names import distinct_name
from tests.support.contract import ProjectContract
from tests.support.nodes import Node, write_rows
from tests.support.proxy import FaultProxy
from tests.support.trackers import MlflowProject
from tests.support.waiting import free_port, running_server, wait_for

pytestmark = pytest.mark.timeout(600)

INSTALLED = Path(os.getenv("SYNCD_TEST_MLFLOW_SERVERS", ".tools/mlflow-servers")).absolute()
DATABASES = INSTALLED / "databases/bin"


@contextlib.contextmanager
def sqlite(home):
    yield f"sqlite:///{home}/mlflow.db"


@contextlib.contextmanager
def files(home):
    yield f"file://{home}/mlruns"


@contextlib.contextmanager
def postgresql(home):
    port, data, user = free_port(), home / "postgresql", {}
    if os.geteuid() == 0:  # which PostgreSQL refuses
        shutil.chown(home, "nobody")
        user = {"user": "nobody", "cwd": home}
    subprocess.run([DATABASES / "initdb", "-U", "lab", "-E", "UTF8", data], check=True, **user)
    command = [DATABASES / "postgres", "-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", home]
    with running_server(command, port, home / "database.log", **user):
        ready = [DATABASES / "pg_isready", "-h", "127.0.0.1", "-p", str(port)]
        wait_for(lambda: subprocess.call(ready) == 0)
        yield f"postgresql+psycopg2://lab@127.0.0.1:{port}/postgres"


@contextlib.contextmanager
def mysql(home):
    port = free_port()
    command = [DATABASES / "mysqld", "--no-defaults", f"--datadir={home}/mysql"]
    command += ["--user=root"] * (os.geteuid() == 0)
    subprocess.run([*command, "--initialize-insecure"], check=True)
    (home / "start.sql").write_text("CREATE DATABASE mlflow;")
    command += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={home}/socket"]
    command += ["--mysqlx=0", "--skip-log-bin", f"--init-file={home}/start.sql"]
    with running_server(command, port, home / "database.log"):
        yield f"mysql+pymysql://root@127.0.0.1:{port}/mlflow"


SERVERS = {
    "2.7-sqlite": ("2.7", sqlite),
    "3.4-files": ("3.4", files),
    "newest-postgresql": ("newest", postgresql),
    "newest-mysql": ("newest", mysql),
}


@contextlib.contextmanager
def mlflow_server(version, backend):
    programs, port = INSTALLED / version / "bin", free_port()
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as home, backend(Path(home)) as store:
        command = [
            programs / "mlflow", "server", "--host", "127.0.0.1", "--port", str(port),
            "--workers", "1", "--backend-store-uri", store, "--artifacts-destination", "art",
        ]  # fmt: skip
        with running_server(command, port, f"{home}/server.log", cwd=home, env=environment):
            requests.get(f"http://127.0.0.1:{port}/health", timeout=120)
            yield f"http://127.0.0.1:{port}"


class TestServer(ProjectContract):
    @pytest.fixture(scope="class", params=SERVERS)
    @classmethod
    def url(cls, request):
        with mlflow_server(*SERVERS[request.param]) as server:
            cls.project = MlflowProject(server)
            yield cls.project.url

    def test_colliding_keys_and_long_params_on_two_nodes(self, url, tmp_path):
        project, log = MlflowProject(self.project.server), tmp_path / "root/a/metrics.jsonl"
        config, points = {"lr": 1, "LR": 2, "prompt": "x" * 600}, []
        for node in range(2):
            points += write_rows(log, range(3 * node, 3 * node + 3), Loss=7, **{"loss/aux": 8})
            log.with_name("config.json").write_text(json.dumps(config))
            with Node([project.url], log.parents[1], tmp_path / f"state-{node}") as each:
                each.note_checkpoint("a", f"run/step-{node}", f"syncd://a/step-{node}::s", node)
                assert each.sync(), each.problems()
        run = project.run()
        assert (run.series("loss"), len(run.checkpoints)) == (points, 2)
        for key, value in ("Loss", 7), ("loss/aux", 8):
            series = run.series(key) + run.series(distinct_name(key))
            assert series == [(step, value) for step in range(6)]
        if len(run.config) < len(config):
            assert json.loads(project.artifact(run, "syncd/config.json")) == config
        else:
            assert sorted(run.config.values()) == sorted(map(str, config.values()))


def test_sagemakers_plugin_signs_for_a_server_on_loopback(mlflow_uri, tmp_path):
    class SageMaker(FaultProxy):
        def forward(self, method, path, headers, body):
            seen.add((headers["x-mlflow-sm-tracking-server-arn"], headers["Authorization"][:16]))
            return super().forward(method, path, headers, body)

    arn = "arn:aws:sagemaker:us-east-1:123456789012:mlflow-tracking-server/lab"
    project, seen = MlflowProject(mlflow_uri), set()
    points = write_rows(tmp_path / "root/a/metrics.jsonl", range(3))
    with SageMaker(mlflow_uri) as proxy:
        environment = os.environ | {
            "AWS_ACCESS_KEY_ID": "labuser",
            "AWS_SECRET_ACCESS_KEY": "labsecret123",
            "PYTHONPATH": str(INSTALLED / "sagemaker"),
            "SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT": proxy.url,
        }
        command = [sys.executable, "-m", "syncd", "watch", tmp_path / "root", "--once"]
        subprocess.run([*command, "--track", project.url_at(arn)], env=environment, check=True)
    assert project.series("loss") == points
    assert seen == {(arn, "AWS4-HMAC-SHA256")}
