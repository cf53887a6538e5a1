"""syncd cat"""

import shutil
import sys
from typing import Annotated

import typer

from syncd.cli._browsing import AtOption, looking_in
from syncd.cli._options import READING, SnapshotOption, StoreArgument
from syncd.errors import SyncdError

PANEL = READING
EXAMPLE = "syncd cat s3://bucket/sweep trial-7/metrics.csv"


def command(
    store: StoreArgument,
    path: Annotated[
        str, typer.Argument(metavar="[PATH]", help="A file, unless STORE is its URL.")
    ] = "",
    snapshot: SnapshotOption = None,
    at: AtOption = None,
) -> None:
    """Write a stored file's bytes to standard output."""
    from syncd.browsing.selection import snapshot_number
    from syncd.store import Store
    from syncd.store.links import resolve

    with Store(store) as opened:
        source = opened.what_is_left(snapshot_number(opened, snapshot, at))
        with looking_in(source.id, path):
            file = source.open(resolve(source, path)[0])
        try:
            with file, open(sys.stdout.fileno(), "wb", closefd=False) as output:
                shutil.copyfileobj(file, output)
        except BrokenPipeError:
            return  # as under `| head`
        except OSError as error:
            remedy = "send the output somewhere else"
            raise SyncdError(f"cannot write {path} out: {error.strerror}", remedy) from None
