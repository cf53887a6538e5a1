"""Asks the installed checkpoint kinds about files and directories."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from operator import methodcaller
from pathlib import Path
from typing import TypeVar

from syncd.base import registry
from syncd.base.paths import join, name_of, parent_of
from syncd.capture.checkpoints.names import Shared, pattern_of
from syncd.capture.kind import COMPLETE_MARKER, Candidate, CheckpointKind, Verdict
from syncd.capture.root import Listing

T = TypeVar("T")

SINGLE_FILE, GENERIC = "file", "generic"
"""The kinds that go by names alone."""

GIVEN = "given"
"""The kind of what `--checkpoints` names."""

log = logging.getLogger(__name__)

_UNKNOWN = CheckpointKind()


class Kinds:
    """All kinds by name. One that raises is named once, and harms neither the others nor syncd."""

    def __init__(self, kinds: Mapping[str, CheckpointKind] | None = None) -> None:
        installed = registry.create_all("syncd.checkpoints") if kinds is None else kinds
        self._kinds = dict(sorted(installed.items(), key=lambda item: item[1].rank))
        self._reported: set[str] = set()
        # Every name in the root is asked about, and trials repeat each other's names.
        self.of_file = lru_cache(4096)(self._asker("claims_file"))
        self.of_pointer = lru_cache(4096)(self._asker("is_pointer"))

    def of_directory(self, candidate: Candidate) -> str | None:
        return self._first(self._kinds, lambda kind: kind.claims_directory(candidate))

    def judge(self, name: str, candidate: Candidate) -> Verdict:
        if COMPLETE_MARKER in candidate.entries:
            return Verdict(marker=COMPLETE_MARKER)
        unknown = Verdict(lacks=f"could not be judged by the checkpoint kind {name!r}")
        name = GENERIC if name == GIVEN else name
        return self._ask(name, lambda kind: kind.judge(candidate), unknown)

    def step(self, name: str, path: str) -> int | None:
        return self._ask(name, lambda kind: kind.step(name_of(path)), None)

    def has_its_own_steps(self, name: str) -> bool:
        return self._overrides(name, "step")

    def pointed_to(self, name: str, path: str, pointer: bytes) -> list[str] | None:
        """The paths under the root that a pointer names; None if it is torn."""

        def resolve(kind: CheckpointKind) -> list[str] | None:
            try:
                named = {resolve_beside(path, target) for target in kind.pointed_to(pointer)}
            except ValueError:
                return None
            return sorted(filter(None, named))

        return self._ask(name, resolve, None)

    def _overrides(self, name: str, method: str) -> bool:
        kind = self._kinds.get(name, _UNKNOWN)
        return getattr(type(kind), method, None) is not getattr(CheckpointKind, method)

    def _asker(self, method: str) -> Callable[[str], str | None]:
        asked = [name for name in self._kinds if self._overrides(name, method)]
        return lambda file: self._first(asked, methodcaller(method, file))

    def _first(
        self, asked: Iterable[str], question: Callable[[CheckpointKind], bool]
    ) -> str | None:
        return next((name for name in asked if self._ask(name, question, False)), None)

    def _ask(self, name: str, question: Callable[[CheckpointKind], T], otherwise: T) -> T:
        try:
            return question(self._kinds.get(name, _UNKNOWN))
        except OSError:
            return otherwise
        except Exception:
            if name not in self._reported:
                self._reported.add(name)
                log.exception("the checkpoint kind %r failed; report this to its authors", name)
            return otherwise


def candidates(root: Path, parent: str, listings: Mapping[str, Listing]) -> dict[str, Candidate]:
    """A candidate for each directory in `parent` that has a listing, by name."""
    beside = listings[parent].entries.keys()
    all_series: dict[str, dict[str, Listing]] = defaultdict(dict)
    for name in listings[parent].directories:
        if listing := listings.get(join(parent, name)):
            all_series[pattern_of(name)][name] = listing
    found = {}
    for series in all_series.values():
        inside = Shared(name for listing in series.values() for name in listing.entries)
        for name, listing in series.items():
            path = root / parent / name
            found[name] = Candidate(path, listing.entries.keys(), series.keys(), inside, beside)
    return found


def resolve_beside(path: str, target: str) -> str | None:
    """Where a relative `target` leads from the directory of `path`; None if out of the root."""
    resolved = os.path.normpath(os.path.join(parent_of(path), target))
    leaves = resolved in {".", ".."} or resolved.startswith(("/", "../")) or "\0" in resolved
    return None if leaves else resolved
