"""Finds the trainer beside a sidecar, to pass a spot notice on to it."""

import contextlib
import logging
import signal
from pathlib import Path

import psutil

from syncd.capture.logs import LogFormat, log_format
from syncd.config.settings import Settings
from syncd.metrics.readers import Catalog

log = logging.getLogger(__name__)


def signal_trainers(settings: Settings) -> list[psutil.Process]:
    """Returns those that have got the signal."""
    told, name = [], signal.Signals(settings.on_notice).name
    try:
        found = [_named(settings.trainer_pid)] if settings.trainer_pid else _writers(settings)
    except (OSError, ValueError, psutil.Error) as error:
        log.warning("cannot find the trainer of --trainer-pid %s: %s", settings.trainer_pid, error)
        return []
    if not found:
        log.warning("no process has a metrics log open, so none gets %s; give --trainer-pid", name)
    for process in found:
        try:
            process.send_signal(settings.on_notice)
        except psutil.Error:
            log.warning("cannot send %s to pid %d; run syncd as its user", name, process.pid)
        else:
            log.info("sent %s to the trainer, pid %d", name, process.pid)
            told.append(process)
    return told


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _named(pid_or_file: str) -> psutil.Process:
    pid = int(pid_or_file if pid_or_file.isdecimal() else Path(pid_or_file).read_bytes())
    if pid < 1:
        raise ValueError(f"{pid} is no process")
    return psutil.Process(pid)


def _writers(settings: Settings) -> list[psutil.Process]:
    """Not of console logs, which `tee` writes, and not the workers that have inherited a log."""
    root, catalog = settings.root, Catalog(settings.metrics)

    def is_a_log(path: Path) -> bool:
        is_inside = path.is_relative_to(root) and log_format(path.name) is not LogFormat.CONSOLE
        return is_inside and catalog.is_metrics(str(path.relative_to(root)))

    parents = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):  # it has ended, or is another user's
            files = (file for file in process.open_files() if getattr(file, "mode", "r") != "r")
            if any(is_a_log(Path(file.path)) for file in files):
                parents[process] = process.ppid()
    pids = {process.pid for process in parents}
    return [process for process, parent in parents.items() if parent not in pids]
