"""Whether a save is whole. One function weighs the evidence, and gives the reason if it is not.

Evidence against a save counts for as long as it lasts. A doubt counts until there is evidence for
the save. Time clears neither.
"""

import math
import stat
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from syncd.base.paths import name_of, parent_of
from syncd.capture.checkpoints import looks, names
from syncd.capture.checkpoints.endings import Endings
from syncd.capture.checkpoints.looks import Files, Version
from syncd.capture.checkpoints.signs import Signs, lacking_shards
from syncd.capture.formats import Inspection
from syncd.capture.kind import COMPLETE_MARKER, Candidate, Unproven, Verdict
from syncd.capture.readiness import Cause, NotReadyError, Settling
from syncd.capture.recognition import Kinds, candidates
from syncd.capture.root import Listing
from syncd.capture.view import Item

_PLUGINS_DOUBT_SECONDS = 60.0
_CLOCK_SLACK_NS = 5_000_000
_DIED = "was being saved when the trainer died"


class Finding(Enum):
    WHOLE = auto()

    STUB = auto()
    """Rotation has left some of its files, which are no checkpoint any more."""

    STORED_IS_BETTER = auto()
    """It is being deleted."""


class Naming(NamedTuple):
    """What a pointer that means "latest" says of a save."""

    pointer: str
    is_behind: bool
    """It names the save before this one. Otherwise it names this one."""

    changed_ns: int


@dataclass(frozen=True)
class History:
    """A save's place in its series, on the disk and in the store."""

    own: Files = field(default_factory=dict)
    """Its stored version; empty if there is none."""

    predecessor: Files = field(default_factory=dict)
    """The stored save before it."""

    count_members: Callable[[str], int | None] = lambda _: None
    """The entries of the stored zip that a file of this name follows."""

    before: Item | None = None
    after: Item | None = None
    """Its neighbours on the disk."""

    candidate: Candidate | None = None
    naming: Naming | None = None

    is_superseded: bool = False
    """A later one is stored, and no pointer needs this one."""

    has_marker: bool = True
    """False on the ranks that do not write the marker."""

    is_marked_elsewhere: bool = False
    """Rank 0 has seen the marker of this save."""


@dataclass
class Save:
    """A save at one moment, with all of its files closed and free of flaws."""

    item: Item
    listings: Mapping[str, Listing]
    """Of its directories, and of the one that it is in."""

    inspections: Mapping[str, Inspection]
    history: History

    marker: str | None = None
    """Known once it has been weighed."""

    def __post_init__(self) -> None:
        self.files = files = files_of(self.item)
        own = self.history.own
        self.lost = {name for name in own.keys() - files.keys() if not names.OF_A_SIGN.search(name)}
        self.added = files.keys() - own.keys()
        self.rewritten = {name for name in files.keys() & own.keys() if files[name] != own[name]}
        start = len(self.item.folder) + bool(self.item.folder)
        self.inspected = {path[start:]: found for path, found in self.inspections.items()}
        self.proven = {name for name, found in self.inspected.items() if found.checked}
        self.is_one_file = len(files) == 1 and not self.item.is_directory

    def about(self, name: str, what: str) -> str:
        return what if self.is_one_file else f"has a file, {name}, that {what}"


