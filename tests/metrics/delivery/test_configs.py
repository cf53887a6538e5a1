"""What reaches a tracker of the configs around a trial."""

import pytest

from tests.support.command import syncd
from tests.support.node import write


@pytest.mark.slow
def test_an_excluded_config_above_a_trial_is_not_sent(tmp_path, mlflow_project):
    root = tmp_path / "root"
    write(root / "params.yaml", b"private: 1")
    write(root / "opt.yaml", b"public: 1")
    write(root / "t/metrics.jsonl", b'{"step": 1, "loss": 0.5}\n')
    options = ["--track", mlflow_project.url, "--state", tmp_path / "state", "--once"]
    syncd("watch", root, "--exclude", "params.yaml", *options)
    assert mlflow_project.run().config.keys() == {"public"}
