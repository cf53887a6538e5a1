"""Ray can leave a trial's `result.json` with none of its rows."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.command import syncd

SWEEP = Path(__file__).parents[2] / "fixtures/runs/ray_tune/sweep"


@pytest.mark.slow
def test_watch_names_the_trial(tmp_path, mlflow_project):
    shutil.copytree(SWEEP, root := tmp_path / "sweep")
    emptied, _ = sorted(root.glob("*/result.json"))
    emptied.write_bytes(b"")
    os.utime(emptied, (1, 1))

    said = syncd("watch", root, "--once", "--settle", 0, "--track", mlflow_project.url).stderr

    assert said.count("Ray has emptied") == 1
    assert str(emptied) in said
    assert len(mlflow_project.runs()) == 1
