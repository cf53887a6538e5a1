"""The settings. Each is at once a flag, a SYNCD_* variable, a key of syncd.toml and an argument."""

import dataclasses
import os
import signal
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from syncd.base.timing import Timings
from syncd.base.words import closest
from syncd.config.budget import Budget, budget_for
from syncd.config.units import parse_duration, parse_rate, parse_size
from syncd.console.printed import check_pattern
from syncd.errors import UsageError

_ALL_COMMANDS = ("watch", "run", "doctor")
_TRUTHS = {"1": True, "true": True, "yes": True, "on": True,
           "0": False, "false": False, "no": False, "off": False}  # fmt: skip


@dataclass(frozen=True)
class Option:
    """How a setting is shown and read. `parse` raises `ValueError` with what to give instead."""

    help: str
    metavar: str
    parse: Callable[[Any], Any]
    form: Literal["value", "list", "switch"] = "value"
    panel: str = "Options"
    commands: tuple[str, ...] = _ALL_COMMANDS

    has_commas: bool = False
    """Its values may, so its variable holds one value and no list."""

    is_secret: bool = False


def _option(default: Any, text: str, metavar: str, parse: Callable[[Any], Any], **how: Any) -> Any:
    option = Option(text, metavar, parse, **how)
    return dataclasses.field(
        default=default, repr=not option.is_secret, metadata={"option": option}
    )


def _switch(text: str, **how: Any) -> Any:
    return _option(False, text, "", _truth, form="switch", **how)


def _list(text: str, metavar: str, **how: Any) -> Any:
    return _option((), f"{text} Can be repeated.", metavar, _texts, form="list", **how)


def _text(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, int) and not isinstance(text, bool):
        return str(text)
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError("give a text that is not empty")
    return text


def _texts(value: object) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(map(_text, values)))


def _patterns(value: object) -> tuple[str, ...]:
    return tuple(map(check_pattern, _texts(value)))


def _truth(value: object) -> bool:
    if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
        raise ValueError("give true or false")
    return truth


def _whole(value: object, least: int = 0, otherwise: str = "") -> int:
    text = str(value).strip()
    if not text.isdecimal() or int(text) < least:
        raise ValueError(f"give a whole number of {least} or more{otherwise}")
    return int(text)


def _positive(value: object) -> int:
    return _whole(value, 1)


def _keep(value: object) -> int | str | None:
    words = {"all": None, "auto": "auto"}
    word = str(value).strip().lower()
    return words[word] if word in words else _whole(value, 1, ", or all")


def _period(value: object) -> float:
    if (seconds := parse_duration(value)) <= 0:
        raise ValueError("give more than 0 seconds")
    return seconds


def _or_auto(parse: Callable[[object], int]) -> Callable[[object], int | None]:
    def parse_or_auto(value: object) -> int | None:
        try:
            return None if str(value).strip().lower() == "auto" else parse(value)
        except ValueError as error:
            raise ValueError(f"{error}, or auto") from None

    return parse_or_auto


def _directory(value: object) -> Path:
    return Path(os.path.expanduser(_text(value))).resolve()


def _address(value: object) -> tuple[str, int]:
    host, _, port = _text(value).strip().rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError("give a port, as in 9464, or a host and a port, as in 0.0.0.0:9464")
    return host.strip("[]") or "127.0.0.1", int(port)


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(_did_you_mean(choice, choices) or f"give {' or '.join(choices)}")
        return choice

    return parse


def _signal(value: object) -> int:
    text = str(value).strip().upper()
    name = f"SIG{text.removeprefix('SIG')}"
    try:
        return signal.Signals(int(text)) if text.isdecimal() else signal.Signals[name]
    except (KeyError, ValueError):
        raise ValueError("give a signal, such as SIGTERM or SIGUSR1") from None


def _server(value: object) -> str:
    url = urlsplit(text := _text(value).strip())
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.username:
        raise ValueError("give a URL such as http://127.0.0.1:1338")
    return text


def _trial_name(value: object) -> str:
    name = _text(value).rstrip("/")
    if any(step in {"", ".", ".."} for step in name.split("/")):
        raise ValueError("give a name, or a relative path without . or ..")
    return name


