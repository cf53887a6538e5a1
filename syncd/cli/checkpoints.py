"""syncd checkpoints"""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from syncd.cli._browsing import TrialOption, fail_with
from syncd.cli._options import READING, JsonOption, StoreArgument
from syncd.cli._terminal import print_json, print_table, say
from syncd.config.units import format_size
from syncd.errors import SyncdError, UsageError

if TYPE_CHECKING:
    from syncd.browsing.checkpoints import Listed
    from syncd.browsing.stores import Stores

PANEL = READING
EXAMPLE = "syncd checkpoints s3://bucket/sweep --sort eval_loss"

log = logging.getLogger(__name__)


def command(
    store: StoreArgument,
    sort: Annotated[
        str | None,
        typer.Option(metavar="METRIC", help="Rank by this key of the logs or the tracker."),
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
    trial: TrialOption = None,
    as_json: JsonOption = False,
) -> None:
    """List every checkpoint that a store can give back, or rank them by a metric.

    Under a prefix it ranks across all stores. It exits with 1 if no checkpoint has a value.
    """
    from syncd.base.paths import is_under, normalize
    from syncd.browsing.checkpoints import is_lower_better, ranked
    from syncd.browsing.stores import Stores

    if lowest is not None and not sort:
        raise UsageError("--lowest and --highest need a metric", "give --sort METRIC")
    lowest = is_lower_better(sort or "") if lowest is None else lowest
    with Stores(store) as stores:
        found, failures = _gather(stores, sort, metrics or ())
    wanted = (item for item in found if is_under(item.trial, normalize(trial or "")))
    listed, url = ranked(wanted, lowest=lowest), stores.top.url
    is_ranked = bool(listed) and listed[0].value is not None
    if not (listed or sort):
        log.warning("%s has no checkpoints", url)
    elif is_ranked and (blanks := sum(item.value is None for item in listed)):
        log.info(
            "%d of %d have no %s logged at a step known to be theirs", blanks, len(listed), sort
        )
    if as_json:
        print_json(listed[:top])
    elif listed:
        _print(listed[:top], sort, url)
        if is_ranked:
            say()
            say(f"{'Lowest' if lowest else 'Highest'} {sort}: {listed[0].url}")
    fail_with(failures)
    if sort and not listed:
        raise SyncdError(f"{url} has no checkpoints to rank", "`syncd status` shows its trials")
    if sort and not is_ranked:
        raise SyncdError(
            f"no checkpoint has {sort} logged at a step known to be its own",
            "have the trainer log it at the steps at which it saves",
        )


def _gather(
    stores: "Stores", metric: str | None, logs: Sequence[str]
) -> "tuple[list[Listed], Sequence[SyncdError]]":
    """Under a prefix, a store may be empty or lack the metric."""
    from syncd.browsing.checkpoints import UnknownMetricError, list_checkpoints
    from syncd.store import Store

    unknown: list[UnknownMetricError] = []

    def of_one(store: Store) -> "list[Listed]":
        if stores.is_prefix and not store.snapshots():
            return []
        try:
            return list_checkpoints(store, metric, logs=logs)
        except UnknownMetricError as error:
            unknown.append(error)
            return list_checkpoints(store)

    found, failures = stores.ask(of_one)
    if unknown and not failures and len(unknown) == sum(map(bool, found.values())):
        raise min(unknown, key=str)
    return [item for of_store in found.values() for item in of_store], failures


def _print(listed: "list[Listed]", metric: str | None, url: str) -> None:
    from syncd.base.paths import join
    from syncd.browsing.stores import short_name

    columns = {
        "TRIAL": [join(short_name(item.store, url), item.trial) or "." for item in listed],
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
