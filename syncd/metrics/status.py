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
        error=route.error or sender.refusal,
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
    cause = f": {route.error}" if route.error else ""
    if sender.displaced:
        cause = ": another node sends to it now"
    if sender.cursor.pending:
        problems.append(f"{sender} lacks {_rows(sender.cursor.pending)}{cause}")
    elif not route.idle_at and not sender.displaced:
        problems.append(f"{sender} may lack the trial's latest config, state or checkpoint{cause}")
    return problems


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"
