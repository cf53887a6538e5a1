"""The settings that the Hugging Face Trainer saves in a checkpoint.

With no logger it keeps them nowhere else. Its arguments are a pickle, which is read here with
every class and function replaced by one that does nothing.
"""

import io
import pickle
import pickletools
import zipfile
from typing import Any, BinaryIO, Self

from syncd.base.paths import join, parent_of
from syncd.capture.trial import Trial
from syncd.metrics.readers import names
from syncd.metrics.readers.config import Config, flat_config, read_json
from syncd.metrics.readers.stat_cache import cached_by_stat

_ARGUMENTS = "training_args.bin"
_LARGEST = 256 * 1024
_DEEPEST = 4
_OF_THE_PROCESS = ("distributed_state", "deepspeed_plugin", "hf_deepspeed_config")


def saved_settings(trial: Trial) -> Config:
    """The model's and the trainer's, from the newest save that has readable arguments."""
    paths = [path for path in trial.files if names.file_name(path) == _ARGUMENTS]
    for path in sorted(paths, key=lambda path: -trial.files[path].mtime_ns):
        if arguments := cached_by_stat(trial.directory / path, trial.files[path], _read_arguments):
            stamp = trial.files.get(beside := join(parent_of(path), "config.json"))
            model = stamp and cached_by_stat(trial.directory / beside, stamp, read_json)
            return {**(model or {}), **arguments}
    return {}


class _Inert:
    """An enum member is made from its value, and other objects are given their attributes."""

    content: Any

    def __new__(cls, *arguments: object) -> Self:
        made = super().__new__(cls)
        made.content = arguments[0] if len(arguments) == 1 else None
        return made

    def __setstate__(self, state: object) -> None:
        self.content = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        return type("Inert", (_Inert,), {})  # its own, since a pickle can change a class


def _read_arguments(file: BinaryIO) -> Config | None:
    try:
        with zipfile.ZipFile(file) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            data = archive.open(name).read(_LARGEST)
        # Lengths and the memo's indices are checked first, since loading allocates by them.
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
                raise ValueError("its memo is damaged")
        settings = _plain(_Unpickler(io.BytesIO(data)).load(), _DEEPEST)
        wanted = [key for key in settings if key[0] != "_" and key not in _OF_THE_PROCESS]
        return flat_config({key: settings[key] for key in wanted})
    except Exception as error:
        raise ValueError(f"it does not hold a trainer's arguments: {error}") from error


def _plain(value: object, depth: int) -> Any:
    if isinstance(value, _Inert):
        value = value.content
    if isinstance(value, dict) and depth:
        return {str(key): _plain(inner, depth - 1) for key, inner in value.items()}
    if isinstance(value, list | tuple) and depth:
        return [_plain(inner, depth - 1) for inner in value]
    return value if isinstance(value, bool | int | float | str) else None
