"""Rollbacks, --resume and --init-from."""

import shutil

import pytest

from tests.run.jobs import Job
from tests.run.trainer import save
from tests.support.command import syncd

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
