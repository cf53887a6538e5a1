"""Keeps the results, and writes them into docs/performance.md with a verdict for each target."""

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
    table = ["| Work | syncd | Beside it | Target | Further aim |", "|---|---|---|---|---|"]
    verdicts, profiles = [], {}
    for line in LINES:
        tools = (results.get(line.row) or {}).get("works", {}).get(line.work, {})
        must, aims = (
            [(t, _is_met(t, tools, results)) for t in ts] for ts in (line.must, line.aims)
        )
        peers = [f"{name}: {_cell(figures)}" for name, figures in tools.items() if name != "syncd"]
        own = _cell(tools["syncd"]) if tools else "not measured"
        cells = line.title, own, "<br>".join(peers), _verdicts(must), _verdicts(aims)
        table.append(f"| {' | '.join(cells)} |")
        verdicts += [is_met for _, is_met in must]
        if line.profile and any(is_met is False for _, is_met in must + aims):
            profiles.setdefault(line.profile, line.title)
    summary = f"syncd meets {verdicts.count(True)} of {len(verdicts)} targets. {results['machine']}"
    load = max((row["load"] for row in results.values() if isinstance(row, dict)), default=0)
    summary += f" The highest load average at the start of a row was {load:g}."
    parts = [_wrap(summary), "![The time that each tool takes](performance.svg)", "\n".join(table)]
    if profiles:
        notes = (_wrap(f"- **{title}.** {text}", "  ") for text, title in profiles.items())
        parts += ["### Where a target or an aim is missed", "\n".join(notes)]
    return "\n" + "\n\n".join(parts) + "\n\n"


def _is_met(target, tools, results):
    try:
        return target.figure(tools, results) <= target.most
    except (KeyError, TypeError):
        return None


def _verdicts(judged):
    words = {True: "met", False: "**missed**", None: "not measured"}
    return "<br>".join(f"{target.text}: {words[is_met]}" for target, is_met in judged)


def _cell(figures):
    shown = (name for name in _UNITS if name in figures)
    return ", ".join(
        _UNITS[name].format(chart.number(figures[name]))
        for name in shown
        if figures[name] >= 0.05 or name != "sent_mib"
    )


def _wrap(text, indent=""):
    return textwrap.fill(text, 104, subsequent_indent=indent, break_on_hyphens=False)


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
