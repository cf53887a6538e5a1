"""Turns a reader's own fault into an error that names the reader."""

from collections.abc import Iterator
from contextlib import contextmanager

from syncd.errors import SyncdError
from syncd.metrics.readers.protocol import Reader


@contextmanager
def naming_the_plugin(reader: Reader) -> Iterator[None]:
    try:
        yield
    except (OSError, SyncdError):
        raise
    except Exception as error:
        name = f"{type(reader).__module__}:{type(reader).__name__}"
        raise SyncdError(
            f"the reader {name} failed: {error!r}", "report this to its authors"
        ) from error
