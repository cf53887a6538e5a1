"""Finds or creates the one MLflow run of a trial."""

import contextlib
import os
import re
import threading
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from syncd.errors import MissingExtraError, UsageError
from syncd.metrics import Attempt, Checkpoint, Registration, TrackerDeniedError, TrackerUrl
from syncd_mlflow.api import Api, ExistsError, InvalidError, MissingError, RunData
from syncd_mlflow.consoles import Consoles
from syncd_mlflow.extras import SOURCE, USER
from syncd_mlflow.names import KEY, ROW
from syncd_mlflow.run import RESERVED_TAGS, MlflowRun, text

_DATABASES = {"sqlite", "postgresql", "mysql", "mssql"}
_SAGEMAKER = re.compile(r"arn:[\w-]+:sagemaker:[\w-]+:\d+:[\w-]+/\S+")
_SDK_ONLY_SETTINGS = ("MLFLOW_TRACKING_AUTH", "MLFLOW_TRACKING_AWS_SIGV4", "MLFLOW_WORKSPACE")


class MlflowTracker:
    """`mlflow://EXPERIMENT?uri=SERVER&tag.NAME=VALUE&params=first|last`."""

    lag = 0.0

    def __init__(self, url: TrackerUrl, directory: Path) -> None:
        if not url.path:
            raise UsageError("mlflow:// names no experiment", "write it as mlflow://EXPERIMENT")
        self._experiment = url.path
        options = dict(url.options)
        self._uri = _tracking_uri(options.pop("uri", None))
        self._params = options.pop("params", "first")
        if self._params not in ("first", "last"):
            raise UsageError(f"params cannot be {self._params!r}", "give first or last")
        if unknown := [name for name in options if not name.startswith("tag.")]:
            raise UsageError(
                f"mlflow:// has no option {unknown[0]!r}",
                "its options are uri, params and tag.NAME",
            )
        self._tags = {name.removeprefix("tag."): value for name, value in options.items()}
        self._is_http = self._uri.startswith(("http://", "https://"))
        self._needs_sdk = not self._is_http or any(map(os.getenv, _SDK_ONLY_SETTINGS))
        _require("mlflow" if self._needs_sdk else "requests")
        if self._uri.partition(":")[0].partition("+")[0] in _DATABASES:
            _require("sqlalchemy", "alembic")
        if _SAGEMAKER.fullmatch(self._uri) and find_spec("sagemaker_mlflow") is None:
            raise UsageError(
                f"{self._uri} needs SageMaker's plugin for MLflow, which is not installed",
                "run: pip install sagemaker-mlflow",
            )
        self._server = _without_secrets(self._uri)
        self.location = f"mlflow://{self._experiment}?uri={self._server}"
        self._lock = threading.Lock()
        self._api: Api | None = None
        self._consoles = Consoles(directory, lambda *what: self._connect().upload(*what))

    def check(self) -> None:
        with contextlib.suppress(MissingError):
            self._find_experiment(self._connect())

    def open(self, key: str, name: str) -> MlflowRun:
        api = self._connect()
        try:
            experiment = self._find_experiment(api)
        except MissingError:
            with contextlib.suppress(ExistsError):
                api.create_experiment(self._experiment)
            experiment = self._find_experiment(api)
        run = _elect(api, experiment, key, text(name)[:250])
        url, is_last = self._url_of(experiment, run), self._params == "last"
        return MlflowRun(api, run, url, self._tags, self._consoles, last_params=is_last)

    def register(self, checkpoint: Checkpoint, name: str, runs: Sequence[str]) -> Registration:
        api = self._connect()
        ids = {url: url.rpartition("/")[2] for url in runs}
        link = next((url for url in runs if _has_run(api, ids[url])), None)
        with contextlib.suppress(ExistsError):
            api.create_model(name)
        tags = {} if checkpoint.step is None else {"syncd.step": str(checkpoint.step)}
        source = f"{text(checkpoint.url)}/"  # see SnapshotRepository
        version = api.create_version(name, source, link and ids[link], tags)
        return Registration(f"models:/{name}/{version}", link)

    def find_rival(self, attempt: Attempt, root: Path) -> str | None:
        """A run that the same user's same script has begun since, where a trainer would put it."""
        api, experiments = self._connect(), {os.getenv("MLFLOW_EXPERIMENT_ID") or "0"}
        for name in filter(None, {self._experiment, os.getenv("MLFLOW_EXPERIMENT_NAME")}):
            with contextlib.suppress(MissingError):
                experiments.add(api.experiment(name)[0])
        words = set(re.findall(r"[\w-]+", attempt.facts.get("command", "")))
        since = f"attributes.start_time >= {int(attempt.started * 1000)}"
        for experiment in experiments:
            for run in api.search_runs(experiment, since):
                is_alike = run.tags.get(USER) == attempt.facts.get("user")
                if (
                    KEY not in run.tags
                    and is_alike
                    and Path(run.tags.get(SOURCE, "")).stem in words
                ):
                    return self._url_of(experiment, run)
        return None

    def environment(self, run_id: str) -> Mapping[str, str]:
        return {
            "MLFLOW_RUN_ID": run_id,
            "MLFLOW_EXPERIMENT_NAME": self._experiment,
            "MLFLOW_TRACKING_URI": self._uri,
        }

    def close(self) -> None:
        self._consoles.close()

    def _url_of(self, experiment: str, run: RunData) -> str:
        page = f"{self._server}/#/experiments/{experiment}/runs/{run.id}"
        return page if self._is_http else f"runs:/{run.id}"

    def _connect(self) -> Api:
        with self._lock:
            if self._api is None and self._needs_sdk:
                from syncd_mlflow.sdk import SdkApi

                self._api = SdkApi(self._uri)
            elif self._api is None:
                from syncd_mlflow.rest import RestApi

                self._api = RestApi(self._uri)
            return self._api

    def _find_experiment(self, api: Api) -> str:
        experiment, deleted = api.experiment(self._experiment)
        if deleted:
            raise TrackerDeniedError(
                f"the MLflow experiment {self._experiment!r} is deleted, and its name stays taken",
                f"run `mlflow experiments restore -x {experiment}`, or choose another name",
            )
        return experiment


