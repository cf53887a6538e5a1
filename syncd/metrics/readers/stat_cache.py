"""Remembers what was learned from a file until its stamp changes."""

import logging
import os
import stat
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from syncd.capture.trial import Stamp
from syncd.errors import SyncdError

T = TypeVar("T")

_CAPACITY = 20_000
_REWRITE_SECONDS = 10
"""A file that stays unusable for longer than this is broken, and not merely being written."""

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Memory:
    stamp: Stamp | None = None
    answer: Any = None
    problem: str = ""
    reported: str = ""


_lock = threading.Lock()
_memories: OrderedDict[tuple[Path, object], _Memory] = OrderedDict()


def cached_by_stat(path: Path, stamp: Stamp, learn: Callable[[BinaryIO], T | None]) -> T | None:
    """What `learn` makes of a file. Callers must not change the result.

    While the file is gone or torn, which `learn` shows by None or a `ValueError`, the last good
    answer stands.
    """
    memory = _memory(path, learn)
    if stamp != memory.stamp:
        try:
            answer = _learn(path, learn)
        except FileNotFoundError:
            memory.problem = ""
        except OSError as error:  # The stamp is not kept: the next try may succeed.
            memory.problem = error.strerror or str(error)
        except (ValueError, SyncdError) as error:
            memory.stamp, memory.problem = stamp, str(error)
        else:
            memory.answer = memory.answer if answer is None else answer
            memory.stamp, memory.problem = stamp, ""
    is_news = memory.problem not in {"", memory.reported}
    if is_news and time.time() - stamp.mtime_ns / 1e9 > _REWRITE_SECONDS:
        log.warning("going on without %s: %s", path, memory.problem)
        memory.reported = memory.problem
    known: T | None = memory.answer
    return known


def _memory(path: Path, learn: object) -> _Memory:
    with _lock:
        memory = _memories.setdefault((path, learn), _Memory())
        _memories.move_to_end((path, learn))
        if len(_memories) > _CAPACITY:
            _memories.popitem(last=False)
        return memory


def _learn(path: Path, learn: Callable[[BinaryIO], T | None]) -> T | None:
    # Since the scan, the name may have gone to a FIFO, which would block an ordinary open.
    flags = os.O_NONBLOCK | os.O_NOFOLLOW
    with open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags)) as file:
        return learn(file) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else None
