"""The frameworks that are run for real, and what their trainers count as a save."""

import os
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
ENVIRONMENTS = Path(
    os.environ.get("SYNCD_TEST_ENVIRONMENTS", HERE.parents[1] / ".tools/frameworks")
)
QUIET = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TORCHDYNAMO_DISABLE": "1",
}


class Framework(NamedTuple):
    """Its trainer prints `step 1` to `step 6`, and saves into `out` after each even step."""

    environment: str
    packages: str
    second_save: str
    """A glob that matches once the second save is finished."""

    saves: tuple[str, ...]
    """One pattern for the paths of each series. Paths with the same groups are one save."""

    exports: tuple[str, ...] = ()
    """Patterns for files that must be whole too, and are not what a trainer resumes from."""

    pointer: tuple[str, str] | None = None
    """A pattern for its path, and one whose group finds in its text the save that it names."""

    is_unmarked: bool = False
    """Nothing tells a part of its first save from a finished one."""

    script: str = ""


_TRAINER = {
    "second_save": "checkpoint-4/trainer_state.json",
    "saves": (r"checkpoint-(\d+)",),
    "exports": (r"\w*model\.safetensors",),
    "pointer": (r"checkpoint-\d+/trainer_state\.json", r'"best_model_checkpoint": "out/(.*?)"'),
}
FRAMEWORKS = {
    "huggingface": Framework("torch", "transformers", **_TRAINER),
    "peft": Framework("torch", "peft transformers", script="huggingface.py peft", **_TRAINER),
    "accelerate": Framework(
        "torch",
        "accelerate",
        "checkpoints/checkpoint_1/random_states_0.pkl",
        (r"checkpoints/checkpoint_(\d+)",),
        is_unmarked=True,
    ),
    "lightning": Framework(
        "torch",
        "lightning",
        "*/*/checkpoints/*step=4.ckpt",
        (r".*/epoch=\d+-step=(\d+)\.ckpt", r".*/last\.ckpt"),
    ),
    "lightning_link": Framework(
        "torch",
        "lightning",
        "*/*/checkpoints/*step=4.ckpt",
        (r".*/epoch=\d+-step=(\d+)\.ckpt",),
        script="lightning.py link",
    ),
    "dcp": Framework("torch", "torch", "step_4/.metadata", (r"step_(\d+)",)),
    "deepspeed": Framework(
        "torch", "deepspeed", "global_step4", (r"global_step(\d+)",), pointer=("latest", "(.+)")
    ),
    "keras": Framework(
        "tensorflow",
        "keras tensorflow-cpu",
        "checkpoints/epoch_2.keras",
        (r"checkpoints/epoch_(\d+)\.keras", r"backup/latest\.weights\.h5"),
        # Keras loads the backup's weights without the file that has their epoch.
        exports=(r"model\.keras", r"backup/training_metadata\.json"),
    ),
    "tensorflow": Framework(
        "tensorflow",
        "tensorflow-cpu",
        "ckpt-2.index",
        (r"ckpt-(\d+)\.(?:index|data-\d+-of-\d+)",),
        pointer=("checkpoint", r'model_checkpoint_path: "(.*?)"'),
        is_unmarked=True,
    ),
    "orbax": Framework("jax", "orbax-checkpoint jax", "4", (r"(\d+)",)),
    "stable_baselines3": Framework(
        "torch",
        "stable-baselines3",
        "checkpoints/rl_model_vecnormalize_4_steps.pkl",
        (r"checkpoints/rl_model_\D*(\d+)_steps\.(?:zip|pkl)",),
        exports=(r"model\.zip",),
        is_unmarked=True,
    ),
    "mmengine": Framework(
        "torch",
        "mmengine",
        "epoch_2.pth",
        (r"epoch_(\d+)\.pth",),
        pointer=("last_checkpoint", r"\$ROOT/(.+)"),
    ),
    "ignite": Framework("torch", "pytorch-ignite", "checkpoint_2.pt", (r"checkpoint_(\d+)\.pt",)),
}


def python_of(name):
    return ENVIRONMENTS / FRAMEWORKS[name].environment / "bin/python"


def script_of(name):
    script, *arguments = (FRAMEWORKS[name].script or f"{name}.py").split()
    return [HERE / "trainers" / f"train_{script}", *arguments]


def variables(name, home):
    """No credentials or settings of the developer's reach a framework."""
    path = f"{python_of(name).parent}:{os.environ['PATH']}"
    built = str(ENVIRONMENTS / "extensions")  # or DeepSpeed would compile at each start
    return {"PATH": path, "HOME": str(home), "TORCH_EXTENSIONS_DIR": built, **QUIET}
