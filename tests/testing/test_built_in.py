"""Every built-in plugin passes the suite that other authors get."""

import json

import pytest

from syncd import testing
from syncd.base import registry
from syncd.testing import SampleLog, SampleSave
from tests.metrics.readers.support import scalar_event, wandb_log
from tests.support.contract import ProjectContract
from tests.support.trackers import MlflowProject, WandbProject

POINTS = [(1, 0.75), (2, 0.25)]
ROWS = [{"step": step, "loss": loss} for step, loss in POINTS]
RESULTS = [{"training_iteration": step, "loss": loss, "timestamp": 2e9} for step, loss in POINTS]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


LOGS = {
    "csv": ("metrics.csv", b"\xef\xbb\xbfstep;loss\r\n1;0,75\r\n2;0,25"),
    "huggingface": ("trainer_state.json", json.dumps({"log_history": ROWS}, indent=2).encode()),
    "json": ("history.json", json.dumps(ROWS, indent=2).encode()),
    "jsonl": ("metrics.jsonl", lines(ROWS)),
    "offline": ("wandb/offline-run-20260101_100000-a/run-a.wandb", wandb_log(ROWS)),
    "ray": ("result.json", lines(RESULTS)),
    "tensorboard": (
        "events.out.tfevents.1.host",
        b"".join(scalar_event(step, value=loss) for step, loss in POINTS),
    ),
}

# The name of a checkpoint, and its writes. "#" stands for the step, and "@" for the name.
SAVES = {
    "dcp": ("step_#", [("@/__0_0.distcp", "a"), ("@/__1_0.distcp", "b"), ("@/.metadata", "m")]),
    "deepspeed": (
        "global_step#",
        [("@/mp_rank_00_model_states.pt", "a"), ("@/optim_states.pt", "b"), ("latest", "@")],
    ),
    "file": ("epoch=#.ckpt", [("@", "a")]),
    "generic": ("step_#", [("@/model-00001-of-00002.pt", "a"), ("@/model-00002-of-00002.pt", "b")]),
    "huggingface": (
        "checkpoint-#",
        [
            ("@/config.json", "{}"),
            ("@/model.safetensors", "a"),
            ("@/training_args.bin", "b"),
            ("@/optimizer.pt", "c"),
            ("@/trainer_state.json", '{"global_step"'),
            ("@/trainer_state.json", '{"global_step": #}'),
        ],
    ),
    "orbax": (
        "#",
        [
            ("@/_CHECKPOINT_METADATA", '{"commit_timestamp_nsecs": null}'),
            ("@/state/manifest.ocdbt", "a"),
            ("@/_CHECKPOINT_METADATA", '{"commit_timestamp_nsecs": 1}'),
        ],
    ),
    "ray": (
        "checkpoint_0000#",
        [
            ("result.json", '{"checkpoint_dir_name": null}\n'),
            ("@/model.pt", "a"),
            ("@/optimizer.pt", "b"),
            ("result.json", '{"checkpoint_dir_name": "@"}\n'),
            (
                "checkpoint_manager_snapshot.json",
                '{"checkpoint_results": [{"checkpoint_dir_name": "@"}]}',
            ),
        ],
    ),
}


class TestReaders(testing.ReaderContract):
    @pytest.fixture(params=LOGS)
    def name(self, request):
        return request.param

    @pytest.fixture
    def reader(self, name):
        return registry.load("syncd.readers", name)()

    @pytest.fixture
    def sample(self, name):
        return SampleLog(*LOGS[name], "loss", POINTS)


class TestKinds(testing.CheckpointKindContract):
    @pytest.fixture(params=SAVES)
    def name(self, request):
        return request.param

    @pytest.fixture
    def kind(self, name):
        return registry.load("syncd.checkpoints", name)()

    @pytest.fixture
    def saves(self, name):
        def save(step):
            def fill(text):
                return text.replace("@", pattern).replace("#", step)

            return SampleSave(fill("@"), [(fill(p), fill(data).encode()) for p, data in writes])

        pattern, writes = SAVES[name]
        return [save("10"), save("20")]


@pytest.mark.slow
class TestTrackers(ProjectContract):
    @pytest.fixture(scope="class", params=["mlflow", "wandb"])
    @classmethod
    def url(cls, request):
        if request.param == "mlflow":
            cls.project = MlflowProject(request.getfixturevalue("mlflow_uri"))
        else:
            cls.project = WandbProject(request.getfixturevalue("wandb_server"))
            cls.project.control(graphql_per_minute=0)  # only the core keeps to a budget
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("WANDB_API_KEY", "0123456789" * 4)
            yield cls.project.url


def test_none_is_left_out():
    built_in = {plugin.name for plugin in registry.survey() if plugin.package == "syncd"}
    assert built_in == {*LOGS, *SAVES, "mlflow", "wandb"}