_FILES, _METRICS, _RETENTION = "What to store", "Metrics", "Retention"
_LIMITS, _NEWS = "Limits", "Spot notices and messages"
_OF_RUN = {"panel": "The command", "commands": ("run",)}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checked values. `Settings.of` makes them from values as people give them."""

    root: Path
    timings: Timings = Timings()

    has_command: bool = False
    """This is `syncd run`, which says so itself."""

    to: str | None = _option(None, "A local path or an fsspec URL for snapshots.", "STORE", _text)
    track: tuple[str, ...] = _list("wandb://ENTITY/PROJECT or mlflow://EXPERIMENT.", "URL")
    once: bool = _switch("Make one pass and exit.", commands=("watch",))
    dry_run: bool = _switch("Say what would be done, and write nothing.", commands=("watch",))
    interval: float = _option(30.0, "Time between passes.", "DURATION", _period)
    settle: float = _option(
        2.0, "How long a file must rest if nothing else shows it whole.", "DURATION", parse_duration
    )
    grace: float = _option(25.0, "Time to finish in after a signal.", "DURATION", parse_duration)
    experiment: str | None = _option(
        None, "The name that runs are known by. The store records it.", "NAME", _text
    )
    state: Path | None = _option(
        None, "Where local state is kept; by default on a node-local disk.", "DIR", _directory
    )
    poll: bool = _switch("Scan on a timer, without filesystem events.")
    listen: tuple[str, int] | None = _option(
        None,
        "Serve Prometheus metrics and probes; on loopback by default.",
        "[HOST]:PORT",
        _address,
    )
    log_format: str = _option(
        "text", "How log lines are written.", "text|json", _one_of("text", "json")
    )

    trials: tuple[str, ...] = _list("The directories that are trials.", "GLOB", panel=_FILES)
    trial: str | None = _option(
        None, "The root is one trial, stored under this name.", "NAME", _trial_name, panel=_FILES
    )
    single_run: bool = _switch(
        "Lightning's version_N and the like are attempts of one trial, as under `syncd run`.",
        panel=_FILES,
        commands=("watch", "doctor"),
    )
    checkpoints: tuple[str, ...] = _list(
        "The files or directories that are each one checkpoint.", "GLOB", panel=_FILES
    )
    include: tuple[str, ...] = _list("Store this though it is left out.", "GLOB", panel=_FILES)
    exclude: tuple[str, ...] = _list("Leave this out.", "GLOB", panel=_FILES)
    no_console: bool = _switch(
        "Keep the command's output out of the store and the trackers.", panel=_FILES
    )
    spool_limit: int | None = _option(
        None,
        "Disk for copies and for deleted files still being uploaded; auto is half of what is free.",
        "SIZE|auto",
        _or_auto(parse_size),
        panel=_FILES,
    )

    nodes: int = _option(
        1, "Nodes that each write a part of the checkpoints.", "N", _positive, panel=_FILES
    )
    node_rank: int = _option(
        0, "Which of them this is. Only rank 0 sends metrics.", "R", _whole, panel=_FILES
    )

    metrics: tuple[str, ...] = _list("The files that hold metrics.", "GLOB", panel=_METRICS)
    parse: tuple[str, ...] = _option(
        (),
        "Make rows from printed lines: from the named groups, or from key=value, key: value and "
        "dicts. Can be repeated.",
        "REGEX|auto",
        _patterns,
        form="list",
        has_commas=True,
        panel=_METRICS,
    )
    step_key: str | None = _option(None, "The key that is the step.", "KEY", _text, panel=_METRICS)
    exclude_key: tuple[str, ...] = _list("Send no key like this.", "GLOB", panel=_METRICS)
    no_system_metrics: bool = _switch(
        "Send no samples of the CPU, memory, disk, network and GPUs.",
        panel=_METRICS,
        commands=("run",),
    )

    keep: int | Literal["auto"] | None = _option(
        "auto",
        "Newest snapshots to keep whole; auto keeps checkpoint versions instead.",
        "N|all|auto",
        _keep,
        panel=_RETENTION,
    )
    keep_within: float | None = _option(
        None, "Also keep all snapshots this young.", "DURATION", parse_duration, panel=_RETENTION
    )
    keep_checkpoints: int = _option(
        3, "Also keep each trial's last checkpoint versions.", "N", _whole, panel=_RETENTION
    )
    keep_best: str | None = _option(
        None,
        "Also keep each trial's best checkpoint by this metric, as in loss:min or acc:max, or off.",
        "METRIC",
        _text,
        panel=_RETENTION,
    )

    bandwidth: int | None = _option(
        None,
        "Bytes a second to and from the store, as in 50MB/s; auto is no limit.",
        "RATE|auto",
        _or_auto(parse_rate),
        panel=_LIMITS,
    )
    compress: Literal["auto", "on", "off"] = _option(
        "auto",
        "Code floats and store deltas; auto does so while the link is slower than the CPU.",
        "auto|on|off",
        _one_of("auto", "on", "off"),
        panel=_LIMITS,
    )
    concurrency: int | None = _option(
        None,
        "Chunks of 8 MiB in flight; auto is what the other two limits allow.",
        "N|auto",
        _or_auto(_positive),
        panel=_LIMITS,
    )
    memory: int | None = _option(
        None,
        "Memory for syncd and its transfers, beside its list of files; auto is 200MiB.",
        "SIZE|auto",
        _or_auto(parse_size),
        panel=_LIMITS,
    )

    spot: str | None = _option(
        None,
        "Poll this cloud's spot notice, and start the grace with the time that it leaves.",
        "aws|gcp|azure",
        _one_of("aws", "gcp", "azure"),
        panel=_NEWS,
    )
    spot_endpoint: str | None = _option(
        None,
        "The metadata server, if it is not the cloud's usual one.",
        "URL",
        _server,
        panel=_NEWS,
    )
    on_notice: int = _option(
        signal.SIGTERM, "What the trainer is sent at a spot notice.", "SIGNAL", _signal, panel=_NEWS
    )
    trainer_pid: str | None = _option(
        None,
        "The process that gets it, or a file with its pid; by default, whichever has a metrics log "
        "open.",
        "PID|FILE",
        _text,
        panel=_NEWS,
        commands=("watch",),
    )
    notify: tuple[str, ...] = _list(
        "An Apprise URL to tell when the job ends, is preempted or is in trouble.",
        "URL",
        has_commas=True,
        is_secret=True,
        panel=_NEWS,
    )
    stall: float | None = _option(
        None, "Also tell it when nothing is logged for this long.", "DURATION", _period, panel=_NEWS
    )

    max_restarts: int = _option(0, "Times to start a failed command again.", "N", _whole, **_OF_RUN)
    resume: Literal["auto", "strict", "never"] = _option(
        "auto",
        "Refuse a store that another command line wrote (strict), or any that is used (never).",
        "auto|strict|never",
        _one_of("auto", "strict", "never"),
        **_OF_RUN,
    )
    init_from: str | None = _option(
        None,
        "Another experiment's checkpoint, for SYNCD_INIT_FROM while there is none to resume from.",
        "URL",
        _text,
        **_OF_RUN,
    )
    resume_from: tuple[str, ...] = _list(
        "What SYNCD_RESUME_FROM names: the newest whole match.", "GLOB", **_OF_RUN
    )
    latest_checkpoint: bool = _switch(
        "Restore only the newest checkpoint of each series, and what it names as the best.",
        **_OF_RUN,
    )
    trainer_tracks: bool = _switch(
        "The command logs to the trackers itself: lead it to its run, and send no rows.", **_OF_RUN
    )

    def __post_init__(self) -> None:
        if self.node_rank >= self.nodes:
            raise UsageError(
                f"--node-rank {self.node_rank} does not fit --nodes {self.nodes}",
                f"ranks count from 0, so give --nodes {self.node_rank + 1} or more",
            )
        if self.trial and self.trials:
            raise UsageError(
                "--trial and --trials contradict each other",
                "give --trial if the root is one trial, or --trials if it holds several",
            )
        if self.spot_endpoint and not self.spot:
            raise UsageError("--spot-endpoint needs --spot", "name the cloud that it stands for")
        if self.stall and not self.notify:
            raise UsageError("--stall needs --notify", "give the URL that is to be told")
        self.budget()

    @property
    def is_single_run(self) -> bool:
        return self.single_run or self.trial is not None

    def budget(self) -> Budget:
        return budget_for(
            self.to, bandwidth=self.bandwidth, concurrency=self.concurrency, memory=self.memory
        )

    @classmethod
    def of(cls, root: str | os.PathLike[str], values: Mapping[str, object]) -> Self:
        """A value of None leaves the default."""
        parsed: dict[str, Any] = {
            name: value if _is_ours(name, value) else parse_setting(name, value, flag_of(name))
            for name, value in values.items()
            if value is not None or name not in OPTIONS
        }
        return cls(root=Path(root).expanduser().resolve(), **parsed)


OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Settings) if field.metadata
}


def _is_ours(name: str, value: object) -> bool:
    """No user gives these."""
    return isinstance(value, Timings) or name == "has_command"


def parse_setting(name: str, value: object, origin: str) -> Any:
    """`origin` says in messages where the value came from."""
    if name not in OPTIONS:
        hint = _did_you_mean(name, OPTIONS) or "`syncd watch --help` lists the settings"
        raise UsageError(f"{origin} is not a setting", hint)
    try:
        return OPTIONS[name].parse(value)
    except ValueError as error:
        shown = "that" if OPTIONS[name].is_secret else repr(value)
        raise UsageError(f"{origin} cannot be {shown}", str(error)) from None


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _did_you_mean(word: str, known: Collection[str]) -> str | None:
    return f"did you mean {close}?" if (close := closest(word, known)) else None
