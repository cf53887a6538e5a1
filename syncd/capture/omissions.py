"""Finds what belongs to a checkpoint and yet is not stored, so that no one takes it for safe."""

import os
import re
import shlex
import stat
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from syncd.base.paths import ancestors, join, name_of, parent_of
from syncd.capture.checkpoints import names
from syncd.capture.exclusions import Reason
from syncd.capture.recognition import Kinds
from syncd.capture.view import TrialView

_NAMED_FOR_CHECKPOINTS = re.compile(r"(?i)checkpoint|ckpt")
_MOST_LOOKED_AT = 2000
_REMEDIES = {
    Reason.SECRET: "give --include {} if it may be stored",
    Reason.TOOLING: "give --include {} if the trainer needs it",
    Reason.EXCLUDED: "give --include {} if the trainer needs it",
    Reason.SPECIAL: "have the trainer write a plain file there",
}


class Omission(NamedTuple):
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}"


class Omissions:
    """For one thread. A view is read once; what links lead to is looked at each time."""

    def __init__(self, root: Path, kinds: Kinds) -> None:
        self._root = root
        self._kinds = kinds
        self._known: dict[str, tuple[TrialView, list[Omission], list[str]]] = {}

    def of(self, views: Iterable[TrialView]) -> list[Omission]:
        earlier, self._known = self._known, {}
        warnings, verdicts = [], dict[str, bool]()
        for view in views:
            known = earlier.get(view.directory)
            if known is None or known[0] is not view:
                links = (join(d, n) for d, listing in view.listings.items() for n in listing.links)
                known = view, [*_left_out(view)], [*links]
            self._known[view.directory] = known
            warnings += known[1]
            for path in known[2]:
                target = os.path.realpath(self._root / path)
                if Path(target).is_relative_to(self._root):
                    continue
                if target not in verdicts:
                    verdicts[target] = self._holds_checkpoints(target)
                is_named_so = _NAMED_FOR_CHECKPOINTS.search(name_of(path)) and os.path.isdir(target)
                if verdicts[target] or is_named_so or parent_of(path) not in view.claims:
                    problem = (
                        f"{path} is a link to {target}, so the checkpoints there are not stored"
                    )
                    remedy = "give syncd a root that has that place in it, or --exclude the link"
                    warnings.append(Omission(problem, remedy))
        return sorted(warnings)

    def _holds_checkpoints(self, target: str) -> bool:
        found = islice(_names_in(target), _MOST_LOOKED_AT)
        return any(
            self._kinds.of_file(name) or name.endswith(".distcp") or _is_a_numbered_checkpoint(name)
            for name in (name_of(target), *found)
        )


def _left_out(view: TrialView) -> Iterator[Omission]:
    for directory, listing in view.listings.items():
        for name, reason in listing.left_out.items():
            if reason not in _REMEDIES or name == "__pycache__":
                continue
            if directory not in view.claims:
                around = (directory, *ancestors(directory))
                checkpoint = next(path for path in around if parent_of(path) in view.claims)
            elif (step := names.step_in(name)) is not None and reason is not Reason.EXCLUDED:
                mains = (n for n, claim in view.claims[directory].items() if claim.step == step)
                checkpoint = next((join(directory, main) for main in mains), "")
            else:
                continue
            if checkpoint:
                remedy = _REMEDIES[reason].format(shlex.quote(name))
                path = join(directory, name)
                yield Omission(
                    f"the checkpoint {checkpoint} is stored without {path} ({reason})", remedy
                )


def _is_a_numbered_checkpoint(name: str) -> bool:
    is_named_so = names.label_in(name) or _NAMED_FOR_CHECKPOINTS.search(name)
    return bool(is_named_so) and names.step_in(name) is not None and "." not in name[-5:]


def _names_in(top: str) -> Iterator[str]:
    """Breadth first, so that a data set below does not use up the look."""
    directories = [top]
    for directory in directories:
        try:
            with os.scandir(directory) as entries:
                for entry in islice(entries, _MOST_LOOKED_AT // 10):
                    yield entry.name
                    if stat.S_ISDIR(entry.stat(follow_symlinks=False).st_mode):
                        directories.append(entry.path)
        except OSError:
            continue  # a file, or out of our sight
