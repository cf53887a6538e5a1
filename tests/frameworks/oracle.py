"""What a new node may get, learnt from a trace alone. Nothing of syncd's is used here."""

import os
from collections import defaultdict

from tests.frameworks.formats import WEIGHTS, content
from tests.frameworks.player import Player
from tests.frameworks.trace import is_within
from tests.support.command import picture


def _part(disk, places):
    return {path: data for path, data in disk.items() if any(is_within(path, p) for p in places)}


class Oracle:
    """A disk is a `picture`. No two versions of weights are alike, so bytes tell them apart."""

    def __init__(self, trace, root, scratch):
        self._versions = defaultdict(list)
        """For the paths of each save, all that the trainer has finished there."""
        self._stubs = defaultdict(list)
        self._exports = set()
        self._pointers = defaultdict(dict)
        self._weights = []
        self._unmarked = [tuple(line.rest.split()) for line in trace if line.verb == "unmarked"]
        with Player(scratch, called=root, keeps_time=False) as player:
            for line in trace:
                if line.is_mark:
                    self._note(line, picture(scratch))
                else:
                    player.play(line)
                    self._note_weights(line)
        assert self._versions, "the trace has no save"
        assert trace[-1].verb == "exit", "the trace has no end"

    def is_blind(self, disk, open_paths):
        """Whether an unmarked first save is under way, between two closed files."""
        for places in self._unmarked:
            first, there = self._versions[places][0], _part(disk, places)
            is_part = there != first and there.items() <= first.items()
            has_files = any(data is not None for data in there.values())
            if is_part and has_files and not _part(dict.fromkeys(open_paths), places):
                return True
        return False

    def pass_mark(self, line):
        """A first save that is finished is never under way again."""
        if line.verb == "saved" and (places := tuple(line.rest.split()[1:])) in self._unmarked:
            self._unmarked.remove(places)

    def faults(self, disk, resume_from):
        if isinstance(target := disk.get(resume_from), str):  # a link is as good as what it names
            resume_from = _followed(resume_from, target)
        whole = [p for p, versions in self._versions.items() if _part(disk, p) in versions]
        return [
            *self._partial_saves(disk, whole),
            *self._torn_files(disk),
            *self._dangling_pointers(disk, whole, resume_from),
            *self._wrong_choice(whole, resume_from),
        ]

    def _note(self, line, disk):
        words = line.rest.split()
        if line.verb in {"saved", "exported"}:
            places = tuple(words[line.verb == "saved" :])
            assert places[0] in disk, f"{line}: it is not there"
            self._versions[places].append(_part(disk, places))
            if line.verb == "exported":
                self._exports.add(places)
        elif line.verb == "stub":
            self._stubs[words[0]].append(_part(disk, words))
        elif line.verb == "names":
            self._pointers[words[0]][disk[words[0]]] = words[1]

    def _note_weights(self, line):
        match line.verb, *line.rest.split():
            case "create", _, kind, size if kind in WEIGHTS:
                self._weights.append(content(kind, int(size), line.number))

    def _partial_saves(self, disk, whole):
        for places, versions in self._versions.items():
            there = _part(disk, places)
            is_absent = not any(there.keys() & version.keys() for version in versions)
            if places in whole or is_absent or there in self._stubs[places[0]]:
                continue
            best = max(versions, key=lambda version: len(version.items() & there.items()))
            yield f"{places[0]} is no finished save: {differences(there, best)}"

    def _torn_files(self, disk):
        """Also outside the saves, as under a temporary name."""
        for path, data in disk.items():
            if not data or not isinstance(data, bytes) or data in self._weights:
                continue
            is_in_a_save = any(_part({path: data}, places) for places in self._versions)
            start = data.rstrip(b"\0")
            if not is_in_a_save and any(whole.startswith(start) for whole in self._weights):
                yield f"{path} is half written"

    def _dangling_pointers(self, disk, whole, resume_from):
        unread = {places[0] for places in self._versions} - {resume_from}
        for path, data in disk.items():
            if isinstance(data, str):
                if _followed(path, data) not in disk:
                    yield f"the link {path} dangles"
            # In an older save it may dangle on the trainer's own disk, and is not read.
            elif path not in self._pointers or any(is_within(path, save) for save in unread):
                continue
            elif (target := self._pointers[path].get(data)) is None:
                yield f"the pointer {path} is half written: {data[:40]!r}"
            elif not any(_is_called(places, target) for places in whole):
                yield f"the pointer {path} dangles: it names {target}"

    def _wrong_choice(self, whole, resume_from):
        chosen = [places for places in whole if _is_called(places, resume_from)]
        if resume_from and not chosen:
            yield f"SYNCD_RESUME_FROM is {resume_from}, which is not a finished save to resume from"
        elif chosen and chosen[0] in self._exports and set(whole) - self._exports:
            yield f"SYNCD_RESUME_FROM is the export {resume_from}, though there is a checkpoint"


def _followed(link, target):
    return os.path.normpath(os.path.join(os.path.dirname(link), target))


def _is_called(places, name):
    """TensorFlow calls `ckpt-3.index` and its siblings `ckpt-3`."""
    return places[0] == name or (len(places) > 1 and places[0].startswith(f"{name}."))


def differences(got, expected):
    groups = {
        "lacks": expected.keys() - got.keys(),
        "has also": got.keys() - expected.keys(),
        "has other bytes in": {p for p in got.keys() & expected.keys() if got[p] != expected[p]},
    }
    return "; ".join(
        f"{what} {', '.join(sorted(paths))}" for what, paths in groups.items() if paths
    )
