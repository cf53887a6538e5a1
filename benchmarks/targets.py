"""The lines of the table: what was measured, and what syncd must reach and aims for."""

from collections.abc import Callable
from typing import NamedTuple


class Target(NamedTuple):
    text: str
    most: float

    figure: Callable
    """Of the line's figures by tool, and of all results. It is met at `most` or less."""


class Line(NamedTuple):
    title: str
    row: str
    work: str
    must: tuple[Target, ...] = ()
    aims: tuple[Target, ...] = ()

    profile: str = ""
    """Where the cost goes. It is shown while a target or an aim is missed."""


def _own(text, figure, most):
    return Target(text, most, lambda tools, _: tools["syncd"][figure])


def _time(text, rival, most):
    return Target(text, most, lambda tools, _: tools["syncd"]["seconds"] / tools[rival]["seconds"])


def _rate(text, rival, times):
    def slowness(tools, _):
        return tools[rival]["points_a_second"] / tools["syncd"]["points_a_second"]

    return Target(text, 1 / times, slowness)


def _linear(work):
    def times(tools, results):
        return tools["syncd"]["seconds"] / results["checkpoint"]["works"][work]["syncd"]["seconds"]

    return Target("12 x the time of 1 GiB", 12, times)


def _growth(tools, results):
    smaller = results["folder"]["works"]["25000"]
    return tools["syncd"]["cpu_seconds"] / smaller["syncd"]["cpu_seconds"]


_SOON = (_own("5 s", "seconds", 5),)
_OVERLAPPED = (_own("8 s", "seconds", 8),)
_TEN_TIMES = (Target("12 x the CPU of 25,000", 12, _growth), _own("300 MiB", "peak_mib", 300))
_MEMORY = _own("200 MiB", "peak_mib", 200)
_TRANSFER = (_time("1.2 x s5cmd's time", "s5cmd", 1.2), _MEMORY)
_FASTER = (_time("faster than s5cmd", "s5cmd", 1),)

_STORING = "syncd takes a second to load its S3 client. The rest is copying and hashing."
_RESTORING = (
    "syncd checks every byte and waits until the files are on the disk, and s5cmd does neither. "
    "The figure for `dd` is what the disk alone takes."
)
_NEXT = "syncd reads and hashes the whole GiB to find what changed."
_SMALL = (
    "syncd's start alone takes most of restic's time. Each file then costs about 0.3 ms on one "
    "core, to check that no one is writing it, to read it and to record it."
)
_MANY = (
    "Each file costs about 0.3 ms when it is first stored, and a sixth of that at a restart, "
    "where syncd compares it with the store's newest snapshot. That work runs on one core."
)
_IDLE = (
    "The memory is the list of files, beside some 70 MiB of program. The CPU goes to watching the "
    "logs and to a full scan every five minutes."
)


def _uploads(row, suffix):
    small = _time("restic's time", "restic", 1), _own("15 requests", "requests", 15)
    following = _own("120 MiB sent", "sent_mib", 120), _time("half restic's time", "restic", 0.5)
    return [
        Line(f"Store 1 GiB{suffix}", row or "checkpoint", "store", _TRANSFER, _FASTER, _STORING),
        Line(f"Next one, 10% changed{suffix}", row or "checkpoint", "next", following, (), _NEXT),
        Line(
            f"5,000 files of 4 KiB{suffix}",
            row or "small",
            "small",
            small,
            (_time("10 x faster than s5cmd", "s5cmd", 0.1),),
            _SMALL,
        ),
    ]


LINES = [
    *_uploads(None, ""),
    Line("Restore 1 GiB", "checkpoint", "restore", _TRANSFER, _FASTER, _RESTORING),
    Line("Store 10 GiB", "large", "store", (_linear("store"), _MEMORY)),
    Line("Restore 10 GiB", "large", "restore", (_linear("restore"), _MEMORY)),
    *_uploads("distant", ", 30 ms away"),
    *_uploads("tls", ", over TLS"),
    Line("The same 64 MiB in 10 trials", "frozen", "store", (_own("stored once", "sent_mib", 65),)),
    Line(
        "A log grown to 100 MB over 1,000 snapshots",
        "log",
        "log",
        (
            _own("3 x its size sent", "times_its_size_sent", 3),
            _own("100 requests to restore", "requests_to_restore", 100),
        ),
    ),
    *(
        Line(f"A checkpoint of {size}, from its marker until it is safe", "safe", size, _SOON)
        for size in ("1 MiB", "10 MiB")
    ),
    *(
        Line(f"8 shards of {size} on a slow link, from their end", "overlap", size, _OVERLAPPED)
        for size in ("10 MiB", "100 MiB")
    ),
    Line("Store 25,000 files in one folder", "folder", "25000"),
    Line("Store 250,000 files in one folder", "folder", "250000", _TEN_TIMES),
    Line("`run` on a new node, 100 checkpoints", "node", "100"),
    Line(
        "`run` on a new node, 1,000 checkpoints",
        "node",
        "1000",
        (_own("8 s CPU", "cpu_seconds", 8),),
    ),
    Line("Store 100 trials, 10,000 files", "trials", "store 100"),
    Line("Restart among those, unchanged", "trials", "restart 100"),
    Line(
        "Store 1,000 trials, 100,000 files",
        "trials",
        "store 1000",
        (_own("20 s", "seconds", 20), _MEMORY),
        profile=_MANY,
    ),
    Line(
        "Restart among those, unchanged",
        "trials",
        "restart 1000",
        (_own("5 s CPU", "cpu_seconds", 5),),
        profile=_MANY,
    ),
    Line(
        "Those, idle",
        "sweep",
        "idle",
        (
            _own("no request", "requests", 0),
            _own("0.3% of a core", "percent_of_a_core", 0.3),
            _MEMORY,
        ),
        (_own("0.2% of a core", "percent_of_a_core", 0.2), _own("100 MiB", "peak_mib", 100)),
        _IDLE,
    ),
    Line(
        "One line added to a 200 MB log among those",
        "sweep",
        "line",
        (_own("4 requests", "requests", 4), _own("128 KiB", "sent_kib", 128)),
        profile="One of the commits also rewrote pages of the table.",
    ),
    Line("100 of them active, one pass", "sweep", "active", (_own("5 requests", "requests", 5),)),
    Line(
        "A trainer writing 10,000 lines a second",
        "lines",
        "lines",
        (_own("5% of a core", "percent_of_a_core", 5),),
    ),
    Line(
        "A row written, until MLflow shows it",
        "latency",
        "latency",
        (_own("3 s at p95", "p95", 3),),
        (_own("1 s", "p95", 1),),
        "A row waits for the next scan, of which there are two a second, and then for the next "
        "send.",
    ),
    Line(
        "A backlog of 100,000 points to MLflow",
        "backlog",
        "backlog",
        (
            _rate("20 x `log_metric`", "log_metric", 20),
            _rate("80% of `log_batch`", "log_batch", 0.8),
        ),
        profile="The server sets the pace. syncd is timed with its start and its reading of the "
        "log, and sends an id with each row, which is one more point for every ten.",
    ),
    Line("Copies of a live trainer", "torn", "copies", (_own("none unusable", "unusable", 0),)),
    Line("`syncd --help`", "help", "help", (_own("0.3 s", "seconds", 0.3),)),
]
