"""syncd prune"""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from syncd.base.words import count
from syncd.cli._browsing import numbers
from syncd.cli._options import CARING, JsonOption, with_settings
from syncd.cli._retention import RETENTION, ranker_of, retention_of
from syncd.cli._terminal import print_json, say
from syncd.config.units import format_size
from syncd.errors import StoreError, SyncdError

if TYPE_CHECKING:
    from syncd.store import PruneResult, Store

PANEL = CARING
EXAMPLE = "syncd prune s3://bucket/sweep --now --dry-run"

log = logging.getLogger(__name__)

_REASONS = {
    "recent": "recent",
    "checkpoint": "for their checkpoints; see --keep-checkpoints",
    "best": "for the best checkpoints; see --keep-best",
    "unranked": "for checkpoints that --keep-best cannot rank",
    "takeover": "the last before a takeover that did not restore",
    "pinned": "pinned",
}


@with_settings("prune", *RETENTION)
def command(
    store: Annotated[
        str, typer.Argument(metavar="STORE", help="A store, or a prefix that holds many.")
    ],
    options: dict[str, object],
    now: Annotated[
        bool, typer.Option("--now", help="Free the bytes at once. A running restore may fail.")
    ] = False,
    remember: Annotated[
        bool, typer.Option("--remember", help="Have later prunes go by these options too.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove old snapshots and free their bytes. Safe beside writers and readers."""
    from syncd.store import NoSnapshotError, Retention, Store
    from syncd.store.finding import stores_under

    def prune(opened: "Store", *, is_one_of_many: bool) -> "PruneResult":
        remembered = opened.retention()
        retention = retention_of(options, remembered, yields=is_one_of_many)
        lasting = retention if remember else replace(remembered, keep_best=retention.keep_best)
        if lasting != remembered and not dry_run:
            opened.remember(lasting)
        result = opened.prune(retention, dry_run, now=now, rank=ranker_of(opened))
        if result.warning:
            log.warning("%s: %s", opened.url, result.warning)
        return result

    retention_of(options, Retention())  # a wrong setting is told once, and first
    with Store(store) as opened:
        if opened.experiment():
            result = prune(opened, is_one_of_many=False)
            print_json(result) if as_json else _tell(result, dry_run=dry_run)
            return
        if not (urls := stores_under(store)):
            raise NoSnapshotError(
                f"{opened.url} has no snapshots, and no store is below it",
                "check the URL, or fill it with `syncd watch`",
            )
    results, errors = dict[str, "PruneResult"](), dict[str, str]()
    for url in urls:
        with Store(url) as each:
            try:
                results[each.url] = result = prune(each, is_one_of_many=True)
            except SyncdError as error:  # one store must not leave all after it to grow
                log.error("%s", error)
                errors[each.url] = str(error)
                continue
        if not as_json:
            say(f"{each.url}: {_bytes_of(result, dry_run=dry_run)}")
    if as_json:
        print_json({"stores": results, "errors": errors})
    if errors:
        problem = f"{len(errors)} of {count(len(urls), 'store')} could not be pruned"
        raise StoreError(problem, "see the errors above")


def _tell(result: "PruneResult", *, dry_run: bool) -> None:
    remove, keep, repack = (
        ("would remove", "would keep", "would repack")
        if dry_run
        else ("removed", "kept", "repacked")
    )
    which = f": {numbers(result.removed)}" if result.removed else ""
    say(f"{remove} {count(len(result.removed), 'snapshot')}{which}")
    if result.dropped:
        say(f"{remove} {count(result.dropped, 'old checkpoint version')}")
    for reason in dict.fromkeys(result.kept.values()):
        kept = [number for number, why in result.kept.items() if why == reason]
        say(f"{keep} {numbers(kept)} ({_REASONS.get(reason, reason)})")
    if result.versions:
        versions = count(result.versions, "checkpoint version")
        say(f"{keep} {versions} of pruned snapshots; see `syncd checkpoints`")
    if result.repacked:
        say(f"{repack} {count(result.repacked, 'partly dead pack')}")
    say(_bytes_of(result, dry_run=dry_run))


def _bytes_of(result: "PruneResult", *, dry_run: bool) -> str:
    free, leave = ("would free", "would leave") if dry_run else ("freed", "left")
    line = f"{free} {format_size(result.freed)} and {leave} {format_size(result.stored)}"
    if not result.waiting:
        return line
    return (
        f"{line}; a prune an hour later frees {format_size(result.waiting)} "
        "that readers may still use, and --now does not wait"
    )
