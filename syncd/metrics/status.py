"""What the pipeline tells about itself."""

from msgspec import Struct

from syncd.metrics.delivery import Route
from syncd.status import RunStatus


class RunPlan(Struct, frozen=True):
    """A run that a trial would feed."""

    tracker: str
    name: str

    key: str | None
    """None while the experiment is not known."""

    files: tuple[str, ...]


def status_of(route: Route) -> RunStatus:
    sender = route.sender
    record, pending, refused = (
        sender.trial_journal.record,
        sender.cursor.pending,
        sender.cursor.refused,
    )
    return RunStatus(
        tracker=sender.tracker.location,
        url=sender.cursor.saved.url or None,
        delivered=max(0, record.rows - record.dropped - pending - refused),
        pending=pending,
        refused=refused,
        skipped_lines=record.skipped,
        displaced=sender.displaced,
        error=_delay(route) or sender.refusal or _set_aside(sender.set_aside),
        first_step=record.first_step,
        last_step=record.last_step,
        state=record.state,
    )


def problems_of(route: Route) -> list[str]:
    sender, problems = route.sender, []
    if sender.cursor.refused:
        problems.append(
            f"{sender} refused {_rows(sender.cursor.refused)}, last at {sender.refusal}"
        )
    if refused := _set_aside(sender.set_aside):
        problems.append(f"{sender} {refused}")
    cause = f": {delay}" if (delay := _delay(route)) else ""
    if sender.displaced:
        cause = ": another node sends to it now"
    if sender.cursor.pending:
        problems.append(f"{sender} lacks {_rows(sender.cursor.pending)}{cause}")
    elif not route.idle_at and not sender.displaced:
        problems.append(f"{sender} may lack the trial's latest config, state or checkpoint{cause}")
    return problems


def _delay(route: Route) -> str | None:
    return route.error or (route.sender.unsettled if route.sender.cursor.pending else None)


def _set_aside(causes: dict[str, str]) -> str | None:
    if not causes:
        return None
    part, cause = next(iter(causes.items()))
    more = f" and {len(causes) - 1} more" if len(causes) > 1 else ""
    return f"refused {part}{more}: {cause}"


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"
