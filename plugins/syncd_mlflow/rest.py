"""MLflow's REST API, without MLflow's client: that costs seconds and over 60 MB to import."""

import configparser
import json
import math
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests

from syncd.errors import TrackerError
from syncd.metrics import TrackerBusyError, TrackerDeniedError
from syncd_mlflow.api import Point, RunData, error_for, require_reach

_CONNECT_SECONDS = 10
_HISTORY_PAGE = 25_000
_CODES_OF_PROXIES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    413: "INVALID_PARAMETER_VALUE",
}


class RestApi:
    def __init__(self, uri: str) -> None:
        self._uri = uri.rstrip("/")
        self._local = threading.local()
        self._homes: dict[str, str] = {}

    def experiment(self, name: str) -> tuple[str, bool]:
        found = self._call("GET", "experiments/get-by-name", experiment_name=name)["experiment"]
        return found["experiment_id"], found.get("lifecycle_stage") == "deleted"

    def create_experiment(self, name: str) -> None:
        self._call("POST", "experiments/create", name=name)

    def search_runs(self, experiment: str, condition: str) -> list[RunData]:
        found = self._call("POST", "runs/search", experiment_ids=[experiment], filter=condition)
        return [_run_data(run) for run in found.get("runs", [])]

    def create_run(self, experiment: str, name: str, tags: Mapping[str, str]) -> None:
        self._call(
            "POST", "runs/create",
            experiment_id=experiment, run_name=name, start_time=_now(),
            tags=_pairs([*tags.items()]),
        )  # fmt: skip

    def run(self, run: str) -> RunData:
        return _run_data(self._call("GET", "runs/get", run_id=run)["run"])

    def delete_run(self, run: str) -> None:
        self._call("POST", "runs/delete", run_id=run)

    def set_status(self, run: str, status: str) -> None:
        ending = {} if status == "RUNNING" else {"end_time": _now()}
        self._call("POST", "runs/update", run_id=run, status=status, **ending)

    def history(self, run: str, key: str) -> Iterator[Point]:
        query = {"run_id": run, "metric_key": key, "max_results": _HISTORY_PAGE}
        while True:
            page = self._call("GET", "metrics/get-history", **query)
            yield from map(_point, page.get("metrics", []))
            if not (token := page.get("next_page_token")):
                return
            query["page_token"] = token

    def upload(self, run: str, file: str, folder: str) -> None:
        home = self._homes[run] = self._homes.get(run) or self.run(run).artifact_uri
        if served := re.fullmatch(r"mlflow-artifacts:/([^/].*)", home):
            path = quote(f"{served[1]}/{folder}/{Path(file).name}")
            with open(file, "rb") as content:
                self._request("PUT", f"mlflow-artifacts/artifacts/{path}", data=content)
            return
        require_reach(home)
        from syncd_mlflow.sdk import SdkApi  # only the client knows every kind of artifact store

        SdkApi(self._uri).upload(run, file, folder)

    def create_model(self, name: str) -> None:
        self._call("POST", "registered-models/create", name=name)

    def create_version(
        self, name: str, source: str, run: str | None, tags: Mapping[str, str]
    ) -> str:
        fields = {"name": name, "source": source, "tags": _pairs([*tags.items()]), "run_id": run}
        created = self._call("POST", "model-versions/create", **fields)
        return str(created["model_version"]["version"])

    def log(
        self,
        run: str,
        points: Sequence[Point] = (),
        params: Sequence[tuple[str, str]] = (),
        tags: Sequence[tuple[str, str]] = (),
    ) -> None:
        metrics = [
            # Protobuf's JSON wants "NaN" and "Infinity" in quotes.
            {"key": k, "value": v if math.isfinite(v) else json.dumps(v), "timestamp": t, "step": s}
            for k, v, t, s in points
        ]
        self._call(
            "POST", "runs/log-batch",
            run_id=run, metrics=metrics, params=_pairs(params), tags=_pairs(tags),
        )  # fmt: skip

    def _call(self, method: str, endpoint: str, /, **fields: Any) -> Any:
        where = "params" if method == "GET" else "json"
        return self._request(method, f"mlflow/{endpoint}", **{where: fields})

    def _request(self, method: str, path: str, **content: Any) -> Any:
        if not hasattr(self._local, "session"):
            self._local.session = _session()
        session: requests.Session = self._local.session
        try:
            response = session.request(
                method,
                f"{self._uri}/api/2.0/{path}",
                **content,
                timeout=(_CONNECT_SECONDS, float(os.getenv("MLFLOW_HTTP_REQUEST_TIMEOUT") or 60)),
                verify=session.verify,  # or REQUESTS_CA_BUNDLE would outrank MLflow's variables
            )
        except requests.exceptions.SSLError as error:
            raise TrackerError(
                f"cannot talk TLS with {self._uri}: {_root_cause(error)}",
                "set MLFLOW_TRACKING_SERVER_CERT_PATH if the server has a private certificate",
            ) from error
        except OSError as error:
            raise TrackerError(
                f"cannot reach MLflow at {self._uri}: {_root_cause(error)}",
                "check that the server is up, and MLFLOW_TRACKING_URI or ?uri=",
            ) from error
        is_uploaded = method == "PUT" and response.ok and not response.content
        return {} if is_uploaded else self._answer(response)

    def _answer(self, response: requests.Response) -> Any:
        try:
            answer = response.json()
        except ValueError:
            answer = None
        status = response.status_code
        if isinstance(answer, dict) and response.ok:
            return answer
        if status == 429 or (status == 503 and "Retry-After" in response.headers):
            cause = answer.get("message") if isinstance(answer, dict) else None
            problem = f"MLflow answered HTTP {status}: {str(cause or response.reason)[:500]}"
            raise TrackerBusyError.of(problem, response.headers)
        if isinstance(answer, dict) and "error_code" in answer:
            raise error_for(answer["error_code"], str(answer.get("message", ""))[:500])
        if response.ok:
            raise TrackerDeniedError(
                f"{self._uri} does not answer as an MLflow server does",
                "check the address, and whether a login page stands before it",
            )
        cause = " ".join(re.sub(r"<[^>]*>", " ", response.text[:5000]).split())[:500]
        if status == 403 and "host header" in cause.lower():
            raise TrackerDeniedError(
                f"MLflow does not answer to the host name in {self._uri}: {cause}",
                "add the name to the server's --allowed-hosts",
            )
        raise error_for(_CODES_OF_PROXIES.get(status, f"HTTP {status}"), cause or response.reason)


