"""Rollbacks, --resume and --init-from."""

import re
import shlex
import shutil

import pytest

from syncd import Store
from syncd.run.fingerprint import fingerprints
from tests.run.jobs import Job, python
from tests.run.trainer import load, save
from tests.support.command import syncd
from tests.support.node import write

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("node", ["the same", "trained on", "has a copy"])
def test_a_rollback_holds_on_a_node_with_the_bad_files(job, tmp_path, node):
    job.run(*job.trainer("--steps", "10"))
    syncd("rollback", job.store, "--checkpoint", "checkpoint-5")
    if node == "trained on":
        save(job.root, 15)
    elif node == "has a copy":
        earlier, job = job, Job(tmp_path / "other", store=job.store)
        shutil.copytree(earlier.root, job.root)
    result = job.run(*job.trainer("--steps", "5"))
    assert "begins after step 5" in result.stdout
    assert "checkpoint-10, which was given up by a rollback" in result.stderr
    assert job.stored() == {"checkpoint-5", "metrics.jsonl"}

    save(job.root, 7)  # as by an attempt that lost its daemon
    assert "begins after step 7" in job.run(*job.trainer("--steps", "7")).stdout


def test_a_node_gets_the_turned_pointer_and_loses_only_the_files_that_were_given_up(job):
    save(job.root, 10)
    write(job.root / "latest", "checkpoint-10")
    job.run("true")
    with Store(job.store) as store:
        good = store.snapshot().id
    save(job.root, 20)
    write(job.root / "latest", "checkpoint-20")
    write(job.root / "DONE")
    job.run("true")

    syncd("rollback", job.store, "--checkpoint", "checkpoint-10")
    assert job.run("cat", job.root / "latest").stdout == "checkpoint-10"
    syncd("rollback", job.store, "--snapshot", good)
    write(job.root / "remedy.yaml")
    job.run("true")
    assert job.stored() == {"checkpoint-10", "latest", "remedy.yaml"}


def test_strict_refuses_another_command_line_and_changes_nothing(job):
    def run(port, steps, **how):
        command = ["env", f"MASTER_PORT={port}", *job.trainer("--steps", steps)]
        return job.run(*command, options=["--resume", "strict"], **how)

    run(29500, "5")
    job.move_to_a_new_node()
    assert "ANOTHER COMMAND" not in run(41234, "5").stderr
    job.move_to_a_new_node()
    assert "another command line wrote" in run(29500, "10", expect=2).stderr
    assert (job.notes()["attempt"], [*job.root.iterdir()]) == ("2", [])


def test_never_takes_only_an_empty_store(job):
    never = ["--resume", "never", "--max-restarts", "1"]
    fails_once = (
        "import os, sys; open(sys.argv[1], 'w'); sys.exit(os.environ['SYNCD_ATTEMPT'] == '1')"
    )
    job.run(*python(fails_once), job.root / "file", options=never)
    assert "is not empty" in job.run("true", options=never, expect=2).stderr
    job.run("true", options=[*never, "--trial", "another"])


@pytest.mark.parametrize(
    ("line", "is_the_same"),
    [
        ("torchrun --master_port {} train.py", True),
        ("torchrun --rdzv-endpoint=node{0}:{0} --rdzv_id {0} train.py", True),
        ("accelerate launch --main_process_ip 10.0.0.{0} --main_process_port {0} train.py", True),
        ("sh -c 'MASTER_ADDR=node{0} python train.py --dist-url tcp://node{0}:1'", True),
        ("python train.py trainer.port={} --init-method tcp://a:1", True),
        ("python train.py --port 1 --lr {}", False),
        ("python train.py --report {0} --support={0}", False),
        ("python train.py --init-method xavier{}", False),
    ],
)
def test_ports_and_rendezvous_addresses_are_no_change_of_command(line, is_the_same):
    first, second = (fingerprints(shlex.split(line.format(number)))[0] for number in (7, 8))
    assert (first == second) == is_the_same


def test_the_fingerprint_that_the_release_stored_is_known():
    assert "645da89223070fd3" in fingerprints(
        ["torchrun", "--master_port", "1", "--api-key", "x", "a.py"]
    )


def test_a_first_start_gets_the_parent_and_none_of_its_rows(job, tmp_path, tracker, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    job.run(*job.trainer("--steps", "5"))
    (job.root / "checkpoint-5/metrics.jsonl").write_text('{"step": 99, "loss": 1}\n')
    job.run("true")
    child = Job(tmp_path / "child", "--track", tracker.url)
    child.options += ["--init-from", f"syncd://checkpoint-5::{job.store}"]
    says = ["sh", "-c", 'echo "from [$SYNCD_INIT_FROM]"; exec "$@"', "sh"]

    first = child.run(*says, *child.trainer("--steps", "5"))
    assert load(re.search(r"from \[(.*)\]", first.stdout)[1]) == 5
    assert re.fullmatch(
        rf"syncd://@\d+/checkpoint-5::{job.store}", parent := child.notes()["parent"]
    )

    shutil.rmtree(job.store)
    child.move_to_a_new_node()
    assert "from []" in child.run(*says, *child.trainer("--steps", "5")).stdout
    assert child.notes()["parent"] == parent
    assert [step for step, _ in tracker.series("loss")] == [1, 2, 3, 4, 5]
    assert {facts["parent"] for facts in tracker.run().attempts} == {parent}


def test_a_parent_that_is_not_there_starts_nothing(job, tmp_path):
    job.run(*job.trainer("--steps", "5"))
    child = Job(tmp_path / "child", "--init-from", f"syncd://checkpoint-9::{job.store}")
    result = child.run("echo", "started", expect=2)
    assert "cannot read checkpoint-9" in result.stderr
    assert not result.stdout
