"""syncd upgrade"""

from syncd.cli._options import CARING, StoreArgument
from syncd.cli._terminal import say

PANEL = CARING
EXAMPLE = "syncd upgrade s3://bucket/sweep"


def command(store: StoreArgument) -> None:
    """Move a store on to the newest format, which earlier releases cannot use."""
    from syncd.store import Store

    with Store(store) as opened:
        verb = "now has" if opened.upgrade() else "already has"
        say(f"{opened.url} {verb} format {opened.format_version()}")
