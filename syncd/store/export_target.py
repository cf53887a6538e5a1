"""An fsspec URL that takes plain files, each whole or not at all."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from syncd.base import paths
from syncd.base.redaction import redact
from syncd.config.units import MIB
from syncd.errors import StoreError, SyncdError
from syncd.store.backends import backend_for
from syncd.store.backends.clouds import AzureBackend, GcsBackend, S3Backend, gcs_filesystem
from syncd.store.backends.retrying import RetryingBackend
from syncd.store.entries import Content, hash_of, version_of
from syncd.store.format import to_bytes
from syncd.store.limits import Limits
from syncd.store.restorer import TEMPORARY_PREFIX

_SMALLEST_PART = 8 * MIB
_MOST_PARTS = 9000  # S3 takes 10,000
_STAMP_FIELDS = ("ETag", "etag", "generation", "mtime", "last_modified", "created")


class Found(NamedTuple):
    size: int

    stamp: str
    """Changes when the object does."""


class ExportTarget:
    """Every failure comes out as a SyncdError."""

    def __init__(self, url: str, limits: Limits) -> None:
        self.url = redact(url).rstrip("/")
        backend = backend_for(url, {}, limits)
        self.backend = RetryingBackend(backend, self.url, limits)
        self._is_bucket = isinstance(backend, S3Backend | GcsBackend | AzureBackend)
        self._keeps_parts = isinstance(backend, S3Backend)  # elsewhere they expire
        # A stream cannot be repeated as a whole, so this connection keeps its library's retries.
        options = {"skip_instance_cache": True, "use_listings_cache": False}
        self.backend.list(TEMPORARY_PREFIX)  # names a wrong bucket or endpoint within seconds
        with self._failing_to("reach", ""):
            if isinstance(backend, GcsBackend):
                self._files = gcs_filesystem(options)
                root = self._files._strip_protocol(url)
            else:
                from fsspec.core import url_to_fs

                self._files, root = url_to_fs(url, **options)
        self._prefix = f"{root.rstrip('/')}/"

    def list(self) -> dict[str, Found]:
        with self._failing_to("list", ""):
            listing = self._files.find(self._prefix, detail=True)
        return {
            name.removeprefix(self._prefix): Found(
                details["size"], str(next(filter(None, map(details.get, _STAMP_FIELDS)), ""))
            )
            for name, details in listing.items()
            if name.startswith(self._prefix)
        }

    def starts_with(self, path: str, content: Content) -> bool:
        offset = 0
        for extent in content.extents:
            if hash_of(self.backend.read(path, (offset, offset + extent.size))) != extent.hash:
                return False
            offset += extent.size
        return True

    def write(self, path: str, size: int, pieces: Iterable[bytes]) -> None:
        with self._failing_to("write", path):
            if self._is_bucket:
                self._upload(self._prefix + path, size, pieces)
            else:
                self._write_and_rename(self._prefix + path, pieces)

    def _upload(self, name: str, size: int, pieces: Iterable[bytes]) -> None:
        """A bucket shows an object once it is closed, so one that fails must never be."""
        part_size = max(_SMALLEST_PART, (size // _MOST_PARTS // MIB + 1) * MIB)
        file: Any = self._files.open(name, "wb", block_size=part_size)
        try:
            for piece in pieces:
                file.write(piece)
            file.close()
        except BaseException:
            file.forced = file.closed = True  # or dropping the handle would commit it
            if self._keeps_parts:
                with contextlib.suppress(Exception):  # they are only waste
                    file.discard()
            raise

    def _write_and_rename(self, name: str, pieces: Iterable[bytes]) -> None:
        folder = paths.parent_of(name)
        temporary = f"{folder}/{TEMPORARY_PREFIX}{version_of(to_bytes(name))}"
        self._files.makedirs(folder, exist_ok=True)
        try:
            with self._files.open(temporary, "wb") as file:
                for piece in pieces:
                    file.write(piece)
            # Not `mv` where it is only fsspec's own, which takes brackets in a name for a pattern.
            if type(self._files).mv.__module__ == "fsspec.spec":
                self._files.cp_file(temporary, name)
            else:
                self._files.mv(temporary, name)
        finally:
            with contextlib.suppress(Exception):  # the next export replaces what is left
                self._files.rm_file(temporary)

    @contextlib.contextmanager
    def _failing_to(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except SyncdError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise StoreError(
                f"cannot {verb} {self.url}/{path}: {cause}",
                "check the URL and your access to it, then run the same command again",
            ) from error