def _elect(api: Api, experiment: str, key: str, name: str) -> RunData:
    """The server picks run ids, so a race or a lost reply makes several. All keep the same one."""
    condition = f"tags.`{KEY}` = '{key}'"
    if not (runs := api.search_runs(experiment, condition)):
        api.create_run(experiment, name, {KEY: key, **RESERVED_TAGS})
        runs = api.search_runs(experiment, condition)
    if not runs:
        raise MissingError("MLflow does not list the run that it has just created")

    def seniority(run: RunData) -> tuple[int, bool, int, str]:
        return -run.latest[ROW].step if ROW in run.latest else 1, not run.latest, *_age(run)

    winner, *others = sorted(runs, key=seniority)
    for other in others:
        if not other.latest:
            api.delete_run(other.id)
    return winner


def _has_run(api: Api, run_id: str) -> bool:
    try:
        return not api.run(run_id).deleted
    except (MissingError, InvalidError):
        return False


def _age(run: RunData) -> tuple[int, str]:
    return run.start_time, run.id


def _tracking_uri(given: str | None) -> str:
    uri = given or os.getenv("MLFLOW_TRACKING_URI")
    if not uri or ("://" not in uri and uri != "databricks" and not _SAGEMAKER.fullmatch(uri)):
        raise UsageError(
            f"{uri!r} is not the URI of an MLflow server" if uri else "no MLflow server is given",
            "set MLFLOW_TRACKING_URI, or add ?uri=http://HOST:5000 or ?uri=sqlite:///mlflow.db",
        )
    path = uri.removeprefix("sqlite:///")
    return uri.rstrip("/") if path == uri else f"sqlite:///{os.path.abspath(path)}"


def _without_secrets(uri: str) -> str:
    try:
        host = urlsplit(uri).netloc
    except ValueError as error:
        raise UsageError(f"{uri} is not a URI: {error}", "correct it") from None
    return uri.partition("?")[0].replace(host, host.rpartition("@")[2], 1)


def _require(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise MissingExtraError.of("mlflow://", package, "mlflow")
