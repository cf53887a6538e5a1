"""Messages for the person who runs the sweep."""

import contextlib
import logging
from collections.abc import Iterator

# Under Ray's logger, which has a handler whether or not the script has set up logging.
log = logging.getLogger("ray.tune.syncd")


class Once:
    """Warns of each thing once, since a hook runs thousands of times."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("syncd: %s", message)

    @contextlib.contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - an exception in a hook would end the training
            self.warn(f"cannot {doing}: {getattr(error, 'strerror', None) or repr(error)}")
