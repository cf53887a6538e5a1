"""The lines of docs/performance.md, and the targets that a run of the benchmarks reports on."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.lab import MIB
from benchmarks.tensors import TRAININGS

LINK = 50e6
"""Bytes a second."""


class Target(NamedTuple):
    text: str
    most: float

    figure: Callable
    """Of the line's figures by tool, and of all works of its row. It is met at `most` or less."""


class Line(NamedTuple):
    title: str
    row: str
    work: str
    targets: tuple[Target, ...] = ()


def verdicts(results):
    for line in (*LINES, *_SAVES):
        works = (results.get(line.row) or {}).get("works", {})
        for target in line.targets:
            try:
                figure = target.figure(works[line.work], works)
            except KeyError:
                continue  # it was not measured
            verdict = "met" if figure <= target.most else "MISSED"
            yield f"{verdict:<6} {line.title}: {target.text} {figure:.3g} of {target.most:.3g}"


def _own(figure, most):
    return Target(figure, most, lambda tools, _: tools["syncd"][figure])


def _against(rival, most, figure="seconds", work=None):
    def ratio(tools, works):
        return tools["syncd"][figure] / (works[work] if work else tools)[rival][figure]

    return Target(f"{figure} against {work or rival}", most, ratio)


def _slowness(rival, most):
    def ratio(tools, _):
        return tools[rival]["points_a_second"] / tools["syncd"]["points_a_second"]

    return Target(f"time against {rival}", most, ratio)


def _beyond_the_bytes(save, tools, works):
    own, start = tools["syncd"], works[f"start {save}"]["syncd"]
    return own["seconds"] - start["seconds"] - 1.15 * own["sent_mib"] * MIB / LINK


_SHARES = {
    "fp32": (0.85, 0.8),
    "bf16": (0.69, 0.5),
    "weights": (0.69, 0.1),
    "frozen": (0.45, 0.14),
}
_SAVES = [
    Line(
        f"{TRAININGS[key].title}, {save} save",
        "link",
        f"{key} {save}",
        (
            _own("share", most),
            Target("seconds beyond 1.15 x its bytes' time", 0, partial(_beyond_the_bytes, save)),
        ),
    )
    for key, shares in _SHARES.items()
    for save, most in zip(("first", "later"), shares, strict=True)
]
_MEMORY = _own("peak_mib", 200)


def _uploads(row, suffix):
    small = _against("restic", 1.5), _own("requests", 15)
    return [
        Line(
            f"Store 1 GiB{suffix}", row or "checkpoint", "store", (_against("s5cmd", 1.2), _MEMORY)
        ),
        Line(f"Store 5,000 files of 4 KiB{suffix}", row or "small", "small", small),
    ]


LINES = [
    *_uploads(None, ""),
    Line(
        "5,000 files of 4 KiB, by a running daemon",
        "small",
        "pass",
        (_against("restic", 1, work="small"),),
    ),
    Line("Restore 1 GiB, and `sync`", "checkpoint", "restore", (_against("s5cmd", 1.5), _MEMORY)),
    *_uploads("distant", ", 30 ms away"),
    *_uploads("tls", ", over TLS"),
    Line("The same 64 MiB in 10 trials", "frozen", "store", (_own("sent_mib", 65),)),
    Line("Store 10 GiB with `--compress on`", "large", "store", (_own("peak_mib", 256),)),
    Line("Restore those", "large", "restore", (_own("peak_mib", 256),)),
    Line(
        "A log grown to 100 MB over 1,000 snapshots",
        "log",
        "log",
        (_own("times_its_size_sent", 3), _own("requests_to_restore", 100)),
    ),
    *(
        Line(
            f"A checkpoint of {size}, from its marker until it is safe",
            "safe",
            size,
            (_own("seconds", 5),),
        )
        for size in ("1 MiB", "10 MiB")
    ),
    *(
        Line(
            f"8 shards of {size} on a slow link, from their end",
            "overlap",
            size,
            (_own("seconds", 8),),
        )
        for size in ("10 MiB", "100 MiB")
    ),
    Line("Store 25,000 files in one folder", "folder", "25000"),
    Line(
        "Store 250,000 files in one folder",
        "folder",
        "250000",
        (_against("syncd", 12, "cpu_seconds", "25000"), _own("peak_mib", 300)),
    ),
    Line("`run` on a new node, 100 checkpoints", "node", "100"),
    Line("`run` on a new node, 1,000 checkpoints", "node", "1000", (_own("cpu_seconds", 8),)),
    Line("Store 100 trials, 10,000 files", "trials", "store 100"),
    Line("Restart among those, unchanged", "trials", "restart 100"),
    Line(
        "Store 1,000 trials, 100,000 files", "trials", "store 1000", (_own("seconds", 20), _MEMORY)
    ),
    Line("Restart among those, unchanged", "trials", "restart 1000", (_own("cpu_seconds", 5),)),
    Line(
        "Those, idle",
        "sweep",
        "idle",
        (_own("requests", 0), _own("percent_of_a_core", 0.3), _MEMORY),
    ),
    Line(
        "One line added to a 200 MB log among those",
        "sweep",
        "line",
        (_own("requests", 4), _own("sent_kib", 128)),
    ),
    Line("100 of them active, one pass", "sweep", "active", (_own("requests", 5),)),
    Line(
        "A trainer writing 10,000 lines a second", "lines", "lines", (_own("percent_of_a_core", 5),)
    ),
    Line("A row written, until MLflow shows it", "latency", "latency", (_own("p95", 3),)),
    Line(
        "A backlog of 100,000 points to MLflow",
        "backlog",
        "backlog",
        (_slowness("log_metric", 1 / 20), _slowness("log_batch", 1 / 0.8)),
    ),
    Line("Copies of a live trainer", "torn", "copies", (_own("unusable", 0),)),
    Line("`syncd --help`", "help", "help", (_own("seconds", 0.3),)),
]
