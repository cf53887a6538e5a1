"""A store in a directory: write a temporary file, fsync, then link or rename."""

import contextlib
import errno
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from syncd.base import linux
from syncd.store.backends.protocol import FullError, Listed, RefusedError

_TEMPORARY = ".tmp-"
_ABANDONED_AFTER = 24 * 3600
_NOT_WORTH_CACHING = 1 << 20
_NO_HARD_LINKS = {errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS}
_REMEDIES = {
    errno.ENOSPC: "free some space on that disk",
    errno.EDQUOT: "free some space, or raise the quota",
    errno.EFBIG: "raise the limit on file sizes",
    errno.EACCES: "give this user access to the directory",
    errno.EPERM: "give this user access to the directory",
    errno.EROFS: "choose a directory that can be written",
    errno.ENOTDIR: "give the path of a directory",
    errno.EEXIST: "give the path of a directory",
    errno.EISDIR: "give the path of a store",
    errno.ELOOP: "give the path of a directory",
    errno.ENAMETOOLONG: "give a shorter path",
}


class LocalBackend:
    creates_atomically = True

    def __init__(self, root: Path) -> None:
        self._root = root

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        with _refusals(), open(self._root / name, "rb") as file:
            if span is None:
                return file.read()
            file.seek(span[0])
            return file.read(span[1] - span[0])

    def write(self, name: str, data: bytes) -> None:
        with self._staged(name, data) as temporary:
            temporary.replace(self._root / name)

    def create(self, name: str, data: bytes) -> bool:
        with self._staged(name, data) as temporary:
            try:
                os.link(temporary, self._root / name)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                # As on FAT and bucket mounts. The writer's probe sees this, and warns.
                temporary.replace(self._root / name)
            return True

    def list(self, folder: str, after: str = "") -> list[Listed]:
        found: dict[str, Listed] = {}
        with _refusals(), contextlib.suppress(FileNotFoundError):
            # What was deleted under us may have a successor that came after we read the names.
            while not self._add_new(self._root / folder, after, found):
                pass
        # A temporary file shows once it is abandoned, so that prune removes it.
        return [
            item
            for item in found.values()
            if not item.name.startswith(_TEMPORARY) or time.time() - item.time > _ABANDONED_AFTER
        ]

    def delete(self, name: str) -> None:
        with _refusals(), contextlib.suppress(FileNotFoundError):
            (self._root / name).unlink()
            if not name.startswith("packs/"):  # a pack that comes back is only waste
                sync_directory((self._root / name).parent)

    def close(self) -> None:
        pass

    def _add_new(self, folder: Path, after: str, found: dict[str, Listed]) -> bool:
        """Returns whether every object was still there when we came to it."""
        is_complete = True
        for name in os.listdir(folder):
            if name > after and name not in found:
                try:
                    status = os.lstat(folder / name)
                    found[name] = Listed(name, status.st_size, status.st_mtime)
                except FileNotFoundError:
                    is_complete &= name.startswith(_TEMPORARY)
        return is_complete

    @contextlib.contextmanager
    def _staged(self, name: str, data: bytes) -> Iterator[Path]:
        temporary = self._root / "packs" / f"{_TEMPORARY}{secrets.token_hex(12)}"
        folder = (self._root / name).parent
        with _refusals():
            _make_directory(temporary.parent)
            _make_directory(folder)
            try:
                with open(temporary, "xb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                    if len(data) >= _NOT_WORTH_CACHING:
                        linux.drop_from_cache(file.fileno())
                yield temporary
            finally:
                temporary.unlink(missing_ok=True)
            sync_directory(folder)


def sync_directory(path: Path) -> None:
    """Make the names in a directory durable, where its filesystem can."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(descriptor)


def _make_directory(path: Path) -> None:
    if not path.is_dir():
        _make_directory(path.parent)
        try:
            path.mkdir(exist_ok=True)
        except FileNotFoundError as error:
            if not path.parent.is_dir():
                raise  # it was removed just now, so another try may work
            problem = f"no directory can be made in {path.parent}"  # as in /proc
            raise RefusedError(problem, _REMEDIES[errno.EROFS]) from error
        sync_directory(path.parent)


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _REMEDIES:
            kind = FullError if error.errno in {errno.ENOSPC, errno.EDQUOT} else RefusedError
            raise kind(os.strerror(error.errno), _REMEDIES[error.errno]) from error
        raise