class Judge:
    """For one thread."""

    def __init__(self, kinds: Kinds, signs: Signs, settling: Settling, endings: Endings) -> None:
        self._kinds = kinds
        self._signs = signs
        self._settling = settling
        self._endings = endings
        self._sightings: dict[str, tuple[object, set[int]]] = {}
        """For a path that is saved over: its odd looks, and the saves that had them."""
        self._static: dict[str, set[str]] = {}

    def weigh(self, save: Save) -> Finding:
        """Raises `NotReadyError` unless the save is whole or has been rotated."""
        item, history = save.item, save.history
        if history.own and not (save.rewritten or save.added):
            return self._as_rotation(save) if save.lost else Finding.WHOLE
        if not save.files:
            raise NotReadyError("is empty", cause=Cause.EMPTY)
        is_vouched = self._endings.vouches_for(item.changed_ns, is_newest=not history.after)
        verdict = self._verdict(save, is_vouched=is_vouched)
        marker = save.marker = verdict.marker if verdict.marker in save.files else None
        if marker:
            save.proven |= _finished_before(save.files, marker)
        is_thinned = _is_thinned(item)
        models = self._models(save, marker, is_thinned=is_thinned)
        if is_thinned and history.is_superseded and self._oddities(save, models):
            return self._as_rotation(save)
        if against := verdict.lacks or next(self._against(save, marker, models), None):
            raise NotReadyError(against)
        if is_vouched:
            return Finding.WHOLE
        if doubt := next(self._doubts(save, verdict, marker, models), None):
            raise NotReadyError(f"{doubt}; if it is complete, {_remedy(item)}")
        if not self._needs_no_rest(save, marker, models, is_thinned=is_thinned):
            self._settling.require(item.path, item.stamps.values())
        return Finding.WHOLE

    def _as_rotation(self, save: Save) -> Finding:
        if save.history.is_superseded and save.files and self._is_left_for_good(save):
            self._settling.require(save.item.path, save.item.stamps.values())
            return Finding.STUB
        if not save.history.own:
            raise NotReadyError("is being deleted")
        return Finding.STORED_IS_BETTER

    def _is_left_for_good(self, save: Save) -> bool:
        """Whether the trainer means to keep the rest. An `rmtree` can stall or be killed."""
        item, before, after = save.item, save.history.before, save.history.after
        if self._endings.cuts_off(item.changed_ns):
            return False
        has_moved_on = after is not None and after.changed_ns > item.changed_ns
        is_a_habit = before is not None and files_of(before).keys() == save.files.keys()
        return self._endings.is_over or has_moved_on or is_a_habit

    def _verdict(self, save: Save, *, is_vouched: bool) -> Verdict:
        """What the kinds say of a directory."""
        item, candidate = save.item, save.history.candidate
        if candidate is None or not save.history.has_marker:
            return Verdict()
        entries = save.listings[item.path].entries.keys()
        inside = {*candidate.series_entries, *entries}
        if is_vouched and COMPLETE_MARKER not in inside:  # a last save may have another format
            candidate, inside = replace(candidate, series=[name_of(item.path)]), set(entries)
        beside = save.listings[parent_of(item.path)].entries.keys()
        candidate = replace(candidate, entries=entries, series_entries=inside, beside=beside)
        kind = self._kinds.of_directory(candidate) or ("" if is_vouched else item.kind)
        verdict = self._kinds.judge(kind, candidate)
        if verdict.lacks or verdict.marker:
            return verdict
        # Parts such as model/ and optimizer/ may have markers of their own.
        for directory in item.stamps.keys() & save.listings.keys():
            for name, part in candidates(self._signs.root.path, directory, save.listings).items():
                part_kind = self._kinds.of_directory(part)
                if part_kind and (lacks := self._kinds.judge(part_kind, part).lacks):
                    return Verdict(lacks=f"has a part, {name}, that {lacks}")
        return verdict

    def _models(self, save: Save, marker: str | None, *, is_thinned: bool) -> list[Files]:
        """The saves that it should look like."""
        history = save.history
        if history.own:
            return [looks.essentials(history.own, marker)]
        if marker == COMPLETE_MARKER and not is_thinned:
            return []
        neighbours = filter(None, (history.before, history.after if is_thinned else None))
        models = (history.predecessor, *map(files_of, neighbours))
        return [looks.essentials(model, marker) for model in models if model]

    def _against(self, save: Save, marker: str | None, models: list[Files]) -> Iterator[str]:
        marked_ns = save.files[marker].mtime_ns if marker == COMPLETE_MARKER else 0
        yield from self._signs.of(save.item, save.listings, marked_ns)
        if not save.item.is_directory and save.history.has_marker:
            yield from lacking_shards(save.files)
        for model in models[:1]:
            yield from (save.about(name, "is empty") for name in looks.emptied(save.files, model))

    def _doubts(
        self, save: Save, verdict: Verdict, marker: str | None, models: list[Files]
    ) -> Iterator[str]:
        history, naming = save.history, save.history.naming
        if naming and naming.is_behind:
            yield f"is not yet named by the file {name_of(naming.pointer)}"
        is_named = bool(naming and naming.changed_ns >= save.item.changed_ns)
        is_attested = marker or naming or history.is_marked_elsewhere
        is_cut_off = self._endings.cuts_off(save.item.changed_ns) and not is_attested
        if verdict.doubt and not (is_named or self._is_excused(save, verdict)):
            yield verdict.doubt
        if save.rewritten or save.lost:
            yield from self._doubts_of_saving_over(save, marker, models[0], is_cut_off=is_cut_off)
            return
        oddities = self._oddities(save, models, is_cut_off=is_cut_off)
        if is_named:  # but the ranks of a sharded save may still be at work
            oddities = {
                p: why for p, why in oddities.items() if p in _incomplete_sets(save, models)
            }
        if oddities and not self._has_a_like_neighbour(save, set(oddities), models):
            yield oddities[min(oddities)]
        if not (models or marker or is_named):
            empty = (n for n, v in save.files.items() if not v.size and self._kinds.of_file(n))
            yield from (save.about(name, "is empty") for name in empty)
            if all(name.endswith(".md") for name in save.files):
                yield "has only a model card so far"
            after = history.after and files_of(history.after)
            is_confirmed = after and not self._oddities(save, [after], is_cut_off=is_cut_off)
            if is_cut_off and not (is_confirmed or _stands_alone(save)):
                yield _DIED

    def _oddities(
        self, save: Save, models: list[Files], *, is_cut_off: bool = False
    ) -> dict[str, str]:
        """By pattern, how it differs from the saves that it should look like."""
        found = {}
        share = looks.SHRUNK if is_cut_off else looks.COLLAPSED
        for model in models:
            for pattern in looks.smaller(save.files, model, share, save.proven):
                found[pattern] = save.about(pattern, "is smaller than in the save before it")
            for pattern in looks.missing(save.files, model):
                found[pattern] = f"lacks {pattern}, which others of its series have"
        for name, inspection in save.inspected.items() if models else ():
            # An exception that unwinds the writer of a zip closes it properly.
            if inspection.members is not None and not inspection.checked:
                pattern = names.without_numbers(name)
                is_smaller = pattern in looks.smaller(save.files, models[0], 1)
                if is_smaller and (save.history.count_members(name) or 0) > inspection.members:
                    found[pattern] = save.about(name, "has fewer entries than the save before it")
        return found

    def _has_a_like_neighbour(self, save: Save, patterns: set[str], models: list[Files]) -> bool:
        """Two saves in a row with the same new looks show that the trainer has changed them."""
        for other in filter(None, (save.history.before, save.history.after)):
            theirs = looks.essentials(files_of(other))
            changes = (looks.missing(theirs, m) | looks.smaller(theirs, m, 1) for m in models)
            if (
                patterns <= set().union(*changes)
                and not looks.missing(save.files, theirs)
                and not looks.smaller(save.files, theirs, looks.SHRUNK, save.proven)
                and not (self._endings.cuts_off(other.changed_ns) or _is_thinned(other))
            ):
                self._settling.require(other.path, other.stamps.values())
                return True
        return False

    def _doubts_of_saving_over(
        self, save: Save, marker: str | None, model: Files, *, is_cut_off: bool
    ) -> Iterator[str]:
        path, own = save.item.path, save.history.own
        rewritten = save.rewritten & model.keys()
        if not (rewritten or save.lost & model.keys()):
            return
        if marker and marker not in save.rewritten | save.added:
            yield f"is being saved again, and its {marker} is still the old one"
        oddities = (
            {}
            if marker == COMPLETE_MARKER
            else self._oddities(save, [model], is_cut_off=is_cut_off)
        )
        untouched = model.keys() & save.files.keys() - rewritten
        if marker:
            # Only what follows the marker can be behind it, or be ahead of it and of the next save.
            now, then = save.files[marker].mtime_ns, own.get(marker, save.files[marker]).mtime_ns
            untouched = {name for name in untouched if own[name].mtime_ns > then}
            ahead = (
                n for n in rewritten if save.files[n].mtime_ns > now and own[n].mtime_ns <= then
            )
            oddities |= dict.fromkeys(ahead, f"has files that were written after its {marker}")
        # A setting that came before all the rest last time has had its turn.
        first_ns = min((own[name].mtime_ns for name in rewritten), default=0)
        static = {n for n in untouched if _is_a_setting(n) and own[n].mtime_ns < first_ns}
        if behind := untouched - static - self._static.get(path, set()):
            oddities[min(behind)] = "has been saved again only in part"
        if not oddities:
            self._sightings.pop(path, None)
        elif is_cut_off or not self._is_a_habit(save, oddities.keys() | behind):
            yield oddities[min(oddities)]
        self._static[path] = untouched

    def _is_a_habit(self, save: Save, oddities: set[str]) -> bool:
        """Whether an earlier save over this path had the same new looks."""
        item = save.item
        if self._settling.left(item.path, item.stamps.values()) and not save.is_one_file:
            return False
        # To within a tenth, since two stumps of one file seldom have a like size.
        signature = oddities, round(math.log(item.size + 1, 1.1))
        if self._sightings.get(item.path, (None,))[0] != signature:
            self._sightings[item.path] = signature, set()
        saves = self._sightings[item.path][1]
        saves.add(min(save.files[name].mtime_ns for name in save.rewritten | save.added))
        # A trainer that dies before its optimizer's turn may well get there slowly again.
        return len(saves) >= 2 + any(map(names.OF_TRAINING_STATE.search, oddities))

    def _is_excused(self, save: Save, verdict: Verdict) -> bool:
        """Whether a kind's doubt is cleared."""
        item, after = save.item, save.history.after
        if self._endings.is_over and not self._endings.cuts_off(item.changed_ns):
            return True
        if after and not looks.differences(save.files, looks.essentials(files_of(after))):
            return True
        still_for = self._settling.still_for(item.path, item.stamps.values())
        return not isinstance(verdict, Unproven) and still_for >= _PLUGINS_DOUBT_SECONDS

    def _needs_no_rest(
        self, save: Save, marker: str | None, models: list[Files], *, is_thinned: bool
    ) -> bool:
        """Whether nothing more can be to come, so that the settle time would tell nothing."""
        if marker:
            last_ns = max(version.mtime_ns for version in save.files.values())
            return not is_thinned and save.files[marker].mtime_ns == last_ns
        if not save.is_one_file:
            return False
        if not models:
            return _stands_alone(save) or (save.item.step is None and self._is_a_habit(save, set()))
        is_alone = all(len(model) == 1 for model in models)
        return is_alone and not looks.smaller(save.files, models[0], looks.SHRUNK, save.proven)


