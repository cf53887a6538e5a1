"""Tells whether two starts of a job have the same command line, without keeping the line."""

import hashlib
import os
import re
from collections.abc import Sequence

from syncd.base.redaction import MASK, is_secret_name, redact

# As an option or a variable, also inside the script of `sh -c`. NUL stands between arguments.
_RENDEZVOUS = re.compile(
    r"(?ix) (?<![\w.-]) ( --? | (?=[\w.]+=) )"
    r"( (?:[\w.-]+[-_.])? port | rdzv[-_](?:endpoint|id) | dist[-_](?:url|init[-_]addr)"
    r"| (?:master|main[-_]process|coordinator|head|ray)[-_](?:addr(?:ess)?|ip|host)"
    r"| init[-_]method (?=[=\s\0]+[\"']?\w+://) )"
    r"[=\s\0]+ [^\s\0]+"
)


def fingerprints(arguments: Sequence[str]) -> tuple[str, str]:
    """The one to store, and the one that release 0.1 stored, in which ports and addresses count."""
    line = _without_secrets(arguments)
    return _digest(_RENDEZVOUS.sub(r"\1\2", line)), _digest(line)


def _without_secrets(arguments: Sequence[str]) -> str:
    """A hash gives a short secret away."""
    return "\0".join(
        MASK if before.startswith("-") and "=" not in before and is_secret_name(before) else word
        for before, word in zip(["", *arguments], map(redact, arguments), strict=False)
    )


def _digest(line: str) -> str:
    return hashlib.blake2b(os.fsencode(line), digest_size=8).hexdigest()
