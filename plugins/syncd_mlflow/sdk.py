"""MLflow through its own client: for databases, Databricks, SageMaker and other plugins."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mlflow import set_tracking_uri
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking import MlflowClient

from syncd.errors import MissingExtraError
from syncd_mlflow.api import Point, RunData, error_for, require_reach


class SdkApi:
    def __init__(self, uri: str) -> None:
        self._is_remote = uri.startswith(("http://", "https://"))
        for chatty in ("mlflow", "alembic"):
            logging.getLogger(chatty).setLevel(logging.WARNING)
        with _translated():
            if uri.startswith("arn:"):
                set_tracking_uri(uri)  # SageMaker's plugin signs requests for this one
            self._client = MlflowClient(tracking_uri=uri)

    def experiment(self, name: str) -> tuple[str, bool]:
        with _translated():
            found = self._client.get_experiment_by_name(name)
        if found is None:
            raise error_for("RESOURCE_DOES_NOT_EXIST", name)
        return found.experiment_id, found.lifecycle_stage == "deleted"

    def create_experiment(self, name: str) -> None:
        with _translated():
            self._client.create_experiment(name)

    def search_runs(self, experiment: str, condition: str) -> list[RunData]:
        with _translated():
            return [_run_data(run) for run in self._client.search_runs([experiment], condition)]

    def create_run(self, experiment: str, name: str, tags: Mapping[str, str]) -> None:
        with _translated():
            self._client.create_run(experiment, tags=dict(tags), run_name=name)

    def run(self, run: str) -> RunData:
        with _translated():
            return _run_data(self._client.get_run(run))

    def delete_run(self, run: str) -> None:
        with _translated():
            self._client.delete_run(run)

    def set_status(self, run: str, status: str) -> None:
        with _translated():
            if status == "RUNNING":
                self._client.update_run(run, status=status)
            else:
                self._client.set_terminated(run, status)

    def history(self, run: str, key: str) -> list[Point]:
        with _translated():
            return [_point(metric) for metric in self._client.get_metric_history(run, key)]

    def upload(self, run: str, file: str, folder: str) -> None:
        if self._is_remote:
            require_reach(self.run(run).artifact_uri)
        with _translated():
            self._client.log_artifact(run, file, folder)

    def create_model(self, name: str) -> None:
        with _translated():
            self._client.create_registered_model(name)

    def create_version(
        self, name: str, source: str, run: str | None, tags: Mapping[str, str]
    ) -> str:
        with _translated():
            return str(self._client.create_model_version(name, source, run, dict(tags)).version)

    def log(
        self,
        run: str,
        points: Sequence[Point] = (),
        params: Sequence[tuple[str, str]] = (),
        tags: Sequence[tuple[str, str]] = (),
    ) -> None:
        with _translated():
            self._client.log_batch(
                run,
                metrics=[Metric(*point) for point in points],
                params=[Param(*pair) for pair in params],
                tags=[RunTag(*pair) for pair in tags],
                synchronous=True,
            )


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        raise error_for(error.error_code, error.message[:500]) from error
    except ModuleNotFoundError as error:
        raise MissingExtraError.of("this MLflow URI", error.name or "?", "mlflow") from error


def _run_data(run: Any) -> RunData:
    return RunData(
        id=run.info.run_id,
        start_time=run.info.start_time or 0,
        status=run.info.status,
        deleted=run.info.lifecycle_stage == "deleted",
        artifact_uri=run.info.artifact_uri or "",
        tags=run.data.tags,
        params=run.data.params,
        latest={point.key: _point(point) for point in run.data.to_proto().metrics},
    )


def _point(metric: Any) -> Point:
    return Point(metric.key, metric.value, metric.timestamp, metric.step)
