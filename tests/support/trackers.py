"""Tracker servers, and one way to look at the runs of either.

A test that takes `tracker` runs once for each: pass `tracker.url` to syncd, then look at
`tracker.runs()`. The environment is set for the test and for the processes that it starts.
"""

import json
import os
import sys
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import requests

from tests.support.waiting import free_port, installed, running_server

POST_INTERVAL = "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL"


@dataclass
class SeenRun:
    """A run as its server shows it."""

    id: str
    name: str
    state: str
    """One of running, paused, finished and failed."""

    config: dict
    """The current values, as text."""

    rows: list = field(default_factory=list)
    """In the order of delivery: the values, and "step" and "attempt"."""

    checkpoints: list = field(default_factory=list)
    group: str | None = None
    attempts: list = field(default_factory=list)
    """The facts of each, oldest first."""

    newest: str | None = None
    alert: str | None = None
    raw: dict = field(default_factory=dict, repr=False)

    def series(self, key):
        return [(row["step"], row[key]) for row in self.rows if key in row]


class Project:
    """An MLflow experiment or a W&B project of one test's own."""

    def __init__(self, server, name=None):
        self.server = server
        self.name = name or f"test-{uuid.uuid4().hex[:12]}"

    @property
    def url(self):
        return self.url_at(self.server)

    def run(self):
        (only,) = self.runs()
        return only

    def series(self, key):
        """The points of one key in the only run; none while there is no run."""
        runs = self.runs()
        assert len(runs) <= 1, runs
        return runs[0].series(key) if runs else []


class MlflowProject(Project):
    kind = "mlflow"

    def url_at(self, server):
        return f"mlflow://{self.name}?uri={server}"

    def runs(self):
        found = self.call("GET", "experiments/get-by-name", experiment_name=self.name)
        if "experiment" not in found:
            return []
        ids = [found["experiment"]["experiment_id"]]
        runs = self.call("POST", "runs/search", experiment_ids=ids).get("runs", [])
        return sorted(map(self._seen, runs), key=lambda run: run.name)

    def delete(self, run):
        self.call("POST", "runs/delete", run_id=run.id)

    def export(self):
        """The runs, as `load` takes them."""

        def points(run):
            keys = (point["key"] for point in run.raw["data"]["metrics"])
            return [point for key in keys for point in self._history(run.id, key)]

        return [[run.name, run.raw["data"] | {"metrics": points(run)}] for run in self.runs()]

    def load(self, runs):
        experiment = self.call("POST", "experiments/create", name=self.name)
        for name, data in runs:
            run = self.call("POST", "runs/create", run_name=name, **experiment)["run"]
            self.call("POST", "runs/log-batch", run_id=run["info"]["run_id"], **data)

    def artifact(self, run, path):
        query = {"run_uuid": run.id, "path": path}
        return requests.get(f"{self.server}/get-artifact", query, timeout=120).text

    def console(self, run):
        """The lines of all its consoles."""
        files = self.call("GET", "artifacts/list", run_id=run.id, path="console").get("files", [])
        return [line for file in files for line in self.artifact(run, file["path"]).splitlines()]

    def samples(self, run):
        """The values of each system metric."""
        keys = [point["key"] for point in run.raw["data"].get("metrics", [])]
        return {
            key.removeprefix("system/"): [point["value"] for point in self._history(run.id, key)]
            for key in keys
            if _is_sampled(key)
        }

    def call(self, method, endpoint, /, **fields):
        where = {"params" if method == "GET" else "json": fields}
        url = f"{self.server}/api/2.0/mlflow/{endpoint}"
        response = requests.request(method, url, timeout=120, **where)
        assert response.status_code in (200, 404), response.text
        return response.json()

    def _seen(self, run):
        info, data = run["info"], run["data"]
        tags = {tag["key"]: tag.get("value", "") for tag in data.get("tags", [])}
        config = {param["key"]: param.get("value", "") for param in data.get("params", [])}
        status = info["status"].lower()
        return SeenRun(
            id=info["run_id"],
            name=info["run_name"],
            state=tags.get("syncd.state", status) if status == "running" else status,
            config=config | _under("syncd.param.", tags),
            rows=self._rows(info["run_id"], [point["key"] for point in data.get("metrics", [])]),
            checkpoints=sorted(_under("syncd.checkpoint.", tags).values()),
            group=tags.get("syncd.group"),
            **_extras("syncd.", "attempt.", tags),
            raw=run,
        )

    def _history(self, run_id, key):
        query = {"run_id": run_id, "metric_key": key, "max_results": 25_000}
        return self.call("GET", "metrics/get-history", **query)["metrics"]

    def _rows(self, run_id, keys):
        # The points of a row share a timestamp. One that was stored twice makes a second row.
        rows, positions, attempts = defaultdict(dict), {}, {}
        for key in (key for key in keys if not _is_sampled(key)):
            for point in self._history(run_id, key):
                when, step, value = point["timestamp"], point["step"], float(point["value"])
                if key == "system/syncd/row":
                    positions[when] = step
                elif key == "system/syncd/attempt":
                    attempts[step] = int(value)
                else:
                    copy = 0
                    while key in rows[when, step, copy]:
                        copy += 1
                    rows[when, step, copy][key] = value
        placed = sorted((positions.get(when, 2**63), when, step, n) for when, step, n in rows)
        return [
            rows[when, step, copy]
            | {"step": step, "attempt": max((a for p, a in attempts.items() if p <= at), default=1)}
            for at, when, step, copy in placed
        ]


