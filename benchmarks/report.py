"""Keeps the results, and writes them into docs/performance.md."""

import json
import os
import platform
import re
import textwrap
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import chart, lab
from benchmarks.targets import LINES
from benchmarks.tensors import TRAININGS

_RESULTS = Path(__file__).with_name("results.json")
_PAGE = Path(__file__).parents[1] / "docs/performance.md"
_GENERATED = re.compile(r"(?s)(<!-- `make bench` writes from here -->\n).*(<!-- to here -->)")
_UNITS = {
    "seconds": "{} s",
    "cpu_seconds": "{} s CPU",
    "percent_of_a_core": "{}% of a core",
    "peak_mib": "{} MiB",
    "requests": "{} req",
    "sent_mib": "{} MiB sent",
    "sent_kib": "{} KiB sent",
    "times_its_size_sent": "{} x its size sent",
    "requests_to_restore": "{} req to restore",
    "median": "median {} s",
    "p95": "p95 {} s",
    "points_a_second": "{} points/s",
    "percent_unusable": "{}% unusable",
}


def save(row, result):
    """Replace a row's figures. A row that failed has None, and shows as not measured."""
    results = json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}
    results |= {row: result, "machine": _machine()}
    _RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    text = render(results)
    _PAGE.write_text(_GENERATED.sub(lambda found: found[1] + text + found[2], _PAGE.read_text()))
    _PAGE.with_suffix(".svg").write_text(chart.draw(results))


def render(results):
    def works(row):
        return (results.get(row) or {}).get("works", {})

    def pair(row, key, tool, figure, form):
        saves = (works(row).get(f"{key} {save}", {}).get(tool) for save in ("first", "later"))
        return ", ".join(form.format(save[figure]) if save else "?" for save in saves)

    def of_saves(figure, form, columns):
        rows = (
            [training.title, *(pair(row, key, tool, figure, form) for _, row, tool in columns)]
            for key, training in TRAININGS.items()
        )
        return _table(["Checkpoint", *(title for title, _, _ in columns)], rows)

    copiers = ("syncd", "s5cmd", "rclone", "restic")
    lines = [(line.title, works(line.row).get(line.work, {})) for line in LINES]
    others = [*copiers[1:], "pyarrow"]
    compared = (
        [title, _cell(tools["syncd"]), *(_brief(tools.get(name)) for name in others)]
        for title, tools in lines
        if "restic" in tools
    )
    alone = ([title, _with_the_rest(tools)] for title, tools in lines if "restic" not in tools)
    start_up = pair("link", "start", "syncd", "seconds", "{:.1f}")
    shares = [("syncd", "link", "syncd"), ("syncd on loopback", "tensors", "syncd")]
    parts = [
        _wrap(results["machine"]),
        "### Real checkpoints",
        "The share of a checkpoint's bytes that is sent, for the first save and for the next one.\n"
        "s5cmd and rclone send them all.",
        of_saves("share", "{:.2f}", [*shares, ("restic", "link", "restic")]),
        "Seconds for the same two saves, on a link of 50 MB/s. Those of syncd include its\n"
        f"start-up: a checkpoint of 128 KiB takes {start_up}.",
        of_saves("seconds", "{:.1f}", [(tool, "link", tool) for tool in copiers]),
        "And on loopback, where a process's start is much of the time:",
        of_saves("seconds", "{:.1f}", [(tool, "tensors", tool) for tool in copiers]),
        "### Beside other tools",
        "![The time that each tool takes](performance.svg)",
        _table(["Work", "syncd", *others], compared),
        "### At scale",
        _table(["Work", "syncd"], alone),
    ]
    return "\n" + "\n\n".join(parts) + "\n\n"


def _table(titles, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def _brief(figures):
    return _cell({n: figures[n] for n in ("seconds", "percent_unusable") if n in (figures or ())})


def _with_the_rest(tools):
    rest = [f"`{name}`: {_cell(figures)}" for name, figures in tools.items() if name != "syncd"]
    return "; ".join([_cell(tools["syncd"]), *rest]) if tools else "not measured"


def _cell(figures):
    shown = (name for name in _UNITS if name in figures)
    return ", ".join(
        _UNITS[name].format(chart.number(figures[name]))
        for name in shown
        if figures[name] >= 0.05 or name != "sent_mib"
    )


def _wrap(text):
    return textwrap.fill(text, 104, break_on_hyphens=False)


def _machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    memory = psutil.virtual_memory().total / lab.GIB
    tools = [_version_of(name) for name in ("minio-server", "s5cmd", "rclone", "restic")]
    tools += [f"{name} {version(name)}" for name in ("pyarrow", "mlflow")]
    return (
        f"The machine had {len(os.sched_getaffinity(0))} cores ({processor}), which the servers "
        f"shared, and {memory:.0f} GiB of memory. It ran Python {platform.python_version()}, "
        f"{', '.join(tools)}."
    )


def _version_of(tool):
    """As conda recorded it, since s5cmd's build does not know its own."""
    record = next(lab.TOOLS.glob(f"conda-meta/{tool}-[0-9]*.json"))
    return f"{tool} {json.loads(record.read_text())['version']}"
