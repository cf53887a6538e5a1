"""Keeps a run's whole config as an artifact, where params and tags cannot hold it."""

import json
import logging
import queue
import tempfile
from collections.abc import Mapping
from pathlib import Path

from syncd import redact
from syncd.base import spawn
from syncd_mlflow.api import Api, RunData

log = logging.getLogger(__name__)

_UPLOAD_SECONDS = 30  # MLflow's client retries for minutes, during which the rows would wait


class ConfigArtifact:
    def __init__(self, api: Api, data: RunData, url: str) -> None:
        self._api = api
        self._id = data.id
        self._url = url
        self._uploaded: Mapping[str, object] | None = None

    def keep(self, config: Mapping[str, object], unlisted: Mapping[str, str]) -> bool:
        """`unlisted` has the cause for each param without a place. False if those are nowhere."""
        if config == self._uploaded or (not unlisted and self._uploaded is None):
            return True
        if failure := self._upload(config):
            log.warning("%s lacks the artifact syncd/config.json: %s", self._url, redact(failure))
            return False
        if self._uploaded is None:
            log.warning(
                "%s has its whole config only in the artifact syncd/config.json; "
                "the first param without a place is %r: %s",
                self._url, *next(iter(unlisted.items())),
            )  # fmt: skip
        self._uploaded = config
        return True

    def _upload(self, config: Mapping[str, object]) -> str | None:
        """Returns the cause of a failure."""

        def upload() -> None:
            try:
                with tempfile.TemporaryDirectory(prefix="syncd-") as directory:
                    file = Path(directory, "config.json")
                    file.write_text(json.dumps(dict(config), indent=2, default=str))
                    self._api.upload(self._id, str(file), "syncd")
                outcome.put(None)
            except Exception as error:  # noqa: BLE001 - each artifact store has its own errors
                outcome.put(str(error) or repr(error))

        outcome: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        spawn("artifact", upload)
        try:
            return outcome.get(timeout=_UPLOAD_SECONDS)
        except queue.Empty:
            return f"the upload took over {_UPLOAD_SECONDS} s"
