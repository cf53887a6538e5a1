"""`examples/ray/pb2_sweep.py` as users run it, on the GCS emulator and with W&B."""

import os
import subprocess
import sys

import pytest

import syncd
from tests.plugins.ray.support import Witness, checkpoints_named_by, points_in, states_in
from tests.support.ray import REPOSITORY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.usefixtures("ray_address"),
    pytest.mark.skipif(os.getenv("SYNCD_TEST_FULL") != "1", reason="needs SYNCD_TEST_FULL=1"),
]


class Bystander(Witness):
    """Ray adds it to the example's callbacks, for `RAY_TUNE_CALLBACKS`."""

    def __init__(self):
        super().__init__(os.environ["WITNESS"])


def run_example(tmp_path, project, trials, iterations, *options):
    """Checks that the runs have all that the trials reported, and returns that."""
    witness = Witness(tmp_path / "witness")
    command = [sys.executable, REPOSITORY / "examples/ray/pb2_sweep.py", *options]
    command += [f"--trials={trials}", f"--iterations={iterations}", f"--track={project.url}"]
    added = {"RAY_TUNE_CALLBACKS": f"{__name__}.Bystander", "WITNESS": str(witness.path)}
    with (log := tmp_path / "log").open("wb") as output:
        code = subprocess.call(command, stdout=output, stderr=output, env=os.environ | added)

    said, reported = log.read_text(), witness.points()
    assert code == 0, said
    assert "all is safe" in said
    assert not any(sign in said for sign in ("Error", "Traceback", "syncd: cannot")), said
    assert [points[-1][0] for points in reported.values()] == [iterations] * trials
    assert points_in(project) == reported
    assert list(states_in(project).values()) == ["finished"] * trials
    assert any(run.series("exploit/donor_iteration") for run in project.runs())
    return reported


def test_with_snapshots(tmp_path, gcs_url, wandb_project):
    options = f"--to={gcs_url}", f"--storage-path={tmp_path / 'results'}"

    reported = run_example(tmp_path, wandb_project, 10, 500, *options)

    syncd.restore(gcs_url, root := tmp_path / "restored")
    for name, points in reported.items():
        (log,) = root.glob(f"{name}_*/syncd-results.jsonl")
        assert len(log.read_text().splitlines()) == len(points)
    named = list(checkpoints_named_by(max(root.glob("experiment_state-*.json"))))
    assert named
    assert all((root / name / "score").read_text() for name in named)


def test_with_a_cloud_storage_path(tmp_path, gcs_url, gcs_endpoint, wandb_project):
    place = gcs_url.replace("gs://", "gs://anonymous@")
    query = f"scheme=http&endpoint_override={gcs_endpoint.removeprefix('http://')}"

    run_example(tmp_path, wandb_project, 4, 100, f"--storage-path={place}?{query}")
