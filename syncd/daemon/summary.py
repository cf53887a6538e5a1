"""A daemon's last words: exactly what was left, and the verdict."""

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from syncd.status import Status

log = logging.getLogger(__name__)


def sum_up(status: "Status") -> None:
    for line in status.left():
        log.warning("%s", line)
    log.info("%s", status.verdict)
