"""Where in its training a checkpoint says that it was saved."""

import contextlib
import itertools
import json
import pickletools
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

from syncd.capture.kind import COMPLETE_MARKER
from syncd.metrics.readers import limits
from syncd.store import File, Snapshot

_STEP = re.compile(r"(?:steps?|iter(?:ation)?s?)[-_=]?(\d+)|(\d+)[-_]?(?:steps|iters)")
_EPOCH = re.compile(r"epochs?[-_=]?(\d+)")
_LIGHTNING_NAME = re.compile(r".*(epoch|step)=\d.*\.ckpt")
_LIGHTNING_KEY = "pytorch-lightning_version"
_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth", ".pth.tar")
_RAY_CHECKPOINT = re.compile(r"(?:.*/)?([^/]+/checkpoint_\d+)/?")
_LARGEST_PICKLE = 16 << 20
_MOST_OPCODES = 500_000


@dataclass(frozen=True, slots=True)
class Position:
    step: int | None = None
    epoch: int | None = None

    number: int | None = None
    """A number in its name that is not called a step or an epoch."""

    counting: Literal["lightning", "keras", ""] = ""


def position_by_name(name: str, number: int | None) -> Position:
    """`number` is the place in its series that the store records."""
    name = name.lower()
    step, epoch = _STEP.search(name), _EPOCH.search(name)
    is_keras = name.endswith(_KERAS_SUFFIXES)
    return Position(
        step=int(step[1] or step[2]) if step else None,
        epoch=int(epoch[1]) if epoch else None,
        number=None if step or epoch else number,
        counting="lightning" if _LIGHTNING_NAME.fullmatch(name) else "keras" if is_keras else "",
    )


def position_of(snapshot: Snapshot, path: str, number: int | None) -> Position:
    """By its name, or where that has no step by what `torch.save` put in it."""
    named = position_by_name(path.rpartition("/")[2], number)
    is_file = path.endswith(_TORCH_SUFFIXES) and isinstance(snapshot.lookup(path), File)
    is_plain = named.counting == "lightning" or not path.endswith(".ckpt")
    if not is_file or (named.step is not None and is_plain):
        return named
    with snapshot.open(path) as file:
        saved = _top_level(file)
    step = saved.get("global_step", saved.get("step"))
    if _LIGHTNING_KEY in saved:
        return Position(step, saved.get("epoch"), counting="lightning")
    return Position(step) if step is not None and named.step is None else named


def rllib_iteration(snapshot: Snapshot, path: str) -> int | None:
    """RLlib's results name no checkpoint, but its checkpoints name their iteration."""
    if not isinstance(snapshot.lookup(state := f"{path}/algorithm_state.pkl"), File):
        return None
    with snapshot.open(state) as file, contextlib.suppress(ValueError):
        return _keys_of(file.read(_LARGEST_PICKLE)).get("training_iteration")
    return None


def marked_result(snapshot: Snapshot, path: str) -> dict[str, Any] | None:
    """The result that a checkpoint of Ray's was saved with, if the callback has noted it."""
    if isinstance(snapshot.lookup(marker := f"{path}/{COMPLETE_MARKER}"), File):
        with snapshot.open(marker) as file, contextlib.suppress(ValueError, LookupError, TypeError):
            return {**json.loads(file.read(limits.RECORD_BYTES))["result"]}
    return None


def tune_iterations(snapshot: Snapshot, state: str) -> dict[str, int]:
    """By `TRIAL/checkpoint_N`, of those that a state file of Tune names."""
    with snapshot.open(state) as file, contextlib.suppress(ValueError, LookupError, TypeError):
        trials = json.loads(file.read(limits.RAY_STATE_BYTES))["trial_data"]
        managers = (json.loads(trial)["checkpoint_manager"]["value"] for _, trial in trials)
        return dict(pair for each in managers for pair in _iterations_in(bytes.fromhex(each)))
    return {}


def _iterations_in(manager: bytes) -> Iterator[tuple[str, int]]:
    """In the pickle of Tune's list, each checkpoint's path is followed by its result."""
    memo: dict[object, str | None] = {}
    text = checkpoint = None
    for opcode, argument, _ in pickletools.genops(manager):
        name = opcode.name
        if name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = text
        elif name != "FRAME":
            if checkpoint and text == "training_iteration" and isinstance(argument, int):
                yield from [(checkpoint, argument)] if name.startswith("BININT") else ()
                checkpoint = None
            is_a_path = text == "path"
            text = argument if "UNICODE" in name else memo.get(argument) if "GET" in name else None
            if is_a_path and text and (found := _RAY_CHECKPOINT.fullmatch(text)):
                checkpoint = found[1]


def _top_level(file: BinaryIO) -> dict[str, int | None]:
    try:
        with zipfile.ZipFile(file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as member:
                return _keys_of(member.read(_LARGEST_PICKLE))
    except (zipfile.BadZipFile, zlib.error, StopIteration, ValueError, EOFError, RuntimeError):
        return {}


def _keys_of(pickle: bytes) -> dict[str, int | None]:
    """The texts in a pickled dict, each with the integer after it. Listing opcodes runs nothing."""
    found: dict[str, int | None] = {}
    memo: dict[object, str | None] = {}
    depth, text, previous = 0, None, ""
    for opcode, argument, _ in itertools.islice(pickletools.genops(pickle), _MOST_OPCODES):
        name = opcode.name
        if name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = text
        elif name not in ("PROTO", "FRAME"):
            depth += (name == "MARK") - (pickletools.markobject in opcode.stack_before)
            if (depth == 0) != ((previous, name) == ("", "EMPTY_DICT")):
                break  # the outer dict has ended, or is none, or has one item and so no mark
            if text and depth == 1 and name.startswith(("BININT", "LONG1")):
                found[text] = argument
            text = argument if "UNICODE" in name else memo.get(argument) if "GET" in name else None
            if previous == "EMPTY_DICT":  # nor has an inner dict of one item a mark
                text = None
            if text and depth == 1:
                found.setdefault(text, None)
            if _LIGHTNING_KEY in found:  # it follows the epoch and the step
                break
            previous = name
    return found
