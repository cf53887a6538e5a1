"""Finds the checkpoints that pointers name: `latest`, Ray's state, a link called `last.ckpt`."""

from collections.abc import Iterator, Mapping

from syncd.capture.capturer import Capture
from syncd.capture.kind import without_numbers
from syncd.capture.recognition import Kinds, resolve_beside
from syncd.capture.root import ancestors, join, name_of, parent_of
from syncd.capture.view import Item, Role, TrialView
from syncd.capture.writers import NotReadyError
from syncd.snapshotter.stored import Stored
from syncd.store import Directory, Entry, Link

_LARGEST_POINTER = 256 << 20


class Pointers:
    def __init__(self, kinds: Kinds) -> None:
        self._kinds = kinds
        self._stored: dict[str, tuple[str, list[str]]] = {}

    def named_by(self, item: Item, capture: Capture, views: Mapping[str, TrialView]) -> list[str]:
        """What a local pointer or link needs to be committed with."""
        if item.role is Role.LINK:
            target = resolve_beside(item.path, capture.links[item.path])
            return [target] if target and _is_in_a_series(target, views) else []
        (file,) = capture.files
        if file.size > _LARGEST_POINTER:
            return []
        named = self._kinds.pointed_to(item.kind, item.path, file.read(0, file.size))
        if named is None:
            raise NotReadyError("is not whole")
        return named

    def remember(self, path: str, entry: Entry, named: list[str]) -> None:
        """Spare the request that would read our own pointer back."""
        self._stored[path] = entry.version, named

    def named_by_stored(self, path: str, entry: Entry | None, stored: Stored) -> list[str]:
        if entry is None or isinstance(entry, Directory):
            return []
        if isinstance(entry, Link):
            return [target] if (target := resolve_beside(path, entry.target)) else []
        kind = self._kinds.of_pointer(name_of(path))
        if kind is None or entry.size > _LARGEST_POINTER:
            return []
        if self._stored.get(path, ("",))[0] != entry.version:
            self.remember(path, entry, self._kinds.pointed_to(kind, path, stored.read(path)) or [])
        return self._stored[path][1]

    def stored_in(self, directory: str, stored: Stored) -> Iterator[tuple[str, list[str]]]:
        """Each stored pointer directly in a directory, with what it names."""
        for name, entry in stored.children(directory).items():
            if named := self.named_by_stored(join(directory, name), entry, stored):
                yield join(directory, name), named


def _is_in_a_series(path: str, views: Mapping[str, TrialView]) -> bool:
    """By series and not by name, since a link can be newer than the scan."""
    view = next((views[above] for above in ancestors(path) if above in views), None)
    claims = view.claims.get(parent_of(path), {}) if view else {}
    series = without_numbers(name_of(path))
    return any(
        claim.role is Role.CHECKPOINT and without_numbers(name) == series
        for name, claim in claims.items()
    )
