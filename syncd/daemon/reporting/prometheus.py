"""A report in Prometheus' text format. No label names a trial, so a sweep adds no series."""

from collections import Counter
from collections.abc import Mapping
from typing import get_args

from syncd.daemon.reporting.report import Report, TrialState


def exposition(report: Report, *, is_healthy: bool) -> str:
    trials = report.trials
    states = Counter(trial.state for trial in trials)
    done, total = report.upload

    def rows(kind: str) -> dict[str, float]:
        sums: Counter[str] = Counter()
        for run in (run for trial in trials for run in trial.runs):
            sums[_label("tracker", run.tracker)] += getattr(run, kind)
        return dict(sums)

    gauges: list[tuple[str, str, float | Mapping[str, float]]] = [
        ("safe", "1 if all is stored and delivered.", int(report.status().is_safe)),
        ("healthy", "1 if /healthz is green.", int(is_healthy)),
        ("start_time_seconds", "When the daemon started.", report.started),
        ("snapshot", "The number of the newest snapshot.", report.snapshot or 0),
        (
            "last_snapshot_timestamp_seconds",
            "When a snapshot last changed a trial of this root.",
            max((trial.snapshot_time or 0 for trial in trials), default=0),
        ),
        (
            "trials",
            "Trials by state.",
            {_label("state", state): states[state] for state in get_args(TrialState)},
        ),
        (
            "waiting_items",
            "Files and checkpoints not stored.",
            sum(t.waiting_count for t in trials),
        ),
        ("waiting_bytes", "The size of those.", sum(trial.waiting_size for trial in trials)),
        ("upload_remaining_bytes", "What is left of the uploads on their way.", total - done),
        ("rows_delivered", "Rows that the tracker shows.", rows("delivered")),
        ("rows_pending", "Rows that it does not show yet.", rows("pending")),
        ("rows_refused", "Rows that it refused.", rows("refused")),
    ]
    lines = []
    for name, meaning, samples in gauges:
        lines += [f"# HELP syncd_{name} {meaning}", f"# TYPE syncd_{name} gauge"]
        by_label = samples if isinstance(samples, Mapping) else {"": samples}
        lines += [f"syncd_{name}{label} {value}" for label, value in by_label.items()]
    return "\n".join(lines) + "\n"


def _label(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{{{name}="{escaped}"}}'
