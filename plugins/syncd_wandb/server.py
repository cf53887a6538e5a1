"""Looks at W&B's server through the SDK's public API, and reads the SDK's errors."""

import re
import threading
from collections.abc import Iterator
from typing import Any

import wandb

from syncd.errors import TrackerError
from syncd.metrics import RunLostError, TrackerDeniedError
from syncd_wandb.wire import BusyError, Project

_REQUEST_SECONDS = 20
_MOST_SUCCESSORS = 100
_DELETED = {409, 410}


class Server:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._local = threading.local()
        # The core retries, with its own sense of time.
        wandb.setup(wandb.Settings(x_graphql_retry_max=1, x_graphql_retry_wait_min_seconds=0.2))

    def check(self) -> None:
        wandb.Api(timeout=_REQUEST_SECONDS)

    def find_or_create(self, key: str) -> Any:
        """The first of `key`, `key-2`, ... that was not deleted. A deleted id stays taken."""
        for generation in range(1, _MOST_SUCCESSORS):
            run_id = key if generation == 1 else f"{key}-{generation}"
            try:
                return self.fetch(run_id)
            except RunLostError:
                pass
            try:
                self._api().create_run(
                    run_id=run_id, project=self.project.name, entity=self.project.entity
                )
            except Exception as error:
                if _status(error) in _DELETED:
                    continue
                if _status(error) == 404:
                    raise TrackerDeniedError(
                        f"W&B does not know {self.project.entity}/{self.project.name}: {error}",
                        "check the entity, and that the key's owner may write there",
                    ) from error
                raise
            return self.fetch(run_id)
        raise TrackerDeniedError(f"W&B refuses the run id {key} and all of its successors")

    def fetch(self, run_id: str) -> Any:
        api = self._api()
        api.flush()
        try:
            return api.run(f"{self.project.entity}/{self.project.name}/{run_id}")
        except Exception as error:
            if any(str(cause).startswith("Could not find run") for cause in _chain(error)):
                raise RunLostError(f"the run {run_id} is gone") from error
            raise

    def _api(self) -> Any:
        if not hasattr(self._local, "api"):
            self._local.api = wandb.Api(timeout=_REQUEST_SECONDS)
        return self._local.api


def translate(error: Exception) -> TrackerError:
    if isinstance(error, TrackerError):
        return error
    if _status(error) in {401, 403} or re.search(r"(?i)api.key|wandb login", str(error)):
        return TrackerDeniedError(
            f"W&B refused the credentials: {_brief(error)}",
            "set WANDB_API_KEY to a key that may write to the project, or run `wandb login`",
        )
    if _status(error) == 429 or "HTTP 429" in str(error):  # once retried, it is only in the text
        return BusyError(f"W&B limits the rate of requests: {_brief(error)}")
    return TrackerError(f"W&B failed: {_brief(error)}")


def is_core_dead(error: BaseException) -> bool:
    """Whether the SDK has lost wandb-core, the process that does all its networking."""
    return any(
        isinstance(cause, BrokenPipeError | ConnectionResetError)
        or type(cause).__name__ in {"MailboxClosedError", "HandleAbandonedError"}
        for cause in _chain(error)
    )


def is_failed_query(error: BaseException) -> bool:
    kinds = {type(cause).__name__ for cause in _chain(error)}
    return not kinds.isdisjoint({"WandbApiFailedError", "ValidationError"})


def _brief(error: BaseException) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def _status(error: BaseException) -> int | None:
    statuses = (getattr(getattr(e, "response", None), "http_status", None) for e in _chain(error))
    return next(filter(None, statuses), None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
