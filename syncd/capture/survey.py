"""Sums up a scan for people: what was found, and what was left out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from syncd.base.paths import join
from syncd.base.words import count, listed
from syncd.capture.exclusions import Reason
from syncd.capture.view import TrialView
from syncd.config.units import format_size

_NAMES_SHOWN = 5


def describe_files(views: Iterable[TrialView]) -> str:
    sizes = [stamp.size for view in views for _, stamp in view.files()]
    return f"{count(len(sizes), 'file')}, {format_size(sum(sizes))}"


def describe_left_out(views: Iterable[TrialView]) -> Iterator[str]:
    """A line for each reason."""
    paths: dict[Reason, list[str]] = defaultdict(list)
    for view in views:
        for directory, listing in view.listings.items():
            for name, reason in listing.left_out.items():
                paths[reason].append(join(directory, name))
    for reason, found in sorted(paths.items()):
        yield f"left out ({reason}): {listed(sorted(found), _NAMES_SHOWN)}"
