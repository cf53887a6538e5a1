"""syncd ls"""

import stat
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from syncd.cli._browsing import AtOption, fail_with, looking_in
from syncd.cli._options import READING, JsonOption, SnapshotOption, StoreArgument
from syncd.cli._terminal import print_json, print_table
from syncd.config.units import format_size

if TYPE_CHECKING:
    from syncd.browsing.stores import Stores
    from syncd.store import Entry, Store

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
    """List the files in a snapshot, or the stores under a prefix."""
    from syncd.base import paths
    from syncd.browsing.selection import snapshot_number
    from syncd.browsing.stores import Stores
    from syncd.store import File, Link
    from syncd.store.links import resolve

    path = paths.normalize(path)
    with Stores(store) as stores:
        if not (opened := stores.top).experiment() and not (path or snapshot or at):
            _list_stores(stores, as_json)
            return
        source = opened.what_is_left(snapshot_number(opened, snapshot, at))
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


def _list_stores(stores: "Stores", as_json: bool) -> None:
    found, failures = stores.ask(_describe_store)
    if as_json:
        print_json([*found.values()])
    else:
        header = ("STORE", "TRIALS", "SIZE", "SNAPSHOT", "MODIFIED")
        print_table(header, map(_row_of_store, found.values()), right="TRIALS SIZE SNAPSHOT")
    fail_with(failures)


def _describe_store(store: "Store") -> dict[str, Any]:
    from syncd.store import NoSnapshotError

    blank = {"path": store.url, "type": "store", "size": 0, "trials": 0}
    try:
        head = store.snapshot()
    except NoSnapshotError:
        return blank | {"snapshot": None, "modified": None}
    names, summary = head.trials().keys(), head.manifest.summary
    return blank | {
        "size": summary.size,
        "trials": len(names - {""} or names),  # a sweep's root is none of its trials
        "snapshot": head.id,
        "modified": datetime.fromtimestamp(summary.time, UTC),
    }


def _row_of_store(item: dict[str, Any]) -> tuple[str, ...]:
    figures = f"{item['trials']:,}", format_size(item["size"]), str(item["snapshot"] or "")
    return item["path"], *figures, _when(item)


def _when(item: dict[str, Any]) -> str:
    return f"{item['modified'].astimezone():%Y-%m-%d %H:%M:%S}" if item["modified"] else ""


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
        _when(item),
        item["path"] + ending,
    )
