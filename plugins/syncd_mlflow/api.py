"""The few calls that syncd makes to MLflow, whichever way it gets there."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from syncd.errors import TrackerError
from syncd.metrics import TrackerBusyError, TrackerDeniedError


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int


@dataclass(frozen=True, slots=True)
class RunData:
    id: str
    start_time: int
    status: str
    deleted: bool
    artifact_uri: str
    tags: Mapping[str, str]
    params: Mapping[str, str]

    latest: Mapping[str, Point]
    """Each metric's point with the highest step."""


class InvalidError(TrackerError):
    """Bad data, or a write to something deleted: MLflow has one code for both."""


class UnclearError(TrackerError):
    """A code that servers give both for an item that they cannot keep and for their own faults."""


class InternalError(UnclearError):
    """The server's own fault, unless the file store has met a name that it cannot keep."""


class MissingError(TrackerError):
    pass


class ExistsError(TrackerError):
    pass


def error_for(code: str, message: str) -> TrackerError:
    if code in {"UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED"}:
        return TrackerDeniedError(
            f"MLflow refused the credentials: {message}",
            "set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD",
        )
    kinds: dict[str, type[TrackerError]] = {
        "INVALID_PARAMETER_VALUE": InvalidError,
        "RESOURCE_LIMIT_EXCEEDED": InvalidError,
        "QUOTA_EXCEEDED": InvalidError,
        "REQUEST_LIMIT_EXCEEDED": TrackerBusyError,
        "BAD_REQUEST": UnclearError,
        "INTERNAL_ERROR": InternalError,
        "HTTP 400": UnclearError,
        "RESOURCE_DOES_NOT_EXIST": MissingError,
        "RESOURCE_ALREADY_EXISTS": ExistsError,
    }
    return kinds.get(code, TrackerError)(f"MLflow answered {code}: {message}")


def require_reach(artifact_uri: str) -> None:
    """For a remote server. Its client would take the server's own path for one on this node."""
    if artifact_uri.startswith(("/", "file:")):
        raise TrackerError("the server keeps artifacts on its own disk, and does not serve them")


class Api(Protocol):
    def experiment(self, name: str) -> tuple[str, bool]:
        """Its id, and whether it is deleted."""

    def create_experiment(self, name: str) -> None: ...

    def search_runs(self, experiment: str, condition: str) -> list[RunData]: ...

    def create_run(self, experiment: str, name: str, tags: Mapping[str, str]) -> None: ...

    def run(self, run: str) -> RunData: ...

    def delete_run(self, run: str) -> None: ...

    def set_status(self, run: str, status: str) -> None: ...

    def history(self, run: str, key: str) -> Iterable[Point]: ...

    def upload(self, run: str, file: str, folder: str) -> None:
        """Make a local file an artifact in a folder of the run."""

    def create_model(self, name: str) -> None: ...

    def create_version(
        self, name: str, source: str, run: str | None, tags: Mapping[str, str]
    ) -> str:
        """Returns its number."""

    def log(
        self,
        run: str,
        points: Sequence[Point] = (),
        params: Sequence[tuple[str, str]] = (),
        tags: Sequence[tuple[str, str]] = (),
    ) -> None:
        """One request, so the caller keeps within the limits of a batch."""
