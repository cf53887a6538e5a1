"""One MLflow run."""

import bisect
import dataclasses
import logging
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Literal, TypeVar

import msgspec

from syncd import redact
from syncd.metrics import (
    Checkpoint,
    Claim,
    Details,
    Extras,
    Receipt,
    Row,
    RowRefusedError,
    RunLostError,
    RunView,
)
from syncd_mlflow.api import Api, MissingError, Point, RunData
from syncd_mlflow.clock import Timetable
from syncd_mlflow.config_artifact import ConfigArtifact
from syncd_mlflow.consoles import Consoles
from syncd_mlflow.extras import ATTEMPTS, COUNTED, attempt_tags, current_tags, system_points
from syncd_mlflow.names import ATTEMPT, INCOMPLETE, ROW, UNSET, legal_name
from syncd_mlflow.omissions import Omissions
from syncd_mlflow.writer import POINTS_PER_REQUEST, Writer

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_CLAIM, _TIMETABLE, _FINGERPRINT = "syncd.sender", "syncd.timetable", "syncd.fingerprint"
_NEWEST_CHECKPOINT, _CHECKPOINT, _PARAM = "syncd.checkpoint", "syncd.checkpoint.", "syncd.param."

# A new run gets these at once, so that a quota on tags cannot keep them out later.
RESERVED_TAGS = dict.fromkeys((_TIMETABLE, _FINGERPRINT, INCOMPLETE, _NEWEST_CHECKPOINT), UNSET)

_IN_PART = " in part"  # after a fingerprint, so that the next start offers those details again
_MOST_TAGS_OF_A_KIND = 100
_LONGEST_VALUE = 5000
_POINTS_PER_SEND = 10_000
_ENDS: Mapping[str, Literal["finished", "failed"]] = {
    "FINISHED": "finished",
    "FAILED": "failed",
    "KILLED": "failed",
}


