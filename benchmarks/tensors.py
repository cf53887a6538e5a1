"""Rows for the checkpoints of a real training, which train.py has made."""

import shutil
from collections import defaultdict
from itertools import product
from typing import NamedTuple

from benchmarks.lab import CHECKPOINTS, KIB, MIB, digest_of, summary, write_weights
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
    """Two saves of each training. Only syncd is repeated, with its start-up measured in between."""
    costs, sizes, root = defaultdict(list), {}, lab.directory / "root"
    for repeat, (number, (key, training)) in product(range(repeats), enumerate(TRAININGS.items())):
        for name, cost in _start_up(lab, f"start-{repeat}-{number}"):
            costs[name, "syncd"].append(cost)
        names = ["syncd"] if repeat else tools
        users = {name: TOOLS[name](lab, f"{name}-{repeat}-{number}") for name in names}
        for save, step in zip(("first", "later"), training.steps, strict=True):
            sizes[f"{key} {save}"] = _save(training, step, root / "trial")
            for name, tool in users.items():
                costs[f"{key} {save}", name].append(lab.measure(_store(tool, root)))
        lab.run(*users["syncd"].restore(copy := lab.directory / "copy"))
        assert digest_of(copy) == digest_of(root), key
        for name in (copy.name, root.name, *(tool.prefix for tool in users.values())):
            lab.discard(name)
    results = summary(costs)
    for (work, _), figures in results.items():
        if work in sizes:
            figures["share"] = figures["sent_mib"] * MIB / sizes[work]
    return results


def _start_up(lab, name):
    """What takes as long for any checkpoint: two saves that are just large enough to be coded."""
    tool, root = Syncd(lab, name), lab.directory / f"root-{name}"
    for step, save in enumerate(("first", "later"), 1):
        shutil.rmtree(root, ignore_errors=True)
        write_weights(root / f"trial/checkpoint-{step}.pt", (128 + step) * KIB)
        yield f"start {save}", lab.measure(_store(tool, root))


def _store(tool, root):
    """Settling is no part of the time that the bytes take."""
    return [*tool.store(root), *["--settle", "0"] * isinstance(tool, Syncd)]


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
