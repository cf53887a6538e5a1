"""Decides what is left out of snapshots, and says why."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from fnmatch import translate
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from syncd.base.text import decode
from syncd.capture.checkpoints.names import OF_A_SIGN
from syncd.errors import UsageError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

IGNORE_FILE = ".syncdignore"
ASIDE = ".syncd-aside"
"""Where `syncd run` puts what would mislead the trainer. Its root may lie within ours."""

log = logging.getLogger(__name__)


class Reason(StrEnum):
    TEMPORARY = "temporary"
    SECRET = "may hold secrets"
    TOOLING = "code or environment"
    EXCLUDED = "excluded"
    SPECIAL = "socket, FIFO or device"
    OURS = "syncd's own"


DEFAULT_PATTERNS = {
    Reason.TEMPORARY: (
        "*.tmp", "*.tmp[-._]*", ".tmp*", "*.temp", "*.part", "*.partial", "*.swp", "*~", ".nfs*",
        ".fuse_hidden*", ".syncd-tmp-*", ".syncd-parts", "tmp-checkpoint-*",
        "checkpoint_tmp*", "*.orbax-checkpoint-tmp*", "*.tmp[0-9a-f]*", "*.tempstate*",
        "*[0-9]_temp/", "*-shm",
    ),
    Reason.SECRET: (
        ".env", ".env.*", ".netrc", ".git-credentials", ".ssh/", ".aws/", "*.pem", "*.key",
        "id_rsa*", "id_ecdsa*", "id_ed25519*",
    ),
    Reason.TOOLING: (".git", ".venv/", "__pycache__/"),
}  # fmt: skip

_SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


def _defaults_for(*, directories: bool) -> re.Pattern[str]:
    """One expression with a group for each reason, since every name in the root is matched."""

    def any_of(patterns: Iterable[str]) -> str:
        globs = (p.rstrip("/") for p in patterns if directories or not p.endswith("/"))
        return "|".join(map(translate, globs))

    groups = (f"(?P<{reason.name}>{any_of(lines)})" for reason, lines in DEFAULT_PATTERNS.items())
    return re.compile("|".join(groups))


_DEFAULTS = {kind: _defaults_for(directories=kind) for kind in (False, True)}


class Exclusions:
    """Gitignore patterns in rising order of power: defaults, the ignore file, exclude, include."""

    def __init__(
        self,
        root: Path,
        *,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        ours: Iterable[Path] = (),
    ) -> None:
        self._root = root
        self._ours = {str(p.relative_to(root)) for p in ours if p.is_relative_to(root)}
        self._options = [*exclude, *(f"!{pattern}" for pattern in include)]
        self._ignore_file: list[str] = []
        origin = "--include or --exclude"
        self._chosen = parse_patterns(self._options, origin) if self._options else None
        self._load()

    def reload(self) -> bool:
        """Read the ignore file again and tell whether it changed. A bad edit changes nothing."""
        try:
            return self._load()
        except UsageError as error:
            log.warning("%s", error)
            return False

    def reason(self, path: str, *, is_directory: bool) -> Reason | None:
        """Why a path under the root is left out; None if it is kept."""
        name = path.rpartition("/")[2]
        if name == ASIDE or path in self._ours:
            return Reason.OURS
        if self._chosen is not None:
            excluded = self._chosen.check_file(f"{path}/" if is_directory else path).include
            if excluded is not None:
                return Reason.EXCLUDED if excluded else None
        # By name alone, so that including `.git` includes what is in it.
        if reason := _default_reason(name, is_directory):
            return reason
        if is_directory and self._is_environment(path):
            return Reason.TOOLING
        return None

    def _is_environment(self, path: str) -> bool:
        return any(os.path.lexists(f"{self._root}/{path}/{s}") for s in _SIGNS_OF_AN_ENVIRONMENT)

    def _load(self) -> bool:
        path = self._root / IGNORE_FILE
        try:
            lines = decode(path.read_bytes()).splitlines()
        except (FileNotFoundError, NotADirectoryError):
            lines = []
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}", "make it readable") from error
        if lines == self._ignore_file:
            return False
        self._ignore_file = lines
        self._chosen = parse_patterns([*lines, *self._options], str(path))
        return True


@lru_cache(1024)  # trials repeat each other's names
def _default_reason(name: str, is_directory: bool) -> Reason | None:
    if found := _DEFAULTS[is_directory].match(name):
        return Reason[str(found.lastgroup)]
    return Reason.TEMPORARY if not is_directory and OF_A_SIGN.search(name) else None


def parse_patterns(lines: Iterable[str], origin: str) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # slow to import, and seldom needed

    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise UsageError(
            f"cannot use a pattern of {origin}: {error}", "write it as in a .gitignore file"
        ) from error
