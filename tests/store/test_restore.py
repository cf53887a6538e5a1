import os
import stat
from pathlib import Path

import pytest

from syncd.errors import SyncdError, UsageError
from syncd.store import (
    TEMPORARY_PREFIX,
    Change,
    Checkpoint,
    DamageError,
    Directory,
    File,
    Link,
    Store,
    restore,
)
from tests.store.helpers import Bytes, Spy, files_under, noise, save

FILES = {"t/c/shard": noise(10_000), "t/c/sub/meta": b"meta", "t/latest": b"c", "u/log": b"log"}


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


@pytest.fixture
def filled(store, writer):
    save(writer, FILES, checkpoints={"t/c": Checkpoint("generic")})
    return store


def test_everything_about_an_entry_comes_back(url, writer, target):
    names = ["\udcff\udcfe", "a\nb", "back\\slash", " ", "-rf", "é" * 127, "?versionId=1", "..."]
    content = writer.upload(Bytes(b"#!"))
    put = {f"t/{name}/{name}": File(0o751, 123456789012, content) for name in names}
    put |= {"t/empty": Directory(0o700, 5), "t/link": Link("/nowhere/\udcff", 7)}
    put |= {"t": Directory(0o555, 9), "t/nothing": File(0o400, 1, writer.upload(Bytes(b"")))}
    writer.commit([Change("t", put)])
    progress = []
    result = restore(url, target, progress=lambda *state: progress.append(state))
    assert (result.snapshot, result.files, result.size) == (1, 10, 16)
    assert (progress[0], progress[-1]) == ((0, 16), (16, 16))
    for path, entry in put.items():
        status = (target / path).lstat()
        assert status.st_mtime_ns == entry.mtime_ns
        assert isinstance(entry, Link) or stat.S_IMODE(status.st_mode) == entry.mode
    assert os.readlink(target / "t/link") == "/nowhere/\udcff"
    assert files_under(target) == {f"t/{n}/{n}": b"#!" for n in names} | {"t/nothing": b""}


def test_no_set_user_id_program_is_made_and_an_existing_target_keeps_its_mode(url, writer, target):
    program = File(0o6755, 0, writer.upload(Bytes(b"#!")))
    writer.commit([Change("", {"": Directory(0o777, 1), "program": program})])
    target.mkdir(0o700)
    restore(url, target)
    assert stat.S_IMODE((target / "program").stat().st_mode) == 0o755
    assert stat.S_IMODE(target.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"path": "./t/c/"}, {"t/c/shard", "t/c/sub/meta"}),
        ({"path": "t", "strip": True}, {"c/shard", "c/sub/meta", "latest"}),
        ({"path": "t/c/shard", "strip": True}, {"shard"}),
        ({"select": lambda path: path.endswith("meta")}, {"t/c/sub/meta"}),
    ],
)
def test_parts(filled, target, options, expected):
    restore(filled, target, **options)
    assert files_under(target).keys() == expected


@pytest.mark.parametrize("path", ["absent", "../t"])
def test_a_wrong_path_is_refused(filled, target, path):
    with pytest.raises(UsageError):
        restore(filled, target, path=path)
    assert not target.exists()


def test_identical_files_are_not_fetched_again(filled, target):
    restore(filled, target)
    spy = Spy(filled)
    assert restore(filled, target).skipped == 4
    assert not [call for call in spy.calls if call.name.startswith("packs")]


def test_differing_files_are_refused_before_anything_is_written(filled, target):
    (target / "t/c").mkdir(parents=True)
    (target / "t/c/shard").write_bytes(noise(10_000, 1))
    (target / "t/c/extra").write_bytes(b"mine")
    (target / "t/latest/directory").mkdir(parents=True)
    before = files_under(target)
    with pytest.raises(SyncdError, match=r"t/c/shard, t/latest; .*--force"):
        restore(filled, target)
    assert files_under(target) == before
    restore(filled, target, force=True)
    assert files_under(target) == {**FILES, "t/c/extra": b"mine"}


