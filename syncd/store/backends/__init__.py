"""Moves bytes to and from a store's URL, and knows nothing of snapshots."""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from syncd.base.words import closest
from syncd.config.s3_options import needs_s3fs
from syncd.errors import MissingExtraError, UsageError
from syncd.store.backends.local import LocalBackend
from syncd.store.backends.protocol import Backend, Listed
from syncd.store.limits import Limits

__all__ = ["Backend", "Listed", "backend_for", "local_path_of"]

_PACKAGE_OF_EXTRA = {"s3": "s3fs", "gcs": "gcsfs", "azure": "adlfs"}
_EXTRA_OF_SCHEME = {
    "s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs",
    "az": "azure", "abfs": "azure", "abfss": "azure",
}  # fmt: skip
_LOCAL_SCHEME = re.compile(r"(file|local)://")
_MISTYPED_CLOUD = re.compile(rf"({'|'.join(_EXTRA_OF_SCHEME)})(:/?(?!/)|//)(.*)", re.DOTALL)


def local_path_of(url: str) -> Path | None:
    """The directory that a store's URL names, if it names one."""
    if not url or "\0" in url:
        raise UsageError(f"{url!r} is not a store", "give a directory or a URL like s3://bucket/x")
    if scheme := _LOCAL_SCHEME.match(url):
        url = url[scheme.end() :]
    elif "://" in url:
        return None
    elif typo := _MISTYPED_CLOUD.fullmatch(url):
        # As a path it would quietly keep the snapshots on the node that they should outlive.
        raise UsageError(f"{url} is not a URL", f"did you mean {typo[1]}://{typo[3]}?")
    return Path(os.path.abspath(os.path.expanduser(url)))


def backend_for(url: str, options: Mapping[str, Any], limits: Limits) -> Backend:
    """A backend that has not connected yet, and does not retry."""
    if path := local_path_of(url):
        return LocalBackend(path)
    from syncd.store.backends import clouds, remote

    scheme, _, rest = url.partition("://")
    if not (extra := _EXTRA_OF_SCHEME.get(scheme)):
        for link in scheme.split("::"):
            _check_scheme(link)
        return remote.RemoteBackend(url, options, limits)
    if find_spec(package := _PACKAGE_OF_EXTRA[extra]) is None:
        raise MissingExtraError.of(f"the store {url}", package, extra)
    if not rest.partition("/")[0]:
        raise UsageError(f"{url} names no bucket", f"write it like {scheme}://bucket/experiment")
    if "?" in rest or "#" in rest or ":" in rest.partition("/")[0]:
        raise UsageError(
            f"{url} holds more than a bucket and a path",
            "give credentials and endpoints through the environment",
        )
    if extra == "s3" and not needs_s3fs(options):
        return clouds.PlainS3Backend(url, options, limits)
    kinds = {"s3": clouds.S3Backend, "gcs": clouds.GcsBackend, "azure": clouds.AzureBackend}
    return kinds[extra](url, options, limits)


def _check_scheme(scheme: str) -> None:
    import fsspec

    known = {*fsspec.available_protocols(), *fsspec.registry, *_EXTRA_OF_SCHEME}
    if scheme not in known:
        close = closest(scheme.lower(), _EXTRA_OF_SCHEME, 0.5)
        close = close or closest(scheme.lower(), known, 0.6)
        raise UsageError(
            f"no store has the scheme {scheme}://",
            f"did you mean {close}://?" if close else "use a path, s3://, gs:// or az://",
        )
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise MissingExtraError(f"cannot use {scheme}:// stores", str(error)) from error
