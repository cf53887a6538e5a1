"""Puts the marks into a recorded trace, by the patterns of the catalog."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class _Save:
    number: int
    places: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    last_line: int = 0

    def __str__(self):
        # Of siblings, the one to resume from has the shortest name.
        return " ".join(sorted(self.places, key=lambda place: (len(place), place)))


def marked(lines, framework):
    header, after = [], defaultdict(list)
    for pattern in framework.saves:
        for save in _saves(lines, pattern):
            after[save.last_line].append(f"saved {save.number} {save}")
            if framework.is_unmarked and save.number == 1:
                header.append(f"unmarked {save}")
    for pattern in framework.exports:
        for save in _saves(lines, pattern):
            after[save.last_line].append(f"exported {save}")
    for at, path, target in _pointers(lines, *framework.pointer) if framework.pointer else ():
        after[at].append(f"names {path} {target}")
    body = [each for at, line in enumerate(lines) for each in (line, *after[at])]
    return [*header, *body, "exit"]


def _finished_files(lines):
    """Each close or rename, with its path, and the text that the trace gave that file."""
    texts, changed = defaultdict(str), set()
    for at, line in enumerate(lines):
        verb, path, rest = [*line.split(" ", 2), ""][:3]
        if verb in {"create", "write"}:
            changed.add(path)
        if verb == "create":
            texts[path] = ""
        elif verb == "write" and rest.startswith('"'):
            texts[path] += json.loads(rest)
        elif verb == "close" and path in changed:  # HDF5 opens a file for nothing at first
            changed.remove(path)
            yield at, path, texts[path]
        elif verb == "rename":
            yield at, rest, texts[path]


def _saves(lines, pattern):
    """A save is finished by the last file that is closed in it or renamed into it."""
    saves, current = [], {}
    for at, path, _ in _finished_files(lines):
        if not (match := re.match(rf"(?:{pattern})(?=/|$)", path)):
            continue
        save = current.get(match.groups())
        is_saved_over = save and not match.groups() and path in save.files
        if not save or is_saved_over:
            saves.append(save := _Save(len(saves) + 1))
            current[match.groups()] = save
        save.places.add(match[0])
        save.files.add(path)
        save.last_line = at
    return saves


def _pointers(lines, path_pattern, text_pattern):
    for at, path, text in _finished_files(lines):
        if re.fullmatch(path_pattern, path) and (match := re.search(text_pattern, text)):
            yield at, path, match[1]