class WandbProject(Project):
    kind = "wandb"

    def url_at(self, server):
        return f"wandb://tester/{self.name}?uri={server}"

    def runs(self):
        dump = requests.get(f"{self.server}/_dump?{self.name}", timeout=120).json()
        return sorted(map(self._seen, dump["runs"]), key=lambda run: run.name)

    def delete(self, run):
        requests.post(f"{self.server}/_delete/tester/{self.name}/{run.id}", timeout=120)

    def console(self, run):
        return [line for line in run.raw["printed"] if not line.startswith("=== ")]

    def samples(self, run):
        values = defaultdict(list)
        for sample in run.raw["samples"]:
            for key, value in _under("system.", sample).items():
                values[key].append(value)
        return dict(values)

    def control(self, **knobs):
        """Set the stand-in's fault switches, for this project alone."""
        requests.post(f"{self.server}/_ctl?{self.name}", data=json.dumps(knobs), timeout=120)

    def export(self):
        """The runs, as `load` takes them."""
        return requests.get(f"{self.server}/_export?{self.name}", timeout=120).json()

    def load(self, runs):
        requests.post(f"{self.server}/_load?{self.name}", json=runs, timeout=120)

    def requests(self):
        """The time and kind of each: "query NAME", "post RUN" or "429"."""
        return requests.get(f"{self.server}/_requests?{self.name}", timeout=120).json()

    def _seen(self, run):
        ours = run["config"].get("_syncd") or {}
        ended = run["state"] in ("finished", "failed")
        rows = [
            {key: value for key, value in row.items() if not key.startswith("_")}
            | {"step": _step_of(row), "attempt": row.get("_syncd_attempt")}
            for row in run["history"]
        ]
        return SeenRun(
            id=run["id"],
            name=run["name"],
            state=run["state"] if ended else "paused" if ours.get("paused") else "running",
            config={key: str(value) for key, value in run["config"].items() if key != "_syncd"},
            rows=rows,
            checkpoints=sorted(run["references"]),
            group=run["group"],
            **_extras("syncd/", "attempt/", run["summary"]),
            raw=run,
        )


def _step_of(row):
    axes = ("step", "training_iteration", "time/total_timesteps", "global_step", "epoch")
    return next((row[axis] for axis in axes if axis in row), None)


def _is_sampled(key):
    parts = ("cpu_", "system_memory_", "disk_", "network_", "gpu_")
    return key.startswith(tuple(f"system/{part}" for part in parts))


def _extras(prefix, of_attempts, labels):
    ours = _under(prefix, labels)
    attempts = [json.loads(facts) for _, facts in sorted(_under(of_attempts, ours).items())]
    newest, alert = (None if ours.get(k) == "-" else ours.get(k) for k in ("checkpoint", "alert"))
    return {"attempts": attempts, "newest": newest, "alert": alert}


def _under(prefix, tags):
    return {key.removeprefix(prefix): tags[key] for key in tags if key.startswith(prefix)}


def pytest_configure():
    os.environ[POST_INTERVAL] = "1"  # or each flush to W&B would take 5 s


@pytest.fixture(scope="session")
def mlflow_uri(tmp_path_factory):
    """A real `mlflow server` on SQLite."""
    home, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [
        installed("mlflow"), "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1",
        "--backend-store-uri", f"sqlite:///{home}/mlflow.db",
        "--artifacts-destination", home / "art",
    ]  # fmt: skip
    with running_server(command, port, home / "server.log", cwd=home):
        uri = f"http://127.0.0.1:{port}"
        MlflowProject(uri).runs()  # the first request makes the tables
        yield uri


@pytest.fixture(scope="session")
def wandb_server(tmp_path_factory):
    """The base URL of a stand-in for W&B's server, which the real SDK talks to."""
    port = free_port()
    command = [sys.executable, Path(__file__).with_name("wandb_standin.py"), "--port", str(port)]
    with running_server(command, port, tmp_path_factory.mktemp("wandb") / "server.log"):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def mlflow_project(mlflow_uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    return MlflowProject(mlflow_uri)


@pytest.fixture
def wandb_project(wandb_server, monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", wandb_server)
    monkeypatch.setenv("WANDB_API_KEY", "0123456789" * 4)
    return WandbProject(wandb_server)


@pytest.fixture(params=["mlflow", "wandb"])
def tracker(request):
    return request.getfixturevalue(f"{request.param}_project")
