"""Pointers: small files and links that name a checkpoint, by name, path or step."""

import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from syncd.base.paths import join, name_of, parent_of
from syncd.capture.checkpoints import names
from syncd.capture.checkpoints.grouping import Series

_WORD = re.compile(r"[^\s\"',;:\[\]{}()]+")
_STEP_AS_A_VALUE = re.compile(r"(?<![a-z_])(?:global_)?(?:step|iter|iteration|epoch)\W{1,4}(\d+)")
_LATEST = re.compile(r"(?i)(?<![a-z])(latest|last|newest|current|recent)|^checkpoint(\.|$)")
_OF_CHECKPOINTS = re.compile(r"(?i)checkpoint|ckpt|^latest(\.|$)")


class Pointer(NamedTuple):
    named: list[str]
    """The paths of checkpoints, which may not exist."""

    is_binding: bool
    """It is useless without them. A config that merely mentions one is not."""


def means_latest(name: str) -> bool:
    is_other = names.OF_A_BEST.search(name) or names.OF_A_SIDE_FILE.search(name)
    return bool(_LATEST.search(name)) and not is_other


def read_pointer(
    path: str, content: bytes, series_in: Callable[[str], Series], *, is_link: bool
) -> Pointer:
    """What a file's content or a link's target names, beside it or one directory below."""
    directory, text = parent_of(path), os.fsdecode(content).strip()
    beside, is_latest = series_in(directory), means_latest(name_of(path))
    if text.isdecimal() and len(text) < 19 and not is_link:
        named = _with_step(beside, directory, {int(text)})
        if not named and is_latest and _OF_CHECKPOINTS.search(name_of(path)):
            named = [join(directory, f"step {int(text)}")]
        return Pointer(named, is_binding=is_latest)
    if is_link and text.startswith(("/", "../")) and not is_latest:
        return Pointer([], is_binding=False)  # it may lead to another training's of the same name
    words = {f"./{text}"} if is_link else {*_WORD.findall(text), *text.splitlines()}
    found = {target for word in words for target in _targets(word, directory, series_in)}
    if is_latest or is_link:
        is_beside = not is_link or "/" not in text.removeprefix("./").rstrip("/")
        absent = _absent(words, beside, has_any=bool(found), is_latest=is_latest)
        found.update(join(directory, name) for name in absent if is_beside)
    if not found and (is_latest or names.OF_A_BEST.search(name_of(path))):
        steps = {int(step) for step in _STEP_AS_A_VALUE.findall(text) if len(step) < 19}
        return Pointer(_with_step(beside, directory, steps), is_binding=is_latest)
    return Pointer(sorted(found), is_binding=is_latest or len(words) == 1)


def _with_step(series: Series, directory: str, steps: set[int]) -> list[str]:
    having = (name for name, step in series.steps.items() if step in steps)
    return [join(directory, name) for name in having if not names.OF_A_SIDE_FILE.search(name)]


def _targets(word: str, directory: str, series_in: Callable[[str], Series]) -> Iterator[str]:
    """A path may start anywhere: it is absolute, or relative to where the trainer ran."""
    parts = [part for part in word.split("/") if part not in {"", ".", ".."} and "\0" not in part]
    places = [(directory, part) for part in parts if "/" in word or not part.isdecimal()]
    places += [(join(directory, parts[-2]), parts[-1])] if len(parts) > 1 else []
    for parent, name in places:
        series = series_in(parent)
        if main := series.main_of(name) or series.main_of(f"{name}.index"):
            yield join(parent, main)


def _absent(words: set[str], series: Series, *, has_any: bool, is_latest: bool) -> list[str]:
    """What a pointer names ahead of time: a member later than all, or the very first."""
    newest = max((step for step in series.steps.values() if step is not None), default=-1)
    absent = []
    for name in {word.rstrip("/").rpartition("/")[2] for word in words}:
        if (step := names.step_in(name)) is None or "\0" in name or name.isdecimal():
            continue
        is_member = any(names.pattern_of(name + end) in series.members for end in ("", ".index"))
        is_first = (
            is_latest
            and len(words) == 1
            and (names.label_in(name) or names.OF_A_WHOLE_STATE.search(name))
        )
        if (is_member or is_first) and (step > newest or not has_any):
            absent.append(name)
    return [name for name in absent if not series.main_of(name)]
