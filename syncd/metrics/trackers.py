"""Turns tracker URLs into trackers."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import unquote

from syncd.base import registry
from syncd.base.words import closest
from syncd.errors import SyncdError, UsageError
from syncd.metrics.identity import digest
from syncd.metrics.protocol import Checkpoint, Registration, Tracker, TrackerUrl


def create_trackers(urls: Sequence[str], state_dir: Path) -> list[Tracker]:
    """One tracker for each place that the URLs name. Touches neither network nor disk."""
    trackers: dict[str, Tracker] = {}
    for url in urls:
        parsed = _parse(url)
        directory = state_dir / f"{parsed.scheme}-{digest(url)[:8]}"
        try:
            tracker = registry.load("syncd.trackers", parsed.scheme)(parsed, directory)
        except SyncdError:
            raise
        except Exception as error:
            raise UsageError(
                f"the tracker {parsed.scheme!r} failed on {url}: {error!r}",
                "report this to its authors",
            ) from error
        trackers.setdefault(tracker.location, tracker)
    return list(trackers.values())


def check_tracker(url: str) -> str:
    """Raise a `SyncdError` unless the tracker accepts our credentials. Returns its location."""
    with _briefly(url) as tracker:
        tracker.check()
        return tracker.location


def trainer_environment(urls: Sequence[str], key: str, name: str) -> dict[str, str]:
    """Variables that lead a trainer's own logging to the run with this key, creating the run."""
    variables: dict[str, str] = {}
    for url in urls:
        with _briefly(url) as tracker:
            variables |= tracker.environment(tracker.open(key, name).id)
    return variables


@contextmanager
def registry_of(url: str) -> Iterator[Callable[[Checkpoint, str, Sequence[str]], Registration]]:
    """The `register` method of a tracker that has one, and that accepts our credentials."""
    with _briefly(url) as tracker:
        if not (register := getattr(tracker, "register", None)):
            raise UsageError(f"{tracker.location} keeps no models", "give wandb:// or mlflow://")
        tracker.check()
        yield register


@contextmanager
def _briefly(url: str) -> Iterator[Tracker]:
    with tempfile.TemporaryDirectory(prefix="syncd-", ignore_cleanup_errors=True) as directory:
        (tracker,) = create_trackers([url], Path(directory))
        with closing(tracker):
            yield tracker


def _parse(url: str) -> TrackerUrl:
    scheme, separator, rest = url.partition("://")
    known = registry.names("syncd.trackers")
    if not separator or scheme not in known:
        guess = closest(scheme.partition(":")[0].lower(), known, 0.6)
        raise UsageError(
            f"{url} is not the URL of a tracker",
            f"did you mean {guess}://{rest or '...'}?"
            if guess
            else f"start it with {' or '.join(f'{name}://' for name in known)}",
        )
    # Not urllib's parser: it takes "+" for a space, which breaks postgresql+psycopg://.
    path, _, query = rest.partition("?")
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    return TrackerUrl(scheme, unquote(path), {unquote(k): unquote(v) for k, _, v in pairs})
