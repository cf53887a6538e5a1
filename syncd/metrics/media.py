"""Finds the images and other files that a row refers to.

A value `syncd-media/NAME.json` names a list of files in that folder of the trial or of its spool.
"""

import dataclasses
import logging
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from syncd.base.redaction import redact_setting
from syncd.metrics.identity import digest
from syncd.metrics.protocol import Media, Row
from syncd.metrics.readers import limits
from syncd.metrics.readers.protocol import Attachment, Record

log = logging.getLogger(__name__)

_FOLDER = "syncd-media"
_FILE = re.compile(r"[0-9a-f]{20}\.\w{1,8}")
_LIST = re.compile(rf"{_FOLDER}/[0-9a-f]{{20}}\.json")
_SUFFIX = re.compile(r"\.\w{1,8}")
_FREE_SPACE_FLOOR = 256 * 1024 * 1024
_UNUSED_SECONDS = 30 * 24 * 3600


class Spool:
    """Copies of the media in one trial's logs, since trackers take files."""

    def __init__(self, directory: Path, trial: str) -> None:
        self.directory = directory
        self._trial = trial
        self._folder = directory / _FOLDER
        self._said: set[str] = set()
        sizes = [path.stat().st_size for path in self._folder.glob("*") if path.suffix != ".json"]
        self._count, self._bytes = len(sizes), sum(sizes)
        for other in directory.parent.glob(f"*/{_FOLDER}"):
            with suppress(OSError):  # it only costs space
                if other != self._folder and time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                    shutil.rmtree(other.parent)

    def attach(self, tidied: Record, prefix: str, trial_directory: Path) -> Record:
        """The record with references to its media, and without the keys of those left out."""
        values = dict(tidied.values)
        for key, attachments in tidied.media.items():
            if (mark := values.pop(prefix + key, None)) is None:
                continue  # it is excluded
            name = digest(prefix + key, mark, tidied.step, tidied.time)
            try:
                values[prefix + key] = self._keep(name, attachments, trial_directory)
            except OSError as error:
                self._say(f"{prefix + key} lacks a file: {error.strerror or error}", "file")
            except _BoundError as bound:
                self._say(f"further images and texts are not sent, since {bound}", str(bound))
        is_empty = values.keys() <= {tidied.step_key}
        return dataclasses.replace(tidied, values={} if is_empty else values)

    def _keep(self, name: str, attachments: Sequence[Attachment], trial_directory: Path) -> str:
        listing = self._folder / f"{name[:20]}.json"
        if not listing.exists():
            if self._count + len(attachments) > limits.MEDIA_FILES:
                raise _BoundError(f"a run gets at most {limits.MEDIA_FILES:,} of them")
            contents = [_content(each, trial_directory) for each in attachments]
            if self._bytes + (size := sum(map(len, contents))) > limits.MEDIA_BYTES:
                raise _BoundError(f"a run gets at most {limits.MEDIA_BYTES >> 20} MiB of them")
            self._folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free < _FREE_SPACE_FLOOR:
                raise _BoundError("the disk of the state directory is nearly full")
            listed = []
            for number, (each, content) in enumerate(zip(attachments, contents, strict=True)):
                suffix = each.suffix if _SUFFIX.fullmatch(each.suffix) else ".png"
                file = self._folder / f"{digest(name, number)[:20]}{suffix}"
                file.write_bytes(content)
                caption = each.caption and redact_setting(each.caption)
                listed.append(Media(each.kind, file.name, caption))
            draft = self._folder / "draft.json"
            draft.write_bytes(msgspec.json.encode(listed))
            draft.replace(listing)
            self._count, self._bytes = self._count + len(listed), self._bytes + size
        return f"{_FOLDER}/{listing.name}"

    def _say(self, problem: str, kind: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            log.warning("in %s, %s", self._trial or "the root", problem)


class _BoundError(Exception):
    """No more media are taken. The message says why."""


def _content(attachment: Attachment, directory: Path) -> bytes:
    if isinstance(attachment.content, bytes):
        return attachment.content
    path = directory / attachment.content
    if not (path.is_file() and path.resolve().is_relative_to(directory.resolve())):
        raise OSError(f"{attachment.content} is missing, or leads out of the trial")
    if path.stat().st_size > limits.RECORD_BYTES:
        raise OSError(f"{attachment.content} is larger than {limits.RECORD_BYTES >> 20} MiB")
    return path.read_bytes()


def with_media(row: Row, directory: str) -> Row:
    """The row with its references moved to `media`. One that leads nowhere stays a text."""
    media: Mapping[str, tuple[Media, ...]] = {
        key: found
        for key, value in row.values.items()
        if isinstance(value, str) and _LIST.fullmatch(value)
        if (found := _listed(Path(directory, value)))
    }
    if not media:
        return row
    values = {key: value for key, value in row.values.items() if key not in media}
    return replace(row, values=values, media=media)


def _listed(path: Path) -> tuple[Media, ...]:
    try:
        return _read_list(path)
    except (OSError, ValueError) as error:
        log.warning("a row goes without its media, %s: %s", path, error)
        return ()


@lru_cache(2 * limits.MEDIA_FILES)  # a waiting row is offered again with each that is sent
def _read_list(path: Path) -> tuple[Media, ...]:
    listed = msgspec.json.decode(_regular(path).read_bytes(), type=list[Media])
    if not all(_FILE.fullmatch(item.file) for item in listed):
        raise ValueError("it names a file outside its folder")
    return tuple(replace(m, file=str(_regular(path.with_name(m.file)))) for m in listed)


def _regular(path: Path) -> Path:
    if path.is_symlink() or not path.is_file():
        raise ValueError(f"{path.name} is missing")
    return path