class MlflowRun:
    def __init__(
        self,
        api: Api,
        data: RunData,
        url: str,
        tags: Mapping[str, str],
        consoles: Consoles,
        *,
        last_params: bool,
    ) -> None:
        self.id = data.id
        self.url = url
        self._api = api
        self._data = data
        self._tags = tags
        self._last_params = last_params
        self._claim: Claim | None = None
        self._timetable = Timetable()
        self._last_timestamp = 0
        self._last_attempt = 0
        self._writer = Writer(api, data, self._refresh)
        self._omissions = Omissions(api, data, self._writer)
        self._refused_details: dict[str, str] = {}
        self._refused_checkpoints: dict[str, str] = {}
        self._offered: str | None = None
        self._consoles = consoles
        self._newest: str | None = None
        self._samples = data.latest[COUNTED].step + 1 if COUNTED in data.latest else 0
        self._artifact = ConfigArtifact(api, data, url)

    @property
    def set_aside(self) -> dict[str, str]:
        return self._refused_details | self._refused_checkpoints | self._omissions.set_aside

    @property
    def incomplete(self) -> list[int]:
        return self._omissions.incomplete

    def mend(self, rows: Sequence[Row]) -> None:
        self._omissions.mend({row.id: _values(row, 0) for row in rows})

    def inspect(self) -> RunView:
        self._refresh()
        self._claim = self._tag(_CLAIM, Claim)
        fingerprint = self._data.tags.get(_FINGERPRINT, "")
        if fingerprint == f"{self._offered}{_IN_PART}":
            fingerprint = fingerprint.removesuffix(_IN_PART)
        return RunView(
            claim=self._claim,
            length=self._length(),
            ended=_ENDS.get(self._data.status),
            fingerprint="" if fingerprint == UNSET else fingerprint,
        )

    def read_back(self, start: int) -> Iterator[Receipt]:
        if start >= self._length():
            return
        begun = sorted((p.step, int(p.value)) for p in self._api.history(self.id, ATTEMPT))
        for point in self._api.history(self.id, ROW):
            if point.step >= start:
                index = bisect.bisect(begun, (point.step, math.inf))
                yield Receipt(int(point.value), point.step, begun[index - 1][1] if index else 1)

    def claim(self, claim: Claim) -> None:
        self._writer.log(tags=[(_CLAIM, _encode(claim))])

    def send(self, rows: Sequence[Row]) -> int:
        self._upload_media(rows[0])  # first, since a row that has arrived is never sent again
        rows = [rows[0], *takewhile(lambda row: not row.media, rows[1:])]
        rows = self._schedule(rows[: max(1, _POINTS_PER_SEND // (len(rows[0].values) + 1))])
        timestamp, attempt, groups = self._last_timestamp, self._last_attempt, []
        for row in rows:
            timestamp = self._timetable.timestamp(row, timestamp)
            groups.append(_points(row, timestamp, begins=row.attempt != attempt))
            attempt = row.attempt
        taken = 0
        while taken < len(rows):
            try:
                taken += self._writer.log_rows(groups[taken:], self._omissions.add)
            except RowRefusedError:
                if taken:
                    break
                raise
        self._last_timestamp = groups[taken - 1][-1].timestamp
        self._last_attempt = rows[taken - 1].attempt
        return taken

    def update(self, details: Details) -> None:
        params, tags = self._config(details)
        unlisted = self._writer.log_pairs("param", params)
        changed = self._within_bound(_PARAM, tags)
        unlisted |= dict.fromkeys(tags.keys() - changed.keys(), "too many have changed")
        unlisted |= self._set_tags(changed)
        refused = {} if self._artifact.keep(details.config, unlisted) else _parts("param", unlisted)
        status = details.state.upper() if details.state in _ENDS.values() else "RUNNING"
        if status != self._data.status:
            self._api.set_status(self.id, status)
        tags = {legal_name(key): value for key, value in self._tags.items()}
        tags |= {legal_name(tag): "true" for tag in details.tags[:_MOST_TAGS_OF_A_KIND]}
        if extra := details.tags[_MOST_TAGS_OF_A_KIND:]:
            refused |= _parts("tag", {extra[0]: f"a run gets {_MOST_TAGS_OF_A_KIND} at most"})
        named = {
            "mlflow.runName": details.name[:250],
            "mlflow.note.content": details.notes,
            "syncd.group": details.group,
            "syncd.state": details.state,
        }
        tags |= {key: value for key, value in named.items() if value}
        refused |= _parts("tag", self._set_tags(tags))
        self._refused_details, self._offered = refused, details.fingerprint
        if details.fingerprint:  # last, since it vouches for the rest
            self._writer.log(tags=[(_FINGERPRINT, details.fingerprint + _IN_PART * bool(refused))])

    def note(self, checkpoint: Checkpoint) -> None:
        name, url = legal_name(checkpoint.path, _CHECKPOINT), text(checkpoint.url)
        if self._data.tags.get(self._writer.name("tag", name)) != url:
            tags = self._within_bound(_CHECKPOINT, {name: url}) | {
                _NEWEST_CHECKPOINT: self._newest or url
            }
            if len(refused := self._set_tags(tags)) == len(tags):
                part = f"the checkpoint {checkpoint.path!r}"
                self._refused_checkpoints[part] = refused[_NEWEST_CHECKPOINT]

    def refer(self, checkpoint: Checkpoint, newest: Checkpoint) -> None:
        self._newest = text(newest.url)
        self.note(checkpoint)

    def printed(self) -> Mapping[str, int]:
        return self._consoles.printed(self.id)

    def show(self, extras: Extras) -> None:
        for printed in extras.printed:
            self._consoles.add(self.id, printed)
        tags = current_tags(extras, self._data.tags)
        if extras.checkpoint:
            tags[_NEWEST_CHECKPOINT] = self._newest = text(extras.checkpoint.url)
        self._set_tags(tags | self._within_bound(ATTEMPTS, attempt_tags(extras)))
        points = []
        for sample in extras.samples:
            points += system_points(sample, self._samples)
            self._samples += 1
        for start in range(0, len(points), POINTS_PER_REQUEST):
            self._writer.log(points[start : start + POINTS_PER_REQUEST])

    def abandon(self) -> None:
        """Nothing is ever held back."""

    def _set_tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        """Returns the names of those that the server refuses, each with its cause."""
        pairs = ((self._writer.name("tag", name), text(value)) for name, value in tags.items())
        new = {name: value for name, value in pairs if self._data.tags.get(name) != value}
        refused = self._writer.log_pairs("tag", list(new.items()))
        taken = {name: value for name, value in new.items() if name not in refused}
        self._data = dataclasses.replace(self._data, tags={**self._data.tags, **taken})
        return refused

    def _within_bound(self, prefix: str, tags: Mapping[str, str]) -> dict[str, str]:
        """Each look at a run fetches all its tags, and some servers have a quota on them."""
        room = _MOST_TAGS_OF_A_KIND - sum(name.startswith(prefix) for name in self._data.tags)
        left_out = set([name for name in tags if name not in self._data.tags][max(0, room) :])
        return {name: value for name, value in tags.items() if name not in left_out}

    def _config(self, details: Details) -> tuple[list[tuple[str, str]], dict[str, str]]:
        """A param can never change, so it keeps its first value and a tag has the current one."""
        params, tags = [], {}
        is_early = self._last_params and details.state not in _ENDS.values()
        for key, value in details.config.items():
            name = self._writer.name("param", legal_name(key))
            first = self._data.params.get(name)
            tag = self._writer.name("tag", legal_name(key, _PARAM))
            if first is None and not is_early:
                params.append((name, text(value)))
            if first not in (None, text(value)) or tag in self._data.tags or is_early:
                tags[tag] = text(value)
        return params, tags

    def _upload_media(self, row: Row) -> None:
        for key, media in row.media.items():
            folder = f"media/{legal_name(key)}/step_{row.step}"
            try:
                for item in media:
                    self._api.upload(self.id, item.file, folder)
            except Exception as error:  # noqa: BLE001 - each artifact store has its own errors
                self._refresh()  # raises in an outage, after which the row is tried again
                log.warning("%s lacks %s: %s", self.url, folder, redact(str(error)))

    def _schedule(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Those of the leading rows that have a timestamp now."""
        if all(row.timed for row in rows):
            return rows
        if not self._timetable.covers(rows[0]):
            timetable = Timetable.of(rows, after=max(self._last_timestamp, self._timetable.last))
            self._writer.log(tags=[(_TIMETABLE, _encode(timetable))])
            # Either we see a successor's claim now, or it will see our timetable.
            self._refresh()
            if self._tag(_CLAIM, Claim) != self._claim or self._timetable != timetable:
                raise RunLostError("another node has begun to send to this run")
        return list(takewhile(self._timetable.covers, rows))

    def _refresh(self) -> None:
        try:
            self._data = self._api.run(self.id)
        except MissingError as error:
            raise RunLostError(f"the run {self.id} is gone") from error
        if self._data.deleted:
            raise RunLostError(f"the run {self.id} was deleted")
        self._writer.see(self._data)
        self._timetable = self._tag(_TIMETABLE, Timetable) or Timetable()
        if newest := self._data.latest.get(ROW):
            self._last_timestamp = newest.timestamp
        if newest := self._data.latest.get(ATTEMPT):
            self._last_attempt = int(newest.value)

    def _length(self) -> int:
        newest = self._data.latest.get(ROW)
        return newest.step + 1 if newest else 0

    def _tag(self, name: str, kind: type[_T]) -> _T | None:
        try:
            return msgspec.json.decode(self._data.tags.get(name, ""), type=kind)
        except msgspec.DecodeError:
            return None


def _parts(kind: str, causes: Mapping[str, str]) -> dict[str, str]:
    return {f"the {kind} {name!r}": cause for name, cause in causes.items()}


def _points(row: Row, timestamp: int, *, begins: bool) -> list[Point]:
    points = _values(row, timestamp)
    if begins:
        points.append(Point(ATTEMPT, row.attempt, timestamp, row.position))
    return [*points, Point(ROW, float(row.id), timestamp, row.position)]


def _values(row: Row, timestamp: int) -> list[Point]:
    step = min(max(row.step, -(2**63)), 2**63 - 1)
    return [
        Point(legal_name(key), _number(value), timestamp, step)
        for key, value in row.values.items()
        if not isinstance(value, str) and not key == row.step_key == "step"
    ]


def _number(value: float) -> float:
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        return math.inf if value > 0 else -math.inf
    return float(value)


def text(value: object) -> str:
    return str(value).replace("\0", "").encode(errors="replace").decode()[:_LONGEST_VALUE]


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()
