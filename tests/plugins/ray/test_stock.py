"""The stand-ins for Ray's own logger callbacks, and what is pickled of any callback."""

import inspect
import os
import pickle

import pytest

import syncd_ray
from syncd.errors import UsageError
from syncd_ray import MLflowLoggerCallback, SyncdCallback, WandbLoggerCallback
from syncd_ray.callback import standing_in


@pytest.mark.parametrize(
    ("module", "name"), [("wandb", "WandbLoggerCallback"), ("mlflow", "MLflowLoggerCallback")]
)
def test_they_take_rays_arguments_in_rays_order(module, name):
    def arguments(package):
        parameters = inspect.signature(getattr(package, name).__init__).parameters
        return [(parameter.name, parameter.kind) for parameter in parameters.values()]

    assert arguments(syncd_ray) == arguments(pytest.importorskip(f"ray.air.integrations.{module}"))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"upload_checkpoints": True}, "upload_checkpoints"),
        ({"save_checkpoints": True}, "save_checkpoints"),
        ({"mode": "offline"}, "mode"),
        ({"sync_tensorboard": True}, "sync_tensorboard"),
        ({"id": "mine"}, "id"),
        ({"image_kwargs": {"masks": {}}}, r"image_kwargs\['masks'\]"),
        ({"video_kwargs": {"format": "mp4"}}, r"video_kwargs\['format'\]"),
        ({"api_key": "a", "api_key_file": "b"}, "api_key_file"),
        ({"api_key_file": "/nowhere"}, "api_key_file"),
    ],
)
def test_wandb_refuses_by_name(arguments, named):
    with pytest.raises(UsageError, match=rf"\b{named}"):
        WandbLoggerCallback("project", **arguments)


def test_mlflow_refuses_by_name():
    with pytest.raises(UsageError, match="save_artifact"):
        MLflowLoggerCallback(experiment_name="sweep", save_artifact=True)


def test_a_project_or_an_experiment_must_be_named(monkeypatch):
    monkeypatch.delenv("WANDB_PROJECT_NAME", raising=False)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
    with pytest.raises(UsageError, match="project="):
        WandbLoggerCallback()
    with pytest.raises(UsageError, match="experiment_name="):
        MLflowLoggerCallback()


def test_a_key_from_a_file_is_used_and_not_pickled(tmp_path, wandb_project):
    (file := tmp_path / "key").write_text((key := "abcdef0123" * 4) + "\n")
    callback = WandbLoggerCallback(wandb_project.name, api_key_file=str(file), entity="tester")

    callback.setup()

    assert os.environ["WANDB_API_KEY"] == key
    assert key.encode() not in pickle.dumps(callback)


def test_a_password_in_a_url_comes_back_only_from_the_script():
    callback = SyncdCallback(track="mlflow://sweep?uri=http://me:hunter2@127.0.0.1:1")
    pickled = pickle.dumps(callback)

    assert b"hunter2" not in pickled
    with pytest.raises(UsageError, match="restore_or_start"):
        pickle.loads(pickled).setup()
    with standing_in([callback]):
        assert pickle.loads(pickled) is callback


def test_without_arguments_the_variables_count(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNCD_TO", str(tmp_path))
    monkeypatch.setenv("SYNCD_TRACK", "nowhere://a")

    assert SyncdCallback().to == str(tmp_path)
    with pytest.raises(UsageError, match="nowhere"):
        SyncdCallback().setup()
