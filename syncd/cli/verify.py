"""syncd verify"""

from dataclasses import asdict
from typing import Annotated

import typer

from syncd.base.words import count
from syncd.cli._browsing import numbers
from syncd.cli._options import CARING, JsonOption, StoreArgument
from syncd.cli._terminal import print_json, say
from syncd.config.units import format_size
from syncd.errors import StoreError

PANEL = CARING
EXAMPLE = "syncd verify s3://bucket/sweep --data"


def command(
    store: StoreArgument,
    data: Annotated[bool, typer.Option("--data", help="Also read and check every byte.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Check that every snapshot can be restored. Exits with 1 if one cannot."""
    from syncd.store import Store

    with Store(store) as opened:
        result = opened.verify(data)
        if result.ok and not result.sound:
            opened.snapshot()  # raises: a store with nothing in it is not a sound one
    if as_json:
        print_json({"ok": result.ok, **asdict(result)})
    else:
        for number, problem in result.damaged.items():
            say(f"snapshot {number} is damaged: {problem}")
        for name, problem in result.damaged_versions.items():
            say(f"the kept checkpoint {name} is damaged: {problem}")
        if result.sound:
            old = count(result.versions, "older checkpoint version")
            also = f" and {old}" if result.versions else ""
            how = f"{format_size(result.size)} read" if data else "--data also reads every byte"
            whole = f"{count(len(result.sound), 'snapshot')} ({numbers(result.sound)})"
            say(f"sound: {whole}{also}; {how}")
    if result.ok:
        return
    if not result.damaged:
        raise StoreError(
            f"{opened.url} has {count(len(result.damaged_versions), 'damaged old checkpoint')}",
            "every snapshot is sound; `syncd forget` a path to drop all versions of it",
        )
    remedy = "restore the parts that are whole with --path or --exclude"
    if max(result.sound, default=0) > max(result.damaged):
        remedy = "the newest is sound, and `syncd prune` removes old ones"
    elif result.sound:
        remedy = f"restore the newest sound one with --snapshot {result.sound[-1]}"
    raise StoreError(f"{opened.url} has {count(len(result.damaged), 'damaged snapshot')}", remedy)
