"""`syncd status` for people: a table where it fits, and a paragraph a trial where it does not."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from syncd.base.words import abridged, count
from syncd.cli._terminal import Colour, Line, fitted, format_table, width_of, wrapped
from syncd.config.units import format_age, format_size
from syncd.daemon.reporting.client import StatusView
from syncd.daemon.reporting.report import TrialReport

_HEADER = ("TRIAL", "STATE", "LAST SNAPSHOT", "SAFE CHECKPOINT", "ROWS TO SEND", "RUN")
_COLOURS: dict[str, Colour] = {"waiting": "yellow", "failing": "red"}
_WAITING_SHOWN = 5
_PROBLEMS_SHOWN = 5


def render(view: StatusView, width: int | None = None, height: int | None = None) -> list[str]:
    """With a `height`, what is not safe comes first and the rest is cut."""
    trials = view.trials
    if height:
        trials = tuple(sorted(trials, key=lambda t: (t.state != "failing", t.state == "safe")))
    top, bottom = list(_heading(view, width)), list(_summary(view, width))
    return fitted(top, list(_trials(trials, width)), bottom, width, height)


def _heading(view: StatusView, width: int | None) -> Iterator[Line]:
    def field(name: str, text: str, colour: Colour | None = None) -> Iterator[Line]:
        return ((line, colour) for line in wrapped(text, width, " " * 8, f"{name:8}"))

    is_well = view.daemon.state in ("running", "starting", "stopped")
    yield from field("root", view.root)
    yield from field("daemon", view.daemon.describe(view.state_dir), None if is_well else "red")
    if view.store:
        newest = f"snapshot {view.snapshot}" if view.snapshot else "no snapshot yet"
        yield from field("store", f"{view.store}, {newest}")
    done, total = view.upload
    if done < total:
        yield from field("upload", f"{format_size(done)} of {format_size(total)}")


def _trials(trials: Sequence[TrialReport], width: int | None) -> Iterator[Line]:
    rows = [_cells(trial) for trial in trials]
    # Links are the first to leave the table, since they must not be cut.
    for columns in (len(_HEADER), len(_HEADER) - 1):
        used = [at for at in range(columns) if any(row[at] for row in rows)]
        if not used:
            return
        cells = ([row[at] or "-" for at in used] for row in rows)
        header, *table = format_table([_HEADER[at] for at in used], cells)
        if width is None or max(map(width_of, (header, *table))) <= width:
            yield header, "dim"
            for trial, line in zip(trials, table, strict=True):
                yield line, _COLOURS.get(trial.state)
                yield from _details(trial, width, with_links=columns < len(_HEADER))
            return
    for trial, row in zip(trials, rows, strict=True):
        for line in wrapped(f"{row[0]}: {row[1]}", width, "  ", ""):
            yield line, _COLOURS.get(trial.state)
        for title, cell in zip(_HEADER[2:-1], row[2:-1], strict=True):
            lines = wrapped(f"{title.lower()} {cell}", width, "    ", "  ") if cell else ()
            yield from ((line, None) for line in lines)
        yield from _details(trial, width, with_links=True)


def _cells(trial: TrialReport) -> tuple[str, ...]:
    progress = {run.state for run in trial.runs} - {None, "running"}
    when = format_age(time.time() - (trial.snapshot_time or 0))
    return (
        trial.name or ".",
        f"{trial.state} ({progress.pop()})" if progress else trial.state,
        f"{when} (#{trial.snapshot})" if trial.snapshot else "",
        _within(trial, trial.checkpoint.path) if trial.checkpoint else "",
        f"{sum(run.pending for run in trial.runs):,}" if trial.runs else "",
        " ".join(run.url for run in trial.runs if run.url),
    )


def _details(trial: TrialReport, width: int | None, *, with_links: bool) -> Iterator[Line]:
    shown = trial.waiting[:_WAITING_SHOWN]
    notes = [f"{_within(trial, item.path)} {item.reason}" for item in shown]
    notes = abridged(notes, _WAITING_SHOWN, trial.waiting_count)
    if skipped := max((run.skipped_lines for run in trial.runs), default=0):
        notes.append(f"{count(skipped, 'line')} of its logs could not be read as rows")
    notes += [run.url for run in trial.runs if run.url and with_links]
    for note in dict.fromkeys(notes):
        yield from ((line, None) for line in wrapped(note, width, "    ", "  "))


def _summary(view: StatusView, width: int | None) -> Iterator[Line]:
    notes: list[Line] = [(problem, "red") for problem in view.problems[:_PROBLEMS_SHOWN]]
    if (more := len(view.problems) - _PROBLEMS_SHOWN) > 0:
        notes.append((f"and {more:,} more, which --json lists", "red"))
    notes += [(f"warning: {line}", "yellow") for line in abridged(view.warnings, _PROBLEMS_SHOWN)]
    if view.rests_on_settle_time:
        note = "open files cannot be seen here, so a file counts as whole after the settle time"
        notes.append((note, "yellow"))
    notes.append((_verdict(view), "green" if view.safe else "yellow"))
    for note, colour in notes:
        yield from ((line, colour) for line in wrapped(note, width, "  ", ""))


def _verdict(view: StatusView) -> str:
    if view.safe:
        caveat = f", with {count(len(view.warnings), 'warning')}" if view.warnings else ""
        return f"all is safe: {count(len(view.trials), 'trial')}{caveat}"
    states: Counter[str] = Counter(trial.state for trial in view.trials)
    causes = [f"{count(states[state], 'trial')} {state}" for state in _COLOURS if states[state]]
    if view.problems:
        causes.append(count(len(view.problems), "problem"))
    if (state := view.daemon.state) != "running":
        causes.append(f"the daemon is {state}")
    return f"not all is safe: {', '.join(causes)}"


def _within(trial: TrialReport, path: str) -> str:
    return path.removeprefix(f"{trial.name}/")