def _session() -> requests.Session:
    session = requests.Session()
    saved = configparser.ConfigParser()
    saved.read(Path("~/.mlflow/credentials").expanduser())
    username, password = (
        os.getenv(name) or saved.get("mlflow", name.lower(), fallback="")
        for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
    )
    if username and password:
        session.auth = (username.encode(), password.encode())  # type: ignore[assignment]
    elif token := os.getenv("MLFLOW_TRACKING_TOKEN"):
        session.headers["Authorization"] = f"Bearer {token}"
    if os.getenv("MLFLOW_TRACKING_INSECURE_TLS", "").lower() in {"true", "1"}:
        session.verify = False
    else:
        session.verify = os.getenv("MLFLOW_TRACKING_SERVER_CERT_PATH") or True
    session.cert = os.getenv("MLFLOW_TRACKING_CLIENT_CERT_PATH") or None
    return session


def _run_data(run: Any) -> RunData:
    info, data = run["info"], run.get("data", {})
    return RunData(
        id=info["run_id"],
        start_time=int(info.get("start_time", 0)),
        status=info["status"],
        deleted=info.get("lifecycle_stage") == "deleted",
        artifact_uri=info.get("artifact_uri", ""),
        tags={tag["key"]: tag.get("value", "") for tag in data.get("tags", [])},
        params={param["key"]: param.get("value", "") for param in data.get("params", [])},
        latest={point["key"]: _point(point) for point in data.get("metrics", [])},
    )


def _point(point: Any) -> Point:
    value, timestamp, step = (point.get(field, 0) for field in ("value", "timestamp", "step"))
    return Point(point["key"], float(value), int(timestamp), int(step))


def _pairs(pairs: Sequence[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"key": key, "value": value} for key, value in pairs]


def _root_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def _now() -> int:
    return int(time.time() * 1000)
