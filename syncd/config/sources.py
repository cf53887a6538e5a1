"""Gathers settings from syncd.toml, then SYNCD_* variables, then flags. The last one wins."""

import io
import logging
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from syncd.base.redaction import MASK, redact
from syncd.base.text import decode
from syncd.base.words import closest
from syncd.config.settings import OPTIONS, parse_setting
from syncd.errors import UsageError

CONFIG_FILE = "syncd.toml"

log = logging.getLogger(__name__)

_PREFIX = "SYNCD_"
_PATHS = ("to", "state")
_RIVALS = {"trial": "trials", "trials": "trial"}
_LIKE_A_URL = re.compile(r"\w+(:|//)")  # a mistyped one too, which the store will point out
_LONGEST_QUOTED = 200
_LINE_OF_ERROR = re.compile(r"at line (\d+)")


def gather(flags: Mapping[str, object], config: Path | None = None) -> dict[str, object]:
    """Values for `Settings.of`, each checked where it came from. A flag of None was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    values: dict[str, object] = {}
    for layer in (_from_file(config), _from_environment(os.environ), given):
        for name in layer.keys() & _RIVALS:
            values.pop(_RIVALS[name], None)
        values |= layer
    return values


def log_format(flag: str | None, config: Path | None = None) -> str:
    """This one setting, whatever is wrong with the others."""
    value: object = flag or os.environ.get(variable_of("log_format"), "").strip()
    with suppress(UsageError):
        if not value and (path := _config_path(config)):
            value = {_name(key): found for key, found in _read(path).items()}.get("log_format")
        return str(parse_setting("log_format", value, ""))
    return "text"


def variable_of(name: str) -> str:
    return f"{_PREFIX}{name.upper()}"


def _from_environment(environment: Mapping[str, str]) -> dict[str, object]:
    values: dict[str, object] = {}
    for variable, text in environment.items():
        if not variable.startswith(_PREFIX):
            continue
        name = variable.removeprefix(_PREFIX).lower()
        if name not in OPTIONS:
            # Only a warning: Kubernetes makes such variables for a service called syncd.
            known = [*OPTIONS, "config"]
            if name not in known and (meant := closest(name, known)):
                log.warning("%s is not a setting; did you mean %s?", variable, variable_of(meant))
        elif text.strip():
            parts = [part.strip() for part in text.split(",") if part.strip()]
            is_a_list = OPTIONS[name].form == "list" and not OPTIONS[name].has_commas
            values[name] = parts if is_a_list else text.strip()
            parse_setting(name, values[name], variable)
    return values


def _config_path(chosen: Path | None) -> Path | None:
    if named := chosen or os.environ.get(variable_of("config")):
        return Path(os.path.expanduser(named))
    return Path(CONFIG_FILE) if os.path.lexists(CONFIG_FILE) else None


def _from_file(chosen: Path | None) -> dict[str, object]:
    if (path := _config_path(chosen)) is None:
        return {}
    values: dict[str, object] = {}
    for key, value in _read(path).items():
        name = _name(key)
        if isinstance(value, dict):
            remedy = "write the settings at the top, under no heading"
            raise UsageError(f"{path} has a table [{key}]", remedy)
        if name in values:
            raise UsageError(f"{path} sets {name} twice", "remove one of the two")
        parse_setting(name, value, f"{key} in {path}")
        values[name] = _beside(path, str(value)) if name in _PATHS else value
    return values


def _name(key: str) -> str:
    return key.lstrip("-").replace("-", "_").lower()


def _beside(config: Path, place: str) -> str:
    """The file means the same from whichever directory it is used."""
    return place if _LIKE_A_URL.match(place) else str(config.parent / os.path.expanduser(place))


def _read(path: Path) -> dict[str, object]:
    try:
        lines = [*io.StringIO(decode(path.read_bytes(), must_be_unicode=True), newline=None)]
        return tomllib.loads("".join(lines))
    except OSError as error:
        remedy = "give --config the path of a TOML file"
        raise UsageError(f"cannot read {path}: {error.strerror}", remedy) from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text", "save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        found = _LINE_OF_ERROR.search(str(error))
        line = lines[int(found[1]) - 1 if found else -1].strip("\n")
        if any("notify" in each for each in lines):  # any part of such a URL may be its secret
            line = re.sub(r"://[!-~]*", f"://{MASK}", line)
        raise UsageError(
            f"{path} is not valid TOML: {error}, in {redact(line)[:_LONGEST_QUOTED]!r}",
            _remedy(line),
        ) from None


def _remedy(line: str) -> str:
    if unseen := [c for c in line if not c.isprintable() and c != "\t"]:
        return f"remove the invisible character U+{ord(unseen[0]):04X} from that line"
    if line.startswith("```"):
        return "remove the lines of backticks around the settings"
    if "\\" in line:
        return "put a text with backslashes in single quotes"
    return 'write each setting once, with straight quotes, as in: interval = "30s"'
