"""Lets MLflow download `syncd://` URLs. It joins through `mlflow.artifact_repository`."""

import posixpath
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

import fsspec
from mlflow.entities import FileInfo
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository

from syncd import SyncdError, local_path

_WHOLE = re.compile(r"[^:/]/\Z")


class SnapshotRepository(ArtifactRepository):  # type: ignore[misc]
    """Read-only. MLflow takes a URL's last part for a path in it, though that is the store's.

    So a path counts as one inside the checkpoint only after a URL that ends in a slash, as the
    source of a registered version does.
    """

    def download_artifacts(self, artifact_path: str | None, dst_path: str | None = None) -> str:
        try:
            cached = local_path(self._url(artifact_path))
        except SyncdError as error:
            raise MlflowException(str(error)) from error
        # A copy, since MLflow writes into what it has downloaded.
        target = Path(dst_path or tempfile.mkdtemp(prefix="syncd-")).absolute()
        inner = self._inner(artifact_path)
        if cached.is_dir():
            return str(shutil.copytree(cached, target / inner, dirs_exist_ok=True))
        target /= inner or cached.name
        target.parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copyfile(cached, target))

    def list_artifacts(self, path: str | None = None) -> list[Any]:
        filesystem, top = fsspec.url_to_fs(self._url(path))
        listed = []
        for entry in filesystem.ls(top) if filesystem.isdir(top) else ():
            name = posixpath.join(self._inner(path), posixpath.basename(entry["name"]))
            is_directory = entry["type"] == "directory"
            listed.append(FileInfo(name, is_directory, None if is_directory else entry["size"]))
        return listed

    def _download_file(self, remote_file_path: str, local: str) -> None:
        shutil.copyfile(local_path(self._url(remote_file_path)), local)

    def log_artifact(self, *_: Any, **__: Any) -> NoReturn:
        raise MlflowException("a snapshot is read-only; write under the root that syncd watches")

    log_artifacts = delete_artifacts = log_artifact

    def _inner(self, path: str | None) -> str:
        inner = path if path and _WHOLE.search(self.artifact_uri) else ""
        return posixpath.normpath(f"/{inner}").lstrip("/")

    def _url(self, path: str | None) -> str:
        root: str = self.artifact_uri
        if path and not _WHOLE.search(root):
            parts = urlsplit(root)
            slashes = "//" if re.search(r"[^:]:\Z", parts.path) else "/"
            above = parts.path if parts.path.endswith("/") else parts.path + slashes
            return parts._replace(path=above + path).geturl()
        checkpoint, _, store = root.removesuffix("/").partition("::")
        inner = self._inner(path)
        return f"{checkpoint}{'/' * bool(inner)}{inner}::{store}"
