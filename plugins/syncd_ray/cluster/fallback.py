"""Points Ray at the newest checkpoint that is left, when the one that it counts on is lost."""

from typing import Any, NamedTuple

from syncd.store import is_under
from syncd_ray.cluster.filesystem import place_of, split
from syncd_ray.cluster.registry import Save
from syncd_ray.cluster.session import Session
from syncd_ray.log import log
from syncd_ray.private import CheckpointList


class _Link(NamedTuple):
    result: Any
    """Ray's pair of a checkpoint and its metrics."""

    save: Save | None


class Fallback:
    """For one trial of Tune, or for the job of Train, whose directory is the experiment's."""

    def __init__(self, session: Session, manager: Any, name: str, directory: str) -> None:
        self._session = session
        self._listed = CheckpointList(manager)
        self._name = name
        self._directory = directory
        self._chain: list[_Link] = []
        """What the trial has saved or cloned since its last checkpoint that is stored."""

        for result in self._listed.results:
            self._note(result)

    def note_latest(self) -> None:
        self._note(self._listed.latest)

    def before_start(self) -> bool:
        """Make sure that the latest checkpoint can be read. Tells whether Ray's list changed."""
        session, has_changed = self._session, False
        if (path := self._path(self._listed.latest)) is not None:
            with session.lock:
                if not session.registry.current(path):
                    session.seal(path)  # PBT hands out a donor's save before any hook tells of it
        session.abandon(self._directory)
        self.note_latest()
        while self._chain:
            if save := self._chain[-1].save:
                session.wait_for_its_fate(save)
            if not self.repair():
                break
            has_changed = True
        path = self._path(self._listed.latest)
        with session.lock:
            session.registry.borrow(self._directory, None if self._is_own(path) else path)
        return has_changed

    def repair(self) -> bool:
        """Take the lost checkpoints out of Ray's list. Tells whether it had any."""
        self.note_latest()
        with self._session.lock:
            latest, listed = self._listed.latest, self._listed.results
            left = [result for result in listed if not self._is_gone(result)]
            is_latest_gone = latest is not None and self._is_gone(latest)
            self._listed.results = left
            if is_latest_gone:
                self._fall_back(latest)
        return is_latest_gone or len(left) != len(listed)

    def _fall_back(self, lost: Any) -> None:
        self._chain = [link for link in self._chain if not self._is_gone(link.result)]
        result, save = self._chain[-1] if self._chain else (None, None)
        self._listed.latest = result
        if save and save.deleted_at and self._is_own(save.path):  # rotated away, but kept for this
            self._session.registry.undelete(save)
            self._listed.results += [result]
        log.warning(
            "syncd: %s has lost %s, and goes on from %s",
            self._name,
            self._describe(lost),
            self._describe(result) if result else "the start",
        )

    def _note(self, result: Any) -> None:
        if result is None or (self._chain and self._chain[-1].result is result):
            return
        path = self._path(result)
        with self._session.lock:
            self._chain.append(
                _Link(result, self._session.registry.current(path) if path else None)
            )
        for at, (_, save) in reversed(list(enumerate(self._chain))):
            if save and save.state == "stored" and self._is_own(save.path):
                del self._chain[:at]
                break

    def _is_gone(self, result: Any) -> bool:
        if (path := self._path(result)) is None:
            return False
        # By the save and not by its name, which Ray may have used before.
        saves = (link.save for link in self._chain if link.result is result and link.save)
        save = next(saves, None) or self._session.registry.current(path)
        return save is None or save.state == "gone"

    def _is_own(self, path: str | None) -> bool:
        return path is not None and is_under(path, self._directory)

    def _path(self, result: Any) -> str | None:
        """None for a checkpoint that is kept elsewhere."""
        place = place_of(result.checkpoint.filesystem) if result else None
        is_ours = place and place.store == self._session.place.store
        return split(result.checkpoint.path)[1] if is_ours else None

    def _describe(self, result: Any) -> str:
        iteration = result.metrics.get("training_iteration")
        where = self._path(result) or result.checkpoint.path
        return f"{where} (iteration {iteration})" if iteration else str(where)
