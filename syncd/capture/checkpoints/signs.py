"""Signs of an unfinished save, in it or beside it."""

import re
import stat
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from syncd.base.paths import join, name_of, parent_of
from syncd.capture.checkpoints import names
from syncd.capture.exclusions import Reason
from syncd.capture.root import Listing, Root
from syncd.capture.view import Item
from syncd.capture.writers import Writers

_NO_TRAINERS = re.compile(r".*\.swp|.*~|\.nfs.*|\.fuse_hidden.*|.*-shm|\.syncd-.*")
_TEMPORARY_ENDING = re.compile(r"[._](te?mp|part).*$")


@dataclass(frozen=True)
class Signs:
    root: Root
    writers: Writers

    def of(self, item: Item, listings: Mapping[str, Listing], marked_ns: int) -> Iterator[str]:
        """Each worded to follow the save's name. Its user has marked it whole at `marked_ns`."""
        # A temporary file that is older than the whole save was left by an earlier one.
        times = (stamp.mtime_ns for stamp in item.stamps.values() if stat.S_ISREG(stamp.mode))
        since_ns = max(min(times), marked_ns)
        inside = [
            join(directory, name)
            for directory in item.stamps.keys() & listings.keys()
            for name in _temporary(listings[directory])
        ]
        for path in sorted([*inside, *self._beside(item, listings[parent_of(item.path)])]):
            if names.OF_A_SIGN.search(name := name_of(path)):
                yield f"is marked as unfinished by {name}"
            elif (stamp := self.root.stamp(path)) and (
                stamp.mtime_ns >= since_ns or self.writers.is_written(self.root, path)
            ):
                yield f"still has the temporary file {name}"

    def _beside(self, item: Item, listing: Listing) -> Iterator[str]:
        name = name_of(item.path)
        own = {name_of(path) for path in item.tops}
        for other in _temporary(listing):
            if (subject := names.OF_A_SIGN.sub("", other)) != other:
                is_about_it = subject.lstrip(".") in {name, name.rpartition(".")[0] or name}
            else:
                # The next version of a file says nothing against this one. A new sibling does.
                subject = _TEMPORARY_ENDING.sub("", other).lstrip(".")
                has_its_step = item.step is not None and names.step_in(subject) == item.step
                is_about_it = has_its_step and not item.is_directory and subject not in own
            if is_about_it:
                yield join(parent_of(item.path), other)


def lacking_shards(files: Collection[str]) -> Iterator[str]:
    """Names such as `model-00001-of-00004.bin` say how many files there are to be."""
    shards = Counter(filter(None, map(names.shard_in, files)))
    for (prefix, total, needs_an_index), found in sorted(shards.items()):
        if found < total:
            yield f"has {found} of the {total} shards of {prefix}"
        elif needs_an_index and f"{prefix}.index" not in files:
            yield f"has no {prefix}.index"


def _temporary(listing: Listing) -> Iterator[str]:
    found = (name for name, reason in listing.left_out.items() if reason is Reason.TEMPORARY)
    return (name for name in found if not _NO_TRAINERS.fullmatch(name))
