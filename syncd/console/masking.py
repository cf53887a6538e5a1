"""Masks the secrets in console text, at the speed at which a trainer can print it."""

import os
import re
from collections.abc import Mapping

from syncd.base.redaction import MASK, is_secret_setting, redact_setting

# Every line that has something to mask has one of these. A search for each is far quicker than
# the masking, and than one search for them all.
_SIGNS = [
    re.compile(sign)
    for sign in (
        "key", "token(?!s|iz)", "secret", "pass", "pw", "auth", "credential", "sig(?!m)", "webhook",
        "connection", "://", "%3a", "bearer ", "basic ", "sk-", "hf_", "gh[pousr]_",
    )
]  # fmt: skip
_FIELD = re.compile(r"(?<![\w.-])([\w.-]{1,100}): +(?![-+]?[\d.]+(?:[,\s]|$)|Bearer |Basic )(\S+)")
_SHORTEST_SECRET = 8


class Masker:
    """Knows secrets by their names and forms, and by the values of the secret variables."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        secret = (v for name, v in environment.items() if is_secret_setting(name, v))
        lines = {line.strip() for v in secret if not os.path.exists(v) for line in v.splitlines()}
        self._values = sorted((v for v in lines if len(v) >= _SHORTEST_SECRET), key=len)[::-1]

    def mask(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MASK)
        lowered = text.lower()
        if not (signs := [sign for sign in _SIGNS if sign.search(lowered)]):
            return text
        has_a_sign = re.compile("|".join(sign.pattern for sign in signs)).search
        pairs = zip(text.split("\n"), lowered.split("\n"), strict=True)
        return "\n".join([_mask(line) if has_a_sign(lower) else line for line, lower in pairs])


def _mask(line: str) -> str:
    return _FIELD.sub(_mask_field, redact_setting(line))


def _mask_field(field: re.Match[str]) -> str:
    """As in a printed YAML file."""
    return f"{field[1]}: {MASK}" if is_secret_setting(field[1], field[2]) else field[0]
