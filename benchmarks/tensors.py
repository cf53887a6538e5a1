"""Rows for the checkpoints of a real training, which train.py has made."""

import shutil
from typing import NamedTuple

from benchmarks.lab import CHECKPOINTS, MIB, digest_of
from benchmarks.tools import TOOLS, Syncd


class Training(NamedTuple):
    title: str
    folder: str
    steps: tuple[int, int] = (50, 100)
    has_adam: bool = True


TRAININGS = {
    "fp32": Training("fp32 weights and Adam", "fp32"),
    "bf16": Training("bf16 weights and Adam", "bf16"),
    "weights": Training("bf16 weights alone", "bf16", has_adam=False),
    "frozen": Training("One `torch.save` file, 86% frozen", "frozen"),
    "far": Training("bf16 weights and Adam, 500 steps apart", "bf16", (50, 550)),
    "far weights": Training("bf16 weights alone, 500 steps apart", "bf16", (50, 550), False),
    "scratch": Training("fp32 weights and Adam, from scratch", "scratch"),
}


def saves(lab, tools, repeats):
    """Two saves of each training. The trainer deletes the first once it has written the second."""
    results, root = {}, lab.directory / "root"
    root.mkdir()
    results["start", "syncd"] = lab.measure(Syncd(lab, "start").store(root))._asdict()
    for number, (key, training) in enumerate(TRAININGS.items()):
        users = {name: TOOLS[name](lab, f"{name}-{number}") for name in tools}
        for save, step in zip(("first", "later"), training.steps, strict=True):
            size = _save(training, step, root / "trial")
            for name, tool in users.items():
                # Settling is no part of the time that the bytes take.
                cost = lab.measure([*tool.store(root), *["--settle", "0"] * (name == "syncd")])
                share = cost.sent_mib * MIB / size
                results[f"{key} {save}", name] = cost._asdict() | {"share": share}
        lab.run(*users["syncd"].restore(copy := lab.directory / "copy"))
        assert digest_of(copy) == digest_of(root), key
        for name in (copy.name, root.name, *(tool.prefix for tool in users.values())):
            lab.discard(name)
    return results


def _save(training, step, trial):
    trial.mkdir(parents=True, exist_ok=True)
    earlier = [*trial.iterdir()]
    saved = (CHECKPOINTS / training.folder).iterdir()
    source = next(path for path in saved if path.stem == f"checkpoint-{step}")
    if source.is_dir():
        left_out = shutil.ignore_patterns(*["optimizer.pt"] * (not training.has_adam))
        shutil.copytree(source, trial / source.name, ignore=left_out, copy_function=shutil.copy)
    else:
        shutil.copy(source, trial)
    for path in earlier:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return sum(path.stat().st_size for path in trial.rglob("*") if path.is_file())
