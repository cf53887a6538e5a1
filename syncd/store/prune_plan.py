"""What a prune is to do. Making a plan only reads."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from syncd.base.parallel import run_all
from syncd.store import format as layout
from syncd.store import kept, trash
from syncd.store.backends import Backend, Listed
from syncd.store.errors import DamageError, NoSnapshotError
from syncd.store.history import History, object_name
from syncd.store.records import OldVersion
from syncd.store.retention import HOUR, RECENT, Retention, Stay, snapshots_to_keep, versions_to_keep
from syncd.store.scores import Scores
from syncd.store.snapshot import Snapshot

_READERS_NEED = HOUR
_WRITERS_NEED = 24 * HOUR
_MOSTLY_DEAD = 0.3  # live share of a pack
_SLACK = 0.05  # of what is kept: for new snapshots to stay whole, and again for dead bytes


def pins(backend: Backend) -> set[int]:
    return {n for item in backend.list("pins") if (n := layout.snapshot_number(item.name))}


def pin_name(number: int) -> str:
    return f"pins/{layout.snapshot_name(number)}"


class Plan:
    """If it `needs_a_commit`, it foretells what follows that commit, and must not be carried out.

    One that is `final` needs none. It keeps each wanted version where that is now.
    """

    def __init__(
        self,
        history: History,
        retention: Retention,
        scores: Scores,
        lists: list[Listed],
        now: float,
        *,
        at_once: bool,
        final: bool = False,
        dropped_packs: Collection[bytes] = (),
    ) -> None:
        self._history, self._retention, self._now = history, retention, now
        self._is_auto = retention.keep == "auto"
        self.head, self.listed = head, listed = history.survey()
        if listed and max(listed) != head.id:
            history.read(max(listed))  # raises: what a damaged head needs is not known
        self.pins = pins(history.backend)

        self.stays: dict[int, Stay] = {}
        """The snapshots that stay."""

        self.versions: dict[OldVersion, Snapshot] = {}
        """The files of the old versions that stay for their own sake."""

        self.dropped: dict[OldVersion, Snapshot] = {}
        self.wanted: dict[OldVersion, Stay] = {}
        self._to_move: list[OldVersion] = []
        self._newest_unwanted = 0
        self._choose(scores, final=final)

        listing = history.backend.list("packs")
        self.stored = trash.stored_packs(listing)
        self.abandoned = [item.name for item in listing if item.name.startswith(".tmp-")]
        if missing := head.packs() - self.stored.keys():
            self._refuse_unless_pruned(missing)
        self._usage = Counter(head.pack_usage())
        for extent in {e for files in self.versions.values() for e in kept.extents_of(files)}:
            self._usage[extent.pack] += extent.length
        self.needed = head.packs() | self._usage.keys()
        self.dropped_packs = {e.pack for f in self.dropped.values() for e in kept.extents_of(f)}
        self.released = {*dropped_packs, *self.dropped_packs}
        self._lasting: set[bytes] = set()
        self._weigh_the_snapshots()
        self.removed = [number for number in listed if number not in self.stays]

        self._due = [stay.until for stay in (*self.stays.values(), *self.wanted.values())]
        self._sort_the_unneeded(lists)
        self.to_repack: dict[bytes, int] = {}
        """With the bytes that are to be copied."""

        if retention.keep is not None:  # or the old packs would stay as well
            self._choose_packs_to_repack(at_once=at_once)

    @property
    def needs_a_commit(self) -> bool:
        is_left_behind = any(version.last not in self.stays for version in self._to_move)
        return bool(is_left_behind or self.dropped or self.to_repack)

    @property
    def due_in(self) -> float | None:
        """Seconds until time alone gives a prune something to do."""
        due = min([*self._due, self._ripe_at if self.waiting - self.to_delete else math.inf])
        return max(due - self._now, 0) if self._now and due < math.inf else None

    def size_of(self, packs: Iterable[bytes]) -> int:
        return sum(self.stored[pack].size for pack in packs if pack in self.stored)

    def _choose(self, scores: Scores, *, final: bool) -> None:
        head, listed, retention = self.head, self.listed, self._retention
        chain = {number: summary for number, summary in head.chain().items() if number in listed}
        times, trials = {number: item.time for number, item in listed.items()}, head.trials()
        in_rows = {kept.key_of(version): version for version in kept.versions(head)}
        in_snapshots = {kept.key_of(version): version for version in kept.retired_in(chain, times)}
        old = scores.added_to([*(in_snapshots | in_rows).values()])
        # Rows also tell which later numbers held a version, so "auto" makes them for any pin.
        pinned = self.pins if self._is_auto else self.pins - chain.keys()
        self.wanted = versions_to_keep(retention, old, trials, pinned, scores.of, self._now)
        self.stays = snapshots_to_keep(retention, chain, times, trials, self.pins, self._now)
        self._newest_unwanted = max((v.last for v in old if v not in self.wanted), default=0)

        for version in old:
            stay = self.wanted.get(version)
            if kept.key_of(version) in in_rows:
                place = self.versions if stay or final else self.dropped
                place[version] = kept.files_of(head, version)
            elif not stay or stay.reason == "recent":  # then so is its snapshot
                continue
            elif self._is_auto and not final:
                self._to_move.append(version)
            elif self.stays.get(version.last, Stay("recent")).reason == "recent":
                self.stays[version.last] = stay
        self._cut_out(sorted(self._to_move, key=lambda version: version.last))

    def _cut_out(self, versions: list[OldVersion]) -> None:
        number, cutter = 0, None
        for version in versions:
            if version.last != number:
                holder = self._read(number := version.last, is_needed=True)
                cutter = holder and kept.Cutter(holder)
            if cutter:
                self.versions[version] = cutter.cut(version.path)
        self._to_move = [version for version in versions if version in self.versions]

    def _weigh_the_snapshots(self) -> None:
        """With "auto", the newest stay whole as far back as that costs next to nothing."""
        numbers = sorted(self.listed, reverse=True)
        oldest = max(self.head.id - RECENT, self._newest_unwanted) + 1
        spare = max(_SLACK * self.size_of(self.needed), self._history.limits.chunk_size // 8)
        for number, packs in self._packs_by_snapshot(numbers):
            if packs is None:
                self.stays.pop(number, None)
                continue
            if self._is_auto and number >= oldest and self._is_next_in_line(number):
                spare -= self.size_of(packs - self.needed)
                self.stays |= {number: Stay("recent")} if spare >= 0 else {}
            if not (stay := self.stays.get(number)):
                self.released |= packs
                continue
            self.needed |= packs
            self._lasting |= packs if stay.reason != "recent" and number != self.head.id else set()

    def _is_next_in_line(self, number: int) -> bool:
        """A number that is not on the chain was damaged, and makes no gap."""
        follows = number + 1 in self.stays or not self.head.ancestor(number + 1)
        return follows and number not in self.stays

    def _packs_by_snapshot(self, numbers: list[int]) -> Iterator[tuple[int, set[bytes] | None]]:
        """None for a snapshot that is gone or off the chain. A few at a time, to bound memory."""

        def packs_of(number: int) -> set[bytes] | None:
            snapshot = self._read(number, is_needed=number in self.stays)
            return snapshot.packs() if snapshot else None

        threads = self._history.limits.concurrency
        for start in range(0, len(numbers), 4 * threads):
            batch = numbers[start : start + 4 * threads]
            yield from zip(batch, run_all(packs_of, batch, threads), strict=True)

    def _read(self, number: int, *, is_needed: bool) -> Snapshot | None:
        history = self._history
        try:
            (snapshot := history.read_ancestor(self.head, number)).packs()
        except NoSnapshotError:
            return None
        except DamageError as error:
            if is_needed and (number == self.head.id or number in history.listing(number)):
                raise DamageError(
                    f"cannot prune {history.url}, since snapshot {number} cannot be read",
                    f"run `syncd verify`; if it is lost, delete {object_name(number)} from there",
                ) from error
            return None  # its packs go as orphans
        return snapshot

    def _refuse_unless_pruned(self, missing: set[bytes]) -> None:
        """With the head damaged, older snapshots may be the only sound ones."""
        if missing & self._history.refresh().packs():
            raise DamageError(
                f"cannot prune {self._history.url}: snapshot {self.head.id} needs "
                f"packs/{min(missing).hex()}, which is missing",
                "run `syncd verify`, and `syncd forget` the files that it names",
            )

    def _sort_the_unneeded(self, lists: list[Listed]) -> None:
        now, stored, unneeded = self._now, self.stored, self.stored.keys() - self.needed
        self.ripe_lists = [item for item in lists if now - item.time >= _READERS_NEED]
        young = [item for item in lists if item not in self.ripe_lists]
        unripe, ripe = (trash.read(self._history, each) for each in (young, self.ripe_lists))
        self.to_delete = (ripe & unneeded) - self.released - unripe
        orphans = {pack for pack in unneeded if now - stored[pack].time >= _WRITERS_NEED}
        self.to_trash = (self.released & unneeded) | (orphans - self.to_delete - unripe)
        self.waiting = self.to_trash | (unripe & unneeded)
        listed_at = max((item.time for item in young if item.size), default=now)
        self._ripe_at = (now if self.to_trash else listed_at) + _READERS_NEED
        unnamed = unneeded - self.waiting - self.to_delete
        self._due += (stored[pack].time + _WRITERS_NEED for pack in unnamed)

    def _choose_packs_to_repack(self, *, at_once: bool) -> None:
        movable = {p: item for p, item in self.stored.items() if p not in self._lasting}
        settled = {p: item for p, item in movable.items() if self._now - item.time >= HOUR}
        self.to_repack = self._wasteful(movable if at_once else settled)
        if not self.to_repack and (later := self._wasteful(movable)):
            self._due.append(max(movable[pack].time for pack in later) + HOUR)

    def _wasteful(self, stored: Mapping[bytes, Listed]) -> dict[bytes, int]:
        """The mostly dead packs, and with "auto" the next worst until few bytes are dead."""
        usage = self._usage
        dead = {p: stored[p].size - usage[p] for p in usage.keys() & stored.keys()}
        dead = {pack: size for pack, size in dead.items() if size > 1}  # 1 is padding
        excess = sum(dead.values()) - _SLACK * self.size_of(usage) if self._is_auto else 0
        chosen = {}
        for pack in sorted(dead, key=lambda pack: usage[pack] / stored[pack].size):
            if excess > 0 or usage[pack] < _MOSTLY_DEAD * stored[pack].size:
                chosen[pack] = usage[pack]
                excess -= dead[pack]
        gain = sum(dead[pack] for pack in chosen)
        return chosen if gain >= self._history.limits.chunk_size // 8 else {}  # worth a snapshot