@pytest.mark.parametrize("link", ["t", "t/c", "t/c/sub", "t/latest"])
def test_links_in_the_target_are_never_followed(filled, target, tmp_path, link):
    (outside := tmp_path / "outside").mkdir()
    (target / link).parent.mkdir(parents=True)
    (target / link).symlink_to(outside)
    with pytest.raises(SyncdError, match="--force"):
        restore(filled, target)
    restore(filled, target, force=True)
    assert not [*outside.iterdir()]
    assert files_under(target) == FILES


@pytest.mark.parametrize("existing", [False, True])
def test_at_every_rename_a_checkpoint_is_whole_and_its_pointer_true(
    filled, writer, target, monkeypatch, existing
):
    new = {"t/c/shard": b"new shard", "t/c/sub/meta": b"new meta", "t/latest": b"c again"}
    if existing:
        restore(filled, target)
    save(writer, new)
    states = []

    def watched(rename):
        def call(self, destination):
            rename(self, destination)
            seen = files_under(target)
            states.append(tuple(seen.get(path) for path in new))
            assert (target / "t/c").exists() == ("t/c/shard" in seen)

        return call

    monkeypatch.setattr(Path, "rename", watched(Path.rename))
    monkeypatch.setattr(Path, "replace", watched(Path.replace))
    restore(filled, target, force=True)
    old_pointer = b"c" if existing else None
    assert set(states) == {
        (None, None, old_pointer),
        (b"new shard", b"new meta", old_pointer),
        tuple(new.values()),
    }


def test_an_unusable_target_is_reported(filled, target):
    target.write_text("a file")
    with pytest.raises(SyncdError, match="cannot restore to"):
        restore(filled, target)


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
@pytest.mark.parametrize("victim", ["pack", "manifest"])
def test_damage_is_named_with_the_older_sound_snapshot(filled, url, writer, target, harm, victim):
    save(writer, {"t/c/shard": noise(4096, 2)})
    save(writer, {"u/log": b"longer"})
    pack = writer.head.lookup("t/c/shard").content.extents[0].pack
    place = url / ("snapshots/000000000003" if victim == "manifest" else f"packs/{pack.hex()}")
    data = place.read_bytes()
    place.write_bytes(data[:40] + (bytes([data[40] ^ 1]) + data[41:] if harm == "flip" else b""))
    if harm == "delete":
        place.unlink() if victim == "pack" else place.write_bytes(b"")
    damaged, sound = ({3}, 2) if victim == "manifest" else ({2, 3}, 1)

    with pytest.raises(DamageError, match=f"snapshot 3 of .* is damaged.*--snapshot {sound}"):
        restore(url, target)
    assert not files_under(target)
    assert not [*target.rglob(f"{TEMPORARY_PREFIX}*")]
    assert Store(url).verify(data=True).damaged.keys() == damaged
    assert Store(url).verify().ok == ((harm, victim) == ("flip", "pack"))
    assert restore(url, target, snapshot=sound).snapshot == sound


def test_a_writer_goes_on_past_a_damaged_head(filled, url, writer, caplog):
    save(writer, {"t/lost": b"x"})
    (url / "snapshots/000000000002").write_bytes(b"torn")
    with pytest.raises(DamageError, match="snapshot 2"):
        Store(url).prune()
    assert save(Store(url).writer("a"), {"t/new": b"y"}).snapshot.id == 3
    assert "snapshot 2" in caplog.text
    assert Store(url).prune().removed == (2,)
    assert Store(url).verify(data=True).sound == (1, 3)


def test_a_sparse_file_comes_back_sparse(url, target):
    data = b"head" + bytes(20_000_000) + noise(70_000) + bytes(3_000_000)
    with Store(url) as store:
        save(store.writer("a"), {"t/memmap": data})
    restore(url, target)
    assert (target / "t/memmap").read_bytes() == data
    assert (target / "t/memmap").stat().st_blocks * 512 < 200_000
