import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.command import picture, syncd, syncd_in_background
from tests.support.node import write
from tests.support.waiting import free_port, installed, wait_for


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "root/t/metrics.jsonl", '{"step": 1, "loss": 0.5}\n')
    write(tmp_path / "root/.env", "KEY=1")
    return tmp_path / "root"


def the_message(result):
    (line,) = result.stderr.splitlines()
    problem, remedy = line.rsplit("; ", 1)
    assert remedy
    assert "error: " in problem
    return line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("nowhere --to store", "nowhere does not exist"),
        ("root/.env --to store", "is not a directory"),
        ("root", "give --to STORE for snapshots, --track URL"),
        ("root --to root", "cannot be the root and also the store"),
        ("root --to s33://bucket/x", "did you mean s3"),
        ("root --track mlfow://x", "did you mean mlflow"),
        ("root --to store --interval soon", "--interval cannot be 'soon'"),
        ("root --to store --trial a --trials *", "contradict"),
        ("root --to store --trial ../a", "--trial cannot be"),
        ("root --to store --state root/.env/x", "cannot keep state in"),
    ],
)
def test_a_wrong_setting_gets_one_message_and_exit_2(root, arguments, words):
    assert words in the_message(syncd("watch", *arguments.split(), expect=2))
    assert not os.path.exists("store")


@pytest.mark.parametrize(
    ("package", "option", "extra"),
    [
        ("s3fs", "--to=s3://bucket/x", "s3"),
        ("gcsfs", "--to=gs://bucket/x", "gcs"),
        ("adlfs", "--to=az://bucket/x", "azure"),
        ("wandb", "--track=wandb://a/b", "wandb"),
        ("mlflow", "--track=mlflow://a?uri=sqlite:///x.db", "mlflow"),
    ],
)
def test_a_missing_extra_names_the_install_command(root, package, option, extra):
    program = f"import sys; sys.modules[{package!r}] = None; from syncd.cli import main; main()"
    command = [sys.executable, "-c", program, "watch", "root", option, "--once"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert f"pip install 'syncd[{extra}]'" in the_message(result)


@pytest.mark.slow
@pytest.mark.parametrize("once", [[], ["--once"]])
def test_a_missing_bucket_ends_the_start(root, s3_url, once):
    assert "no-such" in the_message(syncd("watch", root, "--to=s3://no-such/x", *once, expect=1))


@pytest.mark.slow
def test_refused_credentials_end_the_start_and_stay_secret(root, s3_url, s3_proxy):
    s3_proxy.fail(403, count=1000)
    message = the_message(syncd("watch", root, "--to", s3_url, expect=1))
    assert "credentials" in message
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in message


@pytest.mark.slow
def test_a_password_in_a_url_reaches_neither_the_log_nor_the_store(root):
    tracker = f"mlflow://x?uri=http://me:hunter2@127.0.0.1:{free_port()}"
    options = ["--to=store", "--track", tracker, "--grace=2"]
    with syncd_in_background("watch", root, *options, log="log") as daemon:
        wait_for(lambda: "snapshot 1" in daemon.log and "warning" in daemon.log)
        assert daemon.stop() == 1
    assert "lacks 1 row" in daemon.log
    assert "hunter2" not in daemon.log
    assert not any(b"hunter2" in (data or b"") for data in picture("store").values())


def test_an_unreadable_file_is_reported_and_the_rest_is_stored(root):
    write(root / "t/private.bin").chmod(0)
    write(root / "t/closed/inner.bin").parent.chmod(0)
    # Root reads everything, unless it gives up the capabilities for that.
    capabilities = "-dac_override,-dac_read_search"
    drop = ["setpriv", f"--bounding-set={capabilities}"] if os.geteuid() == 0 else []
    command = [*drop, installed("syncd"), "watch", root, "--to=store", "--once", "--settle=0"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    (root / "t/closed").chmod(0o700)
    assert result.returncode == 1
    assert "t/private.bin cannot be read: Permission denied; make it readable" in result.stderr
    assert "t/closed cannot be read: Permission denied; make it readable" in result.stderr
    syncd("restore", "store", "copy")
    assert set(picture("copy")) == {"t", "t/metrics.jsonl"}


def test_a_second_daemon_on_the_same_state_is_refused(root):
    with syncd_in_background("watch", root, "--to=store", log="log") as first:
        wait_for(lambda: "snapshot 1" in first.log)
        second = syncd("watch", root, "--to=other", expect=2)
        assert f"another syncd (pid {first.process.pid}) is already running" in the_message(second)
        assert first.stop() == 0
    assert not os.path.exists("other")


def test_the_first_pass_says_what_it_found_and_left_out(root):
    log = syncd("watch", root, "--to=store", "--once").stderr
    assert "found 1 file, 25 B" in log
    assert "left out (may hold secrets): .env" in log


def test_a_dry_run_writes_nothing(root, tmp_path):
    before = picture(tmp_path, metadata=True)
    options = ["--to=store", "--state=state", "--track=mlflow://x?uri=sqlite:///x.db"]
    assert "metrics.jsonl" in syncd("watch", root, *options, "--dry-run").stdout
    assert picture(tmp_path, metadata=True) == before


def test_a_store_refuses_another_experiments_name(root):
    syncd("watch", root, "--to=store", "--once", "--experiment=one")
    assert "one" in the_message(syncd("watch", root, "--to=store", "--experiment=two", expect=2))


def test_a_newer_format_is_refused_by_every_command(root):
    syncd("watch", root, "--to=store", "--once")
    marker = root.with_name("store") / "format.json"
    fields = json.loads(marker.read_text())
    marker.unlink()
    marker.write_text(json.dumps(fields | {"version": 99}))
    for command in (
        ["watch", root, "--to=store"],
        ["snapshots", "store"],
        ["restore", "store", "x"],
    ):
        assert "format version 99" in the_message(syncd(*command, expect=1))


def test_restore_overwrites_only_with_force(root):
    syncd("watch", root, "--to=store", "--once")
    shutil.copytree(root, "copy")
    write(root.with_name("copy") / "t/metrics.jsonl", "mine")
    assert "--force" in the_message(syncd("restore", "store", "copy", expect=1))
    assert picture("copy")["t/metrics.jsonl"] == b"mine"
    syncd("restore", "store", "copy", "--force")
    assert picture("copy") == picture(root)


def test_a_store_where_no_directory_can_be_made_ends_the_start(root):
    assert "can be written" in the_message(syncd("watch", root, "--to=/proc/store", expect=1))
