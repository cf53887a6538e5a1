"""Decides what the entries of a directory are: checkpoints, pointers, databases, or none."""

import stat
from collections.abc import Callable, Iterator, Mapping, Sequence

from syncd.base.paths import join, name_of, parent_of
from syncd.capture import databases
from syncd.capture.checkpoints import names
from syncd.capture.checkpoints.grouping import (
    group_files,
    is_saved_into_again,
    steps_of,
    with_series,
)
from syncd.capture.exclusions import parse_patterns
from syncd.capture.kind import COMPLETE_MARKER, Candidate
from syncd.capture.kinds.generic import is_numbered
from syncd.capture.readiness import Settling, Stopwatch
from syncd.capture.recognition import GENERIC, GIVEN, SINGLE_FILE, Kinds, candidates
from syncd.capture.root import Listing, Root
from syncd.capture.view import Claim, Role, stamps_under

_DATABASES = (".db", ".sqlite", ".sqlite3")
_LOGS_LOOKED_FOR_DEEP = 2


class Claimer:
    """`checkpoints` are globs that overrule the kinds. `resume_from` only add files to them."""

    def __init__(
        self,
        root: Root,
        kinds: Kinds,
        settling: Settling,
        *,
        is_metrics: Callable[[str], bool],
        grows: Callable[[str], bool],
        checkpoints: Sequence[str] = (),
        resume_from: Sequence[str] = (),
    ) -> None:
        self._root = root
        self._kinds = kinds
        self._settling = settling
        self._is_metrics = is_metrics
        self._grows = grows
        self._is_given = matcher(checkpoints, "--checkpoints")
        self._is_resumed_from = matcher(resume_from, "--resume-from")
        self._open_logs = Stopwatch()
        self._undecided: set[str] = set()
        self._trials: set[str] = set()
        """The directories that are named like checkpoints, and have kept a log open."""

    def undecided(self) -> set[str]:
        """The directories to ask about again, though nothing in them has changed."""
        return set(map(parent_of, self._undecided))

    def claims_in(
        self, directory: str, listings: Mapping[str, Listing], is_a_trial: Callable[[str], bool]
    ) -> dict[str, Claim]:
        self._undecided = {path for path in self._undecided if parent_of(path) != directory}
        folders = {
            name: kind
            for name, candidate in candidates(self._root.path, directory, listings).items()
            if not is_a_trial(path := join(directory, name))
            and (kind := self._kind_of(path, candidate, listings))
        }
        steps = steps_of(self._kinds, folders)
        claims = {name: Claim(Role.CHECKPOINT, kind, steps[name]) for name, kind in folders.items()}
        return with_series(claims | self._claim_files(directory, listings[directory]))

    def _claim_files(self, directory: str, listing: Listing) -> dict[str, Claim]:
        entries, logs, claims = listing.entries, listing.logs, {}
        files = [n for n, stamp in entries.items() if stat.S_ISREG(stamp.mode)]

        def kind_of(name: str) -> str | None:
            if self._is_given and name not in logs and self._is_given(join(directory, name)):
                return GIVEN
            is_wanted = self._is_resumed_from and self._is_resumed_from(join(directory, name))
            return self._kinds.of_file(name) or (
                SINGLE_FILE if is_wanted and name not in logs else None
            )

        for name in files:
            if kind := self._kinds.of_pointer(name):
                claims[name] = Claim(Role.POINTER, kind)
            elif name.endswith(databases.SIDE_ENDINGS) or name.endswith(_DATABASES):
                main = databases.is_side_file(name) or name
                if main in entries and stat.S_ISREG(entries[main].mode):
                    sides = tuple(
                        main + end for end in databases.SIDE_ENDINGS if main + end in entries
                    )
                    claims[main] = Claim(Role.DATABASE, siblings=sides)
                    claims |= dict.fromkeys(sides, Claim(Role.PART, main=main))
            elif name not in logs and self._grows(join(directory, name)):
                claims.setdefault(name, Claim(Role.LOG))
        return claims | group_files(self._kinds, files, kind_of)

    def _kind_of(
        self, path: str, candidate: Candidate, listings: Mapping[str, Listing]
    ) -> str | None:
        if self._is_given:
            if self._is_given(f"{path}/"):
                return GIVEN
            if any(map(self._is_given, _inside(path, listings))):
                return None
        listing, name = listings[path], name_of(path)
        is_marked = COMPLETE_MARKER in listing.entries
        is_called_so = name.startswith(("checkpoint", "ckpt"))
        # A trial called `epoch_10` must not wait, as a checkpoint would, for its logs to close.
        if not (is_marked or is_called_so) and any(
            self._is_metrics(join(path, n)) for n in listing.logs
        ):
            return None
        kind = self._kinds.of_directory(candidate)
        if kind is None and _has_a_sign(name, listing, listings[parent_of(path)]):
            return GENERIC
        if kind != GENERIC or COMPLETE_MARKER in candidate.series_entries:
            return kind
        step, has_logs = names.step_in(name), _has_logs(path, listings, _LOGS_LOOKED_FOR_DEEP)
        if has_logs and (
            step is None
            if is_called_so
            else step is not None and not is_numbered(name) and not name.isdigit()
        ):
            return None
        if (has_logs or not is_numbered(name)) and is_saved_into_again(
            self._kinds, listing.entries, step
        ):
            return None
        return None if self._keeps_a_log_open(path, listing) else kind

    def _keeps_a_log_open(self, path: str, listing: Listing) -> bool:
        """A save may copy a log into a checkpoint, but does not keep it open."""
        if path not in self._trials:
            writers = self._settling.writers
            if not any(writers.is_written(self._root, join(path, name)) for name in listing.logs):
                self._open_logs.forget(path)
            elif self._open_logs.since(path) >= self._settling.seconds:
                self._trials.add(path)
            else:
                self._undecided.add(path)
        return path in self._trials


def matcher(globs: Sequence[str], flag: str) -> Callable[[str], bool] | None:
    """For patterns as in `.gitignore`. A directory's path ends in a slash."""
    patterns = [glob.removeprefix("./") for glob in globs]
    return parse_patterns(patterns, flag).match_file if patterns else None


def _inside(path: str, listings: Mapping[str, Listing]) -> Iterator[str]:
    for inner, stamp in stamps_under(path, listings).items():
        yield f"{inner}/" if stat.S_ISDIR(stamp.mode) else inner


def _has_logs(path: str, listings: Mapping[str, Listing], depth: int) -> bool:
    if not (listing := listings.get(path)):
        return False
    below = (join(path, name) for name in listing.directories) if depth else ()
    return bool(listing.logs) or any(_has_logs(inner, listings, depth - 1) for inner in below)


def _has_a_sign(name: str, inside: Listing, beside: Listing) -> bool:
    """A trainer that marks a directory as unfinished is saving into it."""
    named = (names.OF_A_SIGN.sub("", other) for other in beside.left_out)
    # Inside it, a sign with a name of its own is about that entry.
    is_marked = name in named or any(map(names.OF_A_SIGN.fullmatch, inside.left_out))
    return is_marked and not inside.logs
