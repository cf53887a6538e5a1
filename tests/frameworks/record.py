"""Runs real frameworks under strace, and writes their traces.

python -m tests.frameworks.record [FRAMEWORK...]
"""

import json
import re
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.frameworks.catalog import FRAMEWORKS, python_of, script_of, variables
from tests.frameworks.formats import WEIGHTS, kind_of
from tests.frameworks.marking import marked
from tests.frameworks.player import Player
from tests.frameworks.syscalls import STRACE, Changes, Opening
from tests.frameworks.trace import TRACES, parse
from tests.support.command import picture

_LONGEST_UNTORN_TEXT = 400
_VERSIONS = (
    "import sys, importlib.metadata as m; "
    "print(', '.join(f'{name} {m.version(name)}' for name in sys.argv[1:]))"
)


def record(name):
    # On another filesystem than the root, as in most containers, so that a move is a copy.
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryDirectory(dir="/dev/shm") as temporary,
    ):
        (home := Path(directory).resolve()).joinpath("out").mkdir()
        command = [*STRACE, "-o", "strace.log", python_of(name), *script_of(name)]
        env = variables(name, home) | {"TMPDIR": temporary}
        result = subprocess.run(command, cwd=home, env=env, capture_output=True, check=False)
        if result.returncode:
            sys.exit(f"{name} failed:\n{result.stderr.decode()}")
        write_trace(name, home)


def write_trace(name, home):
    changes = Changes((home / "strace.log").read_text(), home)
    lines = list(_lines(_merged(_inside(changes.events, f"{home}/out/")), f"{home}/out"))
    _check(lines, home)
    asking = [python_of(name), "-c", _VERSIONS, *FRAMEWORKS[name].packages.split()]
    versions = subprocess.check_output(asking, text=True).strip()
    header = f"# Recorded from trainers/{script_of(name)[0].name} with {versions}."
    text = "\n".join([header, *marked(lines, FRAMEWORKS[name]), ""])
    (TRACES / f"{name}.trace").write_text(_without_the_host(text))


def _without_the_host(text):
    return re.sub(rf"(?<=[._]){re.escape(socket.gethostname())}(?=[./\s])", "localhost", text)


def _inside(events, root):
    for verb, first, *rest in events:
        paths = [first.path] if isinstance(first, Opening) else [first, *rest]
        if paths[0].startswith(root):
            yield verb, first, *rest
        else:
            assert not paths[-1].startswith(root), f"a trace cannot {verb} {paths}"


def _merged(events):
    """A log that is opened for each record is opened once for each run of records."""
    kept, stands_for = [], {}
    for verb, first, *rest in events:
        last = kept[-1] if kept else ("", "")
        if verb == "append" and last[0] == "close" and last[1].path == first.path:
            stands_for[first] = kept.pop()[1]
            stands_for[first].data += first.data
        elif first in stands_for:
            kept.append((verb, stands_for[first], len(stands_for[first].data)))
        else:
            kept.append((verb, first, *rest))
    # Of a run of writes, the last one says it all.
    after = [event[:2] for event in kept[1:]]
    return [e for e, n in zip(kept, [*after, ()], strict=True) if e[0] != "write" or e[:2] != n]


def _lines(events, root):
    ends = defaultdict(list)
    for verb, opening, *rest in events:
        if verb == "write":
            ends[opening].append(rest[0])
    done, names = defaultdict(int), {}
    for verb, first, *rest in events:
        if not isinstance(first, Opening):
            yield " ".join([verb, *(path.removeprefix(f"{root}/") for path in (first, *rest))])
            continue
        if verb in {"create", "append"}:
            path = first.path.removeprefix(f"{root}/")
            names[first] = f"{path}#2" if path in names.values() else path
        path = names.pop(first) if verb == "close" else names[first]
        kind = kind_of(path, bytes(first.data))
        if verb == "write":
            for what in _writes(first, kind, ends[first], done[first], root):
                yield f"write {path} {what}"
            done[first] += 1
        elif verb in {"create", "append"} and kind:
            yield f"{verb} {path} {kind} {len(first.data)}"
        else:
            yield f"{verb} {path}"


def _writes(opening, kind, ends, index, root):
    """What stands for one run of writes. Weights and long texts can be stopped in."""
    if kind and len(ends) == 1:
        return ["1/2", "2/2"] if kind in WEIGHTS else ["1/1"]
    if kind:
        kept = sorted({0, len(ends) // 2, len(ends) - 1})
        return [f"{kept.index(index) + 1}/{len(kept)}"] if index in kept else []
    text = opening.data[[0, *ends][index] : ends[index]].decode().replace(root, "$ROOT")
    half = len(text) // 2
    pieces = [text[:half], text[half:]] if len(text) > _LONGEST_UNTORN_TEXT else [text]
    return [json.dumps(piece) for piece in pieces]


def _check(lines, home):
    """A call that strace missed, or that was misread, shows here."""
    with Player(home / "played", keeps_time=False) as player:
        for line in parse("\n".join(lines)):
            player.play(line)
    real, played = picture(home / "out"), picture(home / "played")
    assert real.keys() == played.keys(), real.keys() ^ played.keys()
    for path, data in real.items():
        assert abs(len(data or "") - len(played[path] or "")) < 900, path


if __name__ == "__main__":
    for framework in sys.argv[1:] or FRAMEWORKS:
        record(framework)
        print("recorded", framework, flush=True)
