"""`retention.json`, by which a prune with no settings keeps what the store's jobs asked for."""

from dataclasses import replace

from syncd.errors import UsageError
from syncd.store.errors import DamageError
from syncd.store.format import decode_record, encode_record
from syncd.store.history import History
from syncd.store.retention import NO_BEST, RECENT, Retention

_NAME = "retention.json"


def remembered(history: History) -> Retention:
    try:
        return decode_record(history.backend.read(_NAME), Retention)
    except FileNotFoundError:
        return Retention()
    except (DamageError, UsageError) as error:
        raise DamageError(
            f"{history.url}/{_NAME} is damaged, so what to keep is not known",
            "delete it, and give the --keep options again",
        ) from error


def remember(history: History, retention: Retention) -> None:
    if (new := _over(old := remembered(history), retention)) != old:
        history.backend.write(_NAME, encode_record(new) + b"\n")


def in_force(history: History, given: Retention | None) -> Retention:
    old = remembered(history)
    retention = _over(old, given or old)
    if retention.keep == "auto" and history.version < 2:
        return replace(retention, keep=RECENT)
    return retention


def with_defaults_from(old: Retention, new: Retention) -> Retention:
    """Where `new` has the default and `old` keeps more, `old` holds."""
    default = Retention()
    if new.keep == default.keep and old.keep != "auto" and (old.keep or RECENT) >= RECENT:
        new = replace(new, keep=old.keep)
    if new.keep_within is None and old.keep_within:
        new = replace(new, keep_within=old.keep_within)
    if new.keep_checkpoints == default.keep_checkpoints < old.keep_checkpoints:
        new = replace(new, keep_checkpoints=old.keep_checkpoints)
    return new


def _over(old: Retention, new: Retention) -> Retention:
    """A best checkpoint cannot be had again, so it is not given up for want of a flag."""
    metric = new.keep_best or old.keep_best
    return replace(new, keep_best=None if metric == NO_BEST else metric)
