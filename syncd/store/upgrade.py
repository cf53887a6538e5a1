"""Moves a store on to the newest format. No stored byte changes."""

from syncd.store.draft import Draft
from syncd.store.format import VERSION
from syncd.store.history import History
from syncd.store.identity import Identity, replace_identity
from syncd.store.records import Experiment


def upgrade(history: History, experiment: Experiment) -> bool:
    """Tells whether there was anything to do. One that was stopped is finished by the next."""

    def edit(draft: Draft) -> None:
        draft.version = VERSION

    if history.declared_version == VERSION:
        return False
    # The snapshot goes first. An earlier release that is at work reads the head before it commits
    # or prunes, and `format.json` only when it starts.
    if history.refresh().id:
        history.commit("upgrade", edit)
    replace_identity(history.backend, Identity(experiment, VERSION))
    history.declared_version = VERSION
    return True
