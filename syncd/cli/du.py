"""syncd du"""

from syncd.cli._options import READING, JsonOption, StoreArgument, with_settings
from syncd.cli._retention import RETENTION, ranker_of, retention_of
from syncd.cli._terminal import print_json, print_table, say
from syncd.config.units import format_size

PANEL = READING
EXAMPLE = "syncd du s3://bucket/sweep --keep 1"

_HEADER = ("TRIAL", "FILES", "SIZE", "LIVE", "RETAINED", "RECLAIMABLE")


@with_settings("du", *RETENTION)
def command(store: StoreArgument, options: dict[str, object], as_json: JsonOption = False) -> None:
    """Show the bytes that each trial takes, and what a prune would give back."""
    from syncd.store import Store
    from syncd.store.usage import measure

    with Store(store) as opened:
        usage = measure(opened, retention_of(options, opened.retention()), ranker_of(opened))
    if as_json:
        print_json(usage)
        return
    figures = [(t.files, t.size, t.live, t.retained, t.reclaimable) for t in usage.trials]
    totals = tuple(sum(row[column] for row in figures) for column in range(len(_HEADER) - 1))
    names = [*(trial.trial or "." for trial in usage.trials), "(all)"]
    rows = (
        (name, f"{files:,}", *map(format_size, sizes))
        for name, (files, *sizes) in zip(names, [*figures, totals], strict=True)
    )
    print_table(_HEADER, rows, right=" ".join(_HEADER[1:]))
    kept, saved = sum(totals[2:4]), sum(trial.saved for trial in usage.trials)
    rest = max(usage.stored - kept - usage.reclaimable, 0)
    say()
    say(
        f"The store holds {format_size(usage.stored)}. "
        f"`syncd prune --now` would free about {format_size(usage.reclaimable)}."
    )
    if rest:
        say(f"Tables, gaps in packs and unfinished uploads take {format_size(rest)}.")
    if saved:
        share = f"{saved / (kept + saved):.0%}"
        say(f"Coding saves {format_size(saved)} ({share}) of what is live and retained.")