def files_of(item: Item) -> dict[str, Version]:
    start = len(item.folder) + bool(item.folder)
    stamps = ((path, stamp) for path, stamp in item.stamps.items() if stat.S_ISREG(stamp.mode))
    return {path[start:]: Version(stamp.size, stamp.mtime_ns) for path, stamp in stamps}


def _stands_alone(save: Save) -> bool:
    """Whether its format proves a file whole, and its name shows that no sibling is to follow."""
    is_all = save.item.step is None or names.OF_A_WHOLE_STATE.search(name_of(save.item.path))
    return save.is_one_file and bool(save.proven and is_all)


def _finished_before(files: Files, marker: str) -> set[str]:
    """What a marker speaks for. A numbered file may be of another rank, which may have died."""
    earlier = (name for name in files if files[name].mtime_ns <= files[marker].mtime_ns)
    return {name for name in earlier if names.without_numbers(name) == name}


def _incomplete_sets(save: Save, models: list[Files]) -> set[str]:
    own = looks.sizes_by_pattern(save.files).keys()
    return {pattern for model in models for pattern in looks.missing(save.files, model) & own}


def _is_a_setting(name: str) -> bool:
    return name.endswith((".json", ".yaml", ".yml", ".toml", ".txt", ".md", ".py", ".jinja"))


def _is_thinned(item: Item) -> bool:
    """A directory modified later than all in it has lost an entry, as in `rmtree`."""
    stamps = item.stamps
    newest = dict.fromkeys((p for p, s in stamps.items() if stat.S_ISDIR(s.mode)), 0)
    files = max((s.ctime_ns for path, s in stamps.items() if path not in newest), default=0)
    for path in newest.keys() - {item.path}:  # a directory that was renamed into place
        newest[parent_of(path)] = max(newest[parent_of(path)], stamps[path].ctime_ns)
    return any(stamps[p].mtime_ns > max(files, ns) + _CLOCK_SLACK_NS for p, ns in newest.items())


def _remedy(item: Item) -> str:
    if item.is_directory:
        return f"put a file {COMPLETE_MARKER} in it"
    return "run `syncd flush --final`"
