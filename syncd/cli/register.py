"""syncd register"""

import logging
from typing import Annotated

import typer

from syncd.cli._options import CARING
from syncd.cli._terminal import say
from syncd.errors import UsageError

PANEL = CARING
EXAMPLE = (
    "syncd register syncd://@14/checkpoint-200::s3://bucket/bert --track mlflow://bert --name bert"
)

log = logging.getLogger(__name__)


def command(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="A checkpoint, as `syncd checkpoints` prints it.")
    ],
    track: Annotated[
        str, typer.Option(metavar="URL", help="wandb://ENTITY/PROJECT or mlflow://EXPERIMENT.")
    ],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The model's name.")],
) -> None:
    """Pin a checkpoint, and make it a version of a model in a tracker."""
    from syncd.base.paths import ancestors
    from syncd.base.redaction import redact
    from syncd.browsing.urls import parse_url
    from syncd.metrics import Checkpoint
    from syncd.metrics.trackers import registry_of
    from syncd.store import Store
    from syncd.store.filesystem import url_of
    from syncd.store.remains import Remains

    address = parse_url(url)
    path = address.path
    with Store(address.store) as store:
        snapshot = store.what_is_left(address.snapshot)
        if not path or not snapshot.lookup(path):
            raise UsageError(
                f"snapshot {snapshot.id} has no {path}" if path else f"{url} names no checkpoint",
                f"give a URL that `syncd checkpoints {store.url}` prints",
            )
        # The links to runs may have been stored after the checkpoint was.
        holders = (store.snapshot(), snapshot)
        trials = [t for above in ancestors(path) for s in holders if (t := s.trial(above))]
        runs = [link for t in trials for note, link in t.notes.items() if note.startswith("run ")]
        step = next((t.checkpoints[path].step for t in trials[::-1] if path in t.checkpoints), None)
        with registry_of(track) as register:
            pin = store.pin_checkpoints if isinstance(snapshot, Remains) else store.pin
            pin(snapshot.id)  # first, so that no version ever names what is gone
            log.info("pinned snapshot %d", snapshot.id)
            lasting = Checkpoint(path, redact(url_of(store, path, snapshot.id)), step)
            registered = register(lasting, name, [*dict.fromkeys(runs)])
    if registered.run:
        log.info("linked to %s", registered.run)
    else:
        log.warning("the trial has no run in this tracker, so the version is linked to none")
    say(registered.name)
