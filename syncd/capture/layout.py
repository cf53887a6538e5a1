"""Arranges listings into trials and checkpoints, and redoes only what a change touches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from fnmatch import fnmatchcase

from syncd.base.paths import parent_of
from syncd.capture.claims import Claimer
from syncd.capture.joining import Group, JoinedView, Joiner, SliceView
from syncd.capture.root import Listing
from syncd.capture.trials import Found, Sign, Strength, TrialFinder, choose_trials
from syncd.capture.view import Claim, Role, TrialView


class Layout:
    """`trial_globs` name the trials outright: None finds them, and () leaves only the root."""

    def __init__(
        self,
        claimer: Claimer,
        finder: TrialFinder,
        joiner: Joiner,
        trial_globs: Sequence[str] | None = None,
    ) -> None:
        self.claimer = claimer
        self._finder = finder
        self._joiner = joiner
        self._globs = trial_globs
        self._claims: dict[str, dict[str, Claim]] = {}
        self._signs: dict[str, Sign | None] = {}
        self._established: dict[str, Strength] = {}
        self._found: dict[str, Found] = {}
        self._groups: dict[str, Group] = {}
        self._slices: dict[str, Sequence[str]] = {}
        self._trial_of: dict[str, str] = {}
        self._members: dict[str, list[str]] = {}
        self._open_directories: set[str] = set()
        self._views: dict[str, TrialView] = {}

    def arrange(
        self, listings: Mapping[str, Listing], changed: Set[str], renamed: Set[str]
    ) -> dict[str, TrialView]:
        """The views of all trials, by directory. Files in no trial go to the root's view.

        `changed` are the directories with a new listing; `renamed` those whose names changed.
        A view in which nothing changed stays the same object.
        """
        touched = set(changed)
        reshaped = bool(renamed)
        # What a directory is depends on what it holds, and on whether its logs are open.
        inner = {
            *renamed,
            *(
                d
                for d in changed
                if d not in self._open_directories and d in listings and listings[d].logs
            ),
        }
        for directory in {
            *renamed,
            *map(parent_of, inner),
            *self.claimer.undecided(),
        } & listings.keys():
            claims = self.claimer.claims_in(directory, listings, self._matches_a_glob)
            if claims != self._claims.get(directory):
                self._claims[directory] = claims
                touched.add(directory)
                reshaped = True
        for directory in {*touched, *map(parent_of, renamed)} & listings.keys():
            if directory in renamed or not self._is_certain(directory):
                reshaped |= self._read_sign(directory, listings)
        stale = self._regroup(listings) if reshaped else set()
        stale.update(self._trial_of[d] for d in touched if d in self._trial_of)
        stale.update(t for t, slices in self._slices.items() if not stale.isdisjoint(slices))
        self._views = {
            trial: self._view(trial, listings) if trial in stale else self._views[trial]
            for trial in self._members
        }
        return self._views

    def _is_certain(self, directory: str) -> bool:
        sign = self._signs.get(directory)
        return sign is not None and sign.strength > Strength.CHECKPOINTS

    def _read_sign(self, directory: str, listings: Mapping[str, Listing]) -> bool:
        checkpoints = (n for n, c in self._claims[directory].items() if c.role is Role.CHECKPOINT)
        earlier = self._signs.get(directory)
        self._signs[directory] = self._finder.sign(directory, listings, checkpoints)
        return self._signs[directory] != earlier

    def _matches_a_glob(self, path: str) -> bool:
        steps = path.split("/")
        patterns = (glob.removeprefix("./").strip("/").split("/") for glob in self._globs or ())
        return any(len(p) == len(steps) and all(map(fnmatchcase, steps, p)) for p in patterns)

    def _regroup(self, listings: Mapping[str, Listing]) -> set[str]:
        """Assign each directory to its nearest trial. Returns the trials that gained or lost."""
        for cache in (self._claims, self._signs, self._established, self._found):
            for directory in cache.keys() - listings.keys():
                del cache[directory]
        parents_first = sorted(listings)
        self._open_directories = set()
        for directory in parents_first:
            parent, _, name = directory.rpartition("/")
            if not directory or (
                parent in self._open_directories and name not in self._claims[parent]
            ):
                self._open_directories.add(directory)
        groups, slices = self._groups, self._slices
        trials = self._find_trials(listings)
        members = defaultdict(list)
        self._trial_of = {}
        for directory in parents_first:
            is_trial = not directory or directory in trials
            trial = directory if is_trial else self._trial_of[parent_of(directory)]
            self._trial_of[directory] = trial
            members[trial].append(directory)
        earlier, self._members = self._members, dict(members)
        return {
            trial
            for trial in members
            if members[trial] != earlier.get(trial)
            or groups.get(trial) != self._groups.get(trial)
            or slices.get(trial) != self._slices.get(trial)
        }

    def _find_trials(self, listings: Mapping[str, Listing]) -> set[str]:
        if self._globs is not None:
            return set(filter(self._matches_a_glob, self._open_directories))
        # A trial stays one while its directory exists: `rm -rf` may take its metrics first.
        strengths = self._established
        signs = [*filter(None, map(self._signs.get, self._open_directories))]
        begun = (sign.trial for sign in signs if sign.found is Found.SLICE)
        of_oldest, further = self._finder.offline_runs(begun, listings)
        for sign in (*(sign for sign in signs if sign.found is not Found.SLICE), *of_oldest):
            strengths[sign.trial] = max(sign.strength, strengths.get(sign.trial, sign.strength))
            self._found[sign.trial] = sign.found | self._found.get(sign.trial, sign.found)
        trials = {t: self._found[t] for t in choose_trials(strengths) & self._open_directories}
        for folder, trial in self._joiner.fold_tables(trials).items():
            trials[trial] = trials.pop(folder)
        self._slices = {each: run if each == run[0] else () for run in further for each in run}
        trials |= dict.fromkeys(self._slices, Found.OWN_RUN)
        if self._finder.single_run:
            self._groups = self._joiner.join(trials)
        joined = {member for group in self._groups.values() for member in group.members}
        return (trials.keys() - joined) | self._groups.keys()

    def _view(self, trial: str, listings: Mapping[str, Listing]) -> TrialView:
        members = self._members[trial]
        own = {directory: listings[directory] for directory in members}
        claims = {d: self._claims[d] for d in members if d in self._open_directories}
        if trial in self._slices:
            return SliceView(trial, own, claims, {d: listings[d] for d in self._slices[trial]})
        if (group := self._groups.get(trial)) and group.homes != (trial,):
            return JoinedView(trial, own, claims, group.homes)
        return TrialView(trial, own, claims)
