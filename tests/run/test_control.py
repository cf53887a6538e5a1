"""Rollbacks, --resume and --init-from."""

import shutil

import pytest

from syncd import Store
from tests.run.jobs import Job
from tests.run.trainer import save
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
