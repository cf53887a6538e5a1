"""Makes one rising count of steps that start again, in each epoch or in each slice of a job."""

import dataclasses
import itertools

from syncd.base.paths import is_under, parent_of
from syncd.metrics.readers import Batch, Source, names
from syncd.metrics.readers.epochs import Epochs, count_through
from syncd.metrics.trial_journal import TrialJournal


def through_epochs(batch: Batch, source: Source, trial_journal: TrialJournal) -> Batch:
    name = f"{source.prefix}{names.subject(source.path)}:{batch.step_key}"
    epochs = trial_journal.record.epochs
    records, known = count_through(batch.records, epochs.get(name, Epochs()))
    if known.latest:
        trial_journal.change(epochs={**epochs, name: known})
    return dataclasses.replace(batch, records=records)


def through_slices(batch: Batch, source: Source, trial_journal: TrialJournal) -> Batch:
    """Number a slice's rows on from those of the slices before it, as a resumed run would."""
    folder = parent_of(parent_of(source.path))
    steps = {
        path: bookmark.step
        for path, bookmark in trial_journal.bookmarks.items()
        if bookmark.step is not None and path <= source.path and is_under(path, folder)
    }
    numbers = itertools.count(steps[max(steps)] + 1 if steps else 0)
    records = [
        row if row.step is None else dataclasses.replace(row, step=next(numbers))
        for row in batch.records
    ]
    return dataclasses.replace(batch, records=records)
