"""syncd ls"""

import stat
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from syncd.cli._browsing import AtOption, looking_in
from syncd.cli._options import READING, JsonOption, SnapshotOption, StoreArgument
from syncd.cli._terminal import print_json, print_table
from syncd.config.units import format_size

if TYPE_CHECKING:
    from syncd.store import Entry

PANEL = READING
EXAMPLE = "syncd ls s3://bucket/sweep trial-7 --recursive"

_TYPE_LETTERS = {"file": "-", "directory": "d", "link": "l"}


def command(
    store: StoreArgument,
    path: Annotated[str, typer.Argument(metavar="[PATH]", help="By default the root.")] = "",
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", help="Also what directories hold.")
    ] = False,
    snapshot: SnapshotOption = None,
    at: AtOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the files in a snapshot."""
    from syncd.base import paths
    from syncd.browsing.selection import snapshot_number
    from syncd.store import File, Link, Store
    from syncd.store.links import resolve

    path = paths.normalize(path)
    with Store(store) as opened:
        source = opened.snapshot(snapshot_number(opened, snapshot, at))
        if not isinstance(entry := source.lookup(path), Link):
            with looking_in(source.id, path):
                path, entry = resolve(source, path)
        found: dict[str, Entry]
        if isinstance(entry, File | Link):
            found = {path: entry}
        elif recursive:
            found = dict(source.walk(path))
        else:
            found = {f"{path}/{name}".lstrip("/"): e for name, e in source.list(path).items()}
    listed = [_describe(inner, found[inner]) for inner in sorted(found, key=lambda p: p.split("/"))]
    if as_json:
        print_json(listed)
    else:
        print_table(("MODE", "SIZE", "MODIFIED", "PATH"), map(_row, listed), right="SIZE")


def _describe(path: str, entry: "Entry") -> dict[str, Any]:
    from syncd.store import File, Link

    return {
        "path": path,
        "type": type(entry).__name__.lower(),
        "size": entry.size if isinstance(entry, File) else None,
        "mode": 0o777 if isinstance(entry, Link) else stat.S_IMODE(entry.mode),
        "modified": datetime.fromtimestamp(entry.mtime_ns / 1e9, UTC) if entry.mtime_ns else None,
        "target": entry.target if isinstance(entry, Link) else None,
    }


def _row(item: dict[str, Any]) -> tuple[str, ...]:
    ending = {"file": "", "directory": "/", "link": f" -> {item['target']}"}[item["type"]]
    return (
        _TYPE_LETTERS[item["type"]] + stat.filemode(item["mode"])[1:],
        "" if item["size"] is None else format_size(item["size"]),
        f"{item['modified'].astimezone():%Y-%m-%d %H:%M:%S}" if item["modified"] else "",
        item["path"] + ending,
    )
