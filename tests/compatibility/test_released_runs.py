import json
from pathlib import Path

import pytest

from tests.compatibility import released_runs
from tests.support.command import syncd

GOLDEN = Path(__file__).parents[1] / "golden/runs-1.json"


@pytest.mark.slow
def test_a_new_node_continues_released_runs_as_the_release_would(
    mlflow_project, wandb_project, tmp_path
):
    record, projects = json.loads(GOLDEN.read_text()), [mlflow_project, wandb_project]
    for project in projects:
        project.load(record["begun"][project.kind])
    released_runs.write_logs(tmp_path / "root", released_runs.CONTINUED)
    syncd(*released_runs.arguments(tmp_path / "root", tmp_path / "state", projects))
    for project in projects:
        expected = record["shown"][project.kind]
        # The one difference: an iteration that starts again each epoch now goes on rising.
        (rows,) = (run[-1] for run in expected if run[0] == "mmcv")
        for row in rows[released_runs.BEGUN :]:
            row |= {"iter": row["iter"] + 200, "attempt": 2}
            if project.kind == "mlflow":
                row["step"] = row["iter"]
        assert released_runs.shown(project) == expected
