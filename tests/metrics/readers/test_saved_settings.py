import enum
import pickle
import types
import zipfile
from pathlib import Path

from syncd.metrics.readers.saved_settings import saved_settings
from tests.support.node import write
from tests.support.nodes import trial_at


class Scheduler(enum.Enum):
    LINEAR = "linear"


class Call:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def save(directory, **arguments):
    """As `torch.save` does."""
    write(directory / "config.json", '{"n_layer": 2, "seed": 0}')
    with zipfile.ZipFile(directory / "training_args.bin", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps(types.SimpleNamespace(**arguments), protocol=2))


def test_the_newest_whole_arguments_are_read_and_nothing_is_called(tmp_path):
    more = {"hub_token": "hunter2", "_n_gpu": 1, "hook": Call(tmp_path / "called")}
    save(tmp_path / "checkpoint-1", seed=7, lr=Scheduler.LINEAR, report_to=[], **more)
    save(tmp_path / "checkpoint-2", seed=8)
    torn = Path(tmp_path, "checkpoint-2/training_args.bin")
    torn.write_bytes(torn.read_bytes()[:60])
    assert saved_settings(trial_at(tmp_path)) == {
        "n_layer": 2, "seed": 7, "lr": "linear", "report_to": "[]", "hub_token": "***", "hook": None
    }  # fmt: skip
    assert not (tmp_path / "called").exists()
