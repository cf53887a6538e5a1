"""Makes one rising count of a step that starts again in each epoch."""

import dataclasses
import zlib
from collections.abc import Iterable

from msgspec import Struct

from syncd.metrics.readers.axis import counts_rounds, epoch_of
from syncd.metrics.readers.protocol import Record

_MOST_KINDS_OF_ROW = 64


class Epochs(Struct, frozen=True):
    """What a log has shown of its epochs. Reading the same rows again adds nothing to it."""

    stretches: tuple[tuple[int, int, int], ...] = ()
    """From this epoch on, with this many steps before it, each epoch has this many."""

    latest: dict[str, tuple[int, int]] = {}
    """The epoch and the step of the last row of each kind."""


def count_through(records: Iterable[Record], known: Epochs) -> tuple[list[Record], Epochs]:
    """The records with the steps of earlier epochs added. Their values, and so their ids, stay."""
    stretches, latest, counted = list(known.stretches), dict(known.latest), []

    def steps_before(epoch: int) -> int:
        first, before, length = next((s for s in reversed(stretches) if s[0] <= epoch), (0, 0, 0))
        return before + (epoch - first) * length

    for record in records:
        epoch, step = epoch_of(record), record.step
        if epoch is None or step is None or counts_rounds(record.step_key or ""):
            counted.append(record)
            continue
        # Only rows with the same keys are compared: evaluations count their own batches.
        kind = str(zlib.crc32(ascii(sorted(record.values)).encode()))
        last_epoch, last_step = latest.get(kind, (epoch, step))
        if epoch > last_epoch and step < last_step:
            length = last_step + (step == 0)
            reached = steps_before(last_epoch) + length
            if steps_before(epoch) < reached and (not stretches or epoch >= stretches[-1][0]):
                stretches.append((epoch, reached, length))
        if kind in latest or len(latest) < _MOST_KINDS_OF_ROW:
            latest[kind] = (epoch, step)
        before = steps_before(epoch)
        counted.append(dataclasses.replace(record, step=step + before) if before else record)
    return counted, Epochs(tuple(stretches), latest)
