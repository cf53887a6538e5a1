"""Looks at W&B's server through the SDK's public API, and reads the SDK's errors."""

import base64
import copy
import http.client
import json
import re
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from typing import Any

import wandb

from syncd.errors import TrackerError
from syncd.metrics import RunLostError, TrackerBusyError, TrackerDeniedError
from syncd_wandb.wire import Project

_REQUEST_SECONDS = 20
_MOST_SUCCESSORS = 100
_DELETED = {409, 410}
_LONGEST_PAUSE = 300.0
_SMALLEST_QUERY = """query Project($name: String!, $entity: String!) {
    project(name: $name, entityName: $entity) { id }
}"""


class Server:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.queries = 0
        self._lock = threading.RLock()
        self._client: Any = None
        self._busy: TrackerBusyError | None = None
        self._busy_until = 0.0
        # The core retries, with its own sense of time.
        wandb.setup(wandb.Settings(x_graphql_retry_max=1, x_graphql_retry_wait_min_seconds=0.2))

    def check(self) -> None:
        wandb.Api(timeout=_REQUEST_SECONDS)

    def spend(self, queries: int) -> None:
        """Precedes whatever makes queries. Raises during a pause that the server has asked for."""
        with self._lock:
            if self._busy and (left := self._busy_until - time.monotonic()) > 0:
                raise TrackerBusyError(self._busy.problem, retry_after=left)
            self.queries += queries

    def find_or_create(self, key: str) -> Any:
        """The first of `key`, `key-2`, ... that was not deleted. A deleted id stays taken."""
        for generation in range(1, _MOST_SUCCESSORS):
            run_id = key if generation == 1 else f"{key}-{generation}"
            try:
                return self.fetch(run_id)
            except RunLostError:
                pass
            try:
                self.spend(1)
                return self._api().create_run(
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
        raise TrackerDeniedError(f"W&B refuses the run id {key} and all of its successors")

    def fetch(self, run_id: str) -> Any:
        self.spend(1)
        api = self._api()
        try:
            return api.run(f"{self.project.entity}/{self.project.name}/{run_id}")
        except Exception as error:
            if any(str(cause).startswith("Could not find run") for cause in _chain(error)):
                raise RunLostError(f"the run {run_id} is gone") from error
            raise

    def fetch_many(self, run_ids: Sequence[str]) -> dict[str, Any]:
        self.spend(1)
        runs = self._api().runs(
            f"{self.project.entity}/{self.project.name}",
            filters={"name": {"$in": list(run_ids)}},
            per_page=len(run_ids),
            lazy=False,
        )
        return {run.id: run for run in runs}

    def mutate(self, mutation: str, **variables: Any) -> Any:
        self.spend(1)
        return self._api()._service_api.execute_graphql(mutation, variables)

    def translate(self, error: Exception) -> TrackerError:
        if isinstance(error, TrackerError):
            return error
        if _status(error) in {401, 403} or re.search(r"(?i)api.key|wandb login", str(error)):
            return TrackerDeniedError(
                f"W&B refused the credentials: {_brief(error)}",
                "set WANDB_API_KEY to a key that may write to the project, or run `wandb login`",
            )
        if _status(error) in {None, 429} and (busy := self._ask_for_the_pause()):
            with self._lock:
                pause = min(busy.retry_after, _LONGEST_PAUSE)
                self._busy, self._busy_until = busy, time.monotonic() + pause
            return busy
        kind = TrackerBusyError if _status(error) == 429 else TrackerError
        return kind(f"W&B failed: {_brief(error)}")

    def _ask_for_the_pause(self) -> TrackerBusyError | None:
        """The SDK passes on neither the status nor the headers of a query that it has retried."""
        settings = wandb.setup().settings
        variables = {"name": self.project.name, "entity": self.project.entity}
        request = urllib.request.Request(
            f"{settings.base_url}/graphql",
            json.dumps({"query": _SMALLEST_QUERY, "variables": variables}).encode(),
            {"Content-Type": "application/json"},
        )
        if key := self._client.api_key if self._client else settings.api_key:
            credentials = base64.b64encode(f"api:{key}".encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {credentials}")
        try:
            self.spend(1)
            urllib.request.urlopen(request, timeout=5).close()
        except TrackerBusyError as busy:
            return busy
        except urllib.error.HTTPError as reply:
            with reply:
                if reply.code == 429 or (reply.code == 503 and "Retry-After" in reply.headers):
                    problem = "W&B limits the rate of requests"
                    return TrackerBusyError.of(problem, dict(reply.headers.items()))
        except (OSError, http.client.HTTPException):
            pass  # the SDK's error says more about an outage
        return None

    def _api(self) -> Any:
        """With an empty cache of runs. One for all threads, since the core paces each by itself."""
        if self._client is None:
            self.spend(1)
            self._client = wandb.Api({"entity": self.project.entity}, timeout=_REQUEST_SECONDS)
        api = copy.copy(self._client)
        api.flush()
        return api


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
