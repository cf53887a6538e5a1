"""What syncd relies on in a checkpoint kind."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from syncd.base import registry
from syncd.capture import Candidate, CheckpointKind
from syncd.capture.checkpoints.names import without_numbers


@dataclass(frozen=True, slots=True)
class SampleSave:
    """One checkpoint as a trainer saves it."""

    name: str
    """Of its directory, or of its only file."""

    writes: Sequence[tuple[str, bytes]]
    """Paths and contents in the order of writing. Paths start at the checkpoint's parent."""


class CheckpointKindContract:
    """Supply the fixtures `kind` and `saves`."""

    knows_the_end = True
    """Set it to False if nothing shows that a save has ended, so that the settle time decides."""

    @pytest.fixture
    def kind(self) -> CheckpointKind:
        raise NotImplementedError("supply a fixture `kind` that returns your checkpoint kind")

    @pytest.fixture
    def saves(self) -> Sequence[SampleSave]:
        raise NotImplementedError("supply a fixture `saves`: two or more SampleSave, oldest first")

    @pytest.fixture
    def saved(self, saves: Sequence[SampleSave], tmp_path: Path) -> list[Path]:
        """The checkpoints, once all saves have ended."""
        for save in saves:
            for path, content in save.writes:
                _write(tmp_path / path, content)
        return [tmp_path / save.name for save in saves]

    def test_claims_its_own_checkpoints_alone(
        self, kind: CheckpointKind, saved: list[Path]
    ) -> None:
        assert all(_claims(kind, checkpoint) for checkpoint in saved)
        notes = _write(saved[0].with_name("notes") / "README.md", b"text")
        assert not _claims(kind, notes.parent)
        assert not _claims(kind, notes)
        assert not kind.is_pointer(notes.name)

    def test_no_installed_kind_outranks_it(self, kind: CheckpointKind, saved: list[Path]) -> None:
        for name, other in registry.create_all("syncd.checkpoints").items():
            if type(other) is not type(kind) and _claims(other, saved[-1]):
                assert kind.rank < other.rank, f"the kind {name!r} would have the checkpoint"

    def test_steps_rise(self, kind: CheckpointKind, saves: Sequence[SampleSave]) -> None:
        """A deleted checkpoint leaves the store only when one with a higher step is there."""
        assert len(saves) > 1, "supply at least two saves"
        steps = [step for save in saves if (step := kind.step(save.name)) is not None]
        assert len(steps) == len(saves)
        assert steps == sorted(set(steps))

    def test_a_finished_save_is_complete(self, kind: CheckpointKind, saved: list[Path]) -> None:
        for checkpoint in filter(Path.is_dir, saved):
            verdict = kind.judge(_candidate(checkpoint))
            assert (verdict.lacks, verdict.doubt) == (None, None)
            assert verdict.marker is None or (checkpoint / verdict.marker).is_file()

    def test_an_unfinished_save_is_not(
        self, kind: CheckpointKind, saves: Sequence[SampleSave], tmp_path: Path
    ) -> None:
        for save in saves:
            checkpoint = tmp_path / save.name
            for moment in _interruptions(save, tmp_path):
                if not checkpoint.is_dir():
                    continue
                if not _claims(kind, checkpoint):
                    assert save is saves[0], f"{save.name} is not claimed {moment}"
                    continue
                verdict = kind.judge(_candidate(checkpoint))
                waits = verdict.lacks or verdict.doubt or not (self.knows_the_end or verdict.marker)
                assert waits, f"{save.name} passes for complete {moment}"

    def test_files_in_flight_raise_only_os_errors(
        self, kind: CheckpointKind, saved: list[Path]
    ) -> None:
        def ask(candidate: Candidate) -> None:
            with contextlib.suppress(OSError):
                if kind.claims_directory(candidate):
                    kind.judge(candidate)

        for candidate in [_candidate(checkpoint) for checkpoint in saved if checkpoint.is_dir()]:
            for file, content in _files(candidate.path.parent).items():
                for torn in (b"", content[: len(content) // 2], b"\xff\0", content):
                    file.write_bytes(torn)
                    ask(candidate)
            shutil.rmtree(candidate.path)
            ask(candidate)

    def test_writes_nothing(self, kind: CheckpointKind, saved: list[Path]) -> None:
        before = _files(saved[0].parent)
        for checkpoint in saved:
            if _claims(kind, checkpoint) and checkpoint.is_dir():
                kind.judge(_candidate(checkpoint))
        assert _files(saved[0].parent) == before

    def test_pointers_name_the_newest_checkpoint(
        self, kind: CheckpointKind, saves: Sequence[SampleSave]
    ) -> None:
        for path, content in saves[-1].writes:
            if "/" not in path and kind.is_pointer(path):
                assert saves[-1].name in kind.pointed_to(content)
                for size in range(len(content)):
                    with contextlib.suppress(ValueError):
                        list(kind.pointed_to(content[:size]))


def _interruptions(save: SampleSave, parent: Path) -> Iterator[str]:
    """Perform a save, and pause before each write that the checkpoint needs."""
    last = max(at for at, (path, _) in enumerate(save.writes) if Path(path).parts[0] == save.name)
    for at, (path, content) in enumerate(save.writes):
        if 0 < at <= last:
            yield f"before {path} is written"
        _write(parent / path, content)


def _claims(kind: CheckpointKind, path: Path) -> bool:
    return kind.claims_directory(_candidate(path)) if path.is_dir() else kind.claims_file(path.name)


def _candidate(path: Path) -> Candidate:
    beside = list(path.parent.iterdir())
    series = {
        other.name: [entry.name for entry in other.iterdir()]
        for other in beside
        if other.is_dir() and without_numbers(other.name) == without_numbers(path.name)
    }
    inside = {name for entries in series.values() for name in entries}
    return Candidate(path, series[path.name], series.keys(), inside, [o.name for o in beside])


def _files(directory: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def _write(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
