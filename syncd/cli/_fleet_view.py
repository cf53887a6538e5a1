"""`syncd status STORE` for people: a table where it fits, else a paragraph a trial."""

import sys
from collections.abc import Iterator, Sequence

from syncd.base.paths import join
from syncd.base.words import count
from syncd.browsing.fleet import FleetTrial, FleetView
from syncd.browsing.stores import short_name
from syncd.cli._terminal import Colour, Line, fitted, format_table, width_of, wrapped
from syncd.config.units import format_age, format_size

_HEADER = ("TRIAL", "STATE", "NODE", "STEP", "LOGGED", "STORED CHECKPOINT", "AT RISK")
_COLOURS: dict[str, Colour] = {"silent": "red", "failed": "red", "hung": "yellow"}
_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.,-~=*#"
_UNKNOWN = "unknown: no daemon has said whether the trial runs, or how it ended"


def render(view: FleetView, width: int | None = None, height: int | None = None) -> list[str]:
    """With a `height`, the trials that do not fit are cut."""
    newest = view.stores.get(view.url)
    held = f"snapshot {newest}" if newest else "no snapshot yet"
    held = held if [*view.stores] == [view.url] else count(len(view.stores), "store")
    top = [*_lines(f"{view.url}, {held}", width)]
    return fitted(top, [*_trials(view, width)], [*_summary(view, width)], width, height)


def _trials(view: FleetView, width: int | None) -> Iterator[Line]:
    if not (trials := view.trials):
        return
    metrics = {trial.metric for trial in trials} - {None}
    is_shared = len(metrics) == 1
    rows = [(_name(t, view), *_cells(t), _curve(t, with_name=not is_shared)) for t in trials]
    titles = (*_HEADER, str(metrics.pop()) if is_shared else "CURVE")
    used = [at for at in range(len(titles)) if any(row[at] for row in rows)]
    cells = ([row[at] or "-" for at in used] for row in rows)
    header, *table = format_table([titles[at] for at in used], cells, right="STEP")
    if width is None or max(map(width_of, (header, *table))) <= width:
        yield header, "dim"
        for trial, line in zip(trials, table, strict=True):
            yield line, _colour(trial)
            yield from _lines(_why(trial), width, first="  ")
        return
    for trial, (name, state, node, step, age, saved, risk, _) in zip(trials, rows, strict=True):
        yield from _lines(f"{name}{f' on {node}' if node else ''}: {state}", width, _colour(trial))
        progress = f"step {step}, {age}" if step else ""
        for line in (
            _why(trial),
            "  ".join(filter(None, (progress, _curve(trial, with_name=True)))),
            f"stored {saved or 'no checkpoint'}; at risk: {risk}",
        ):
            yield from _lines(line, width, first="  ")


def _name(trial: FleetTrial, view: FleetView) -> str:
    return join(short_name(trial.store, view.url), trial.name) or "."


def _cells(trial: FleetTrial) -> tuple[str, ...]:
    return (
        "running, hung?" if trial.hung else trial.state,
        trial.node or "",
        "" if trial.step is None else f"{trial.step:,}",
        "" if trial.step_age is None else format_age(trial.step_age),
        trial.checkpoint.path.removeprefix(f"{trial.name}/") if trial.checkpoint else "",
        _at_risk(trial),
    )


def _at_risk(trial: FleetTrial) -> str:
    """A plus marks what is only the least: the node may be ahead of the store."""
    risk = trial.at_risk
    more = "" if risk.is_all else "+"
    if trial.has_left_files:
        return f"{format_size(risk.waiting_size)} not stored"
    if trial.state == "finished":
        return "nothing" if risk.is_all else "unknown"
    if risk.steps is not None:
        return f"{risk.steps:,}{more} step{'' if risk.steps == 1 and risk.is_all else 's'}"
    if risk.seconds is not None:
        return _span(risk.seconds).replace(" ", f"{more} ")
    return "unknown" if trial.checkpoint else "all"


def _why(trial: FleetTrial) -> str:
    beat = trial.heartbeat_age or 0
    if trial.state == "silent":
        return f"no heartbeat for {_span(beat)}: the node or its link is down"
    if trial.hung:
        return f"heartbeat {format_age(beat)}, but no new row for {_span(trial.idle or 0)}"
    return ""


def _curve(trial: FleetTrial, *, with_name: bool) -> str:
    if not trial.curve:
        return ""
    last = "nan" if trial.curve[-1] is None else f"{trial.curve[-1]:.4g}"
    line = f"{_bars(trial.curve)} {last}"
    return f"{line} {trial.metric}" if with_name else line


def _bars(curve: Sequence[float | None]) -> str:
    bars = _BARS if (sys.stdout.encoding or "").lower().startswith("utf") else _PLAIN_BARS
    # Halves, since the distance of two floats may be no float.
    halves = [None if value is None else value / 2 for value in curve]
    known = [value for value in halves if value is not None]
    low, high = min(known, default=0), max(known, default=0)
    return "".join(
        "!" if value is None else bars[round((value - low) / (high - low or 1) * (len(bars) - 1))]
        for value in halves
    )


def _summary(view: FleetView, width: int | None) -> Iterator[Line]:
    for problem in view.problems:
        yield from _lines(problem, width, "red")
    total = sum(view.counts.values())
    if more := total - len(view.trials):
        yield from _lines(f"and {more:,} more, which --top {total} shows", width, "dim")
    if any(trial.state == "unknown" for trial in view.trials):
        yield from _lines(_UNKNOWN, width, "dim")
    states = ", ".join(f"{number:,} {state}" for state, number in view.counts.items())
    yield from _lines(f"{count(total, 'trial')}{': ' * bool(states)}{states}", width)


def _colour(trial: FleetTrial) -> Colour | None:
    return "red" if trial.has_left_files else _COLOURS.get(trial.condition)


def _span(seconds: float) -> str:
    return format_age(seconds).removesuffix(" ago")


def _lines(
    text: str, width: int | None, colour: Colour | None = None, first: str = ""
) -> Iterator[Line]:
    return ((line, colour) for line in wrapped(text, width, f"{first}  ", first))
