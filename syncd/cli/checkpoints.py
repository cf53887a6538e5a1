"""syncd checkpoints"""

import logging
from typing import TYPE_CHECKING, Annotated

import typer

from syncd.cli._options import READING, JsonOption, StoreArgument
from syncd.cli._terminal import print_json, print_table, say
from syncd.config.units import format_size
from syncd.errors import UsageError

if TYPE_CHECKING:
    from syncd.browsing.checkpoints import Listed

PANEL = READING
EXAMPLE = "syncd checkpoints s3://bucket/sweep --sort eval_loss"

log = logging.getLogger(__name__)


def command(
    store: StoreArgument,
    sort: Annotated[
        str | None, typer.Option(metavar="METRIC", help="Rank by this metric, the best first.")
    ] = None,
    lowest: Annotated[
        bool | None,
        typer.Option(
            "--lowest/--highest",
            help="Which is best. Default: lowest for losses and errors, else highest.",
            show_default=False,
        ),
    ] = None,
    top: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the first N.")] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="The files that hold metrics. Can be repeated."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List every checkpoint that a store can give back, or rank them by a metric."""
    from syncd.browsing.checkpoints import is_lower_better, list_checkpoints
    from syncd.store import Store

    if lowest is not None and not sort:
        raise UsageError("--lowest and --highest need a metric", "give --sort METRIC")
    lowest = is_lower_better(sort or "") if lowest is None else lowest
    with Store(store) as opened:
        listed = list_checkpoints(opened, sort, lowest=lowest, logs=metrics or ())
    if not listed:
        log.warning("%s has no checkpoints", opened.url)
    elif sort and (blanks := sum(item.value is None for item in listed)):
        log.info(
            "%d of %d have no %s logged at a step known to be theirs", blanks, len(listed), sort
        )
    if as_json:
        print_json(listed[:top])
    elif listed:
        _print(listed[:top], sort)
        if listed[0].value is not None:
            say()
            say(f"{'Lowest' if lowest else 'Highest'} {sort}: {listed[0].url}")


def _print(listed: "list[Listed]", metric: str | None) -> None:
    columns = {
        "TRIAL": [item.trial or "." for item in listed],
        "CHECKPOINT": [item.path[len(item.trial) :].lstrip("/") or "." for item in listed],
        "STEP": ["" if item.step is None else str(item.step) for item in listed],
    }
    if metric:
        columns[metric] = ["" if item.value is None else f"{item.value:.6g}" for item in listed]
    columns["SIZE"] = [format_size(item.size) for item in listed]
    columns["SNAPSHOT"] = ["newest" if item.current else str(item.snapshot) for item in listed]
    if any(item.runs for item in listed):
        columns["RUN"] = [" ".join(item.runs) for item in listed]
    if not metric:
        columns["URL"] = [item.url for item in listed]
    print_table([*columns], zip(*columns.values(), strict=True), right=f"STEP SIZE {metric}")
