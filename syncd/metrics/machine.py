"""Measures the machine, through psutil and NVIDIA's management library."""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil

from syncd.metrics.protocol import Gpu, Sample

log = logging.getLogger(__name__)

_T = TypeVar("_T")


class Machine:
    """Use it from one thread: psutil counts the CPU's time since that thread last asked."""

    def __init__(self, root: Path) -> None:
        self._disk = str(next(path for path in (root, *root.parents) if os.path.ismount(path)))
        self._network = _network()
        self._nvml = _start_nvml()
        psutil.cpu_percent()

    def sample(self) -> Sample:
        memory, disk = psutil.virtual_memory(), psutil.disk_usage(self._disk)
        sent, received = _network()
        return Sample(
            time=time.time(),
            cpu_percent=psutil.cpu_percent(),
            memory_used=memory.total - memory.available,
            memory_total=memory.total,
            disk=self._disk,
            disk_used=disk.used,
            disk_total=disk.used + disk.free,
            network_sent=max(0, sent - self._network[0]),
            network_received=max(0, received - self._network[1]),
            gpus=_gpus(self._nvml) if self._nvml else (),
        )


def _network() -> tuple[int, int]:
    counters = psutil.net_io_counters()
    return (counters.bytes_sent, counters.bytes_recv) if counters else (0, 0)


def _start_nvml() -> Any:
    try:
        import pynvml
    except ImportError:
        if os.path.exists("/dev/nvidiactl"):
            log.info("to chart the GPUs, install nvidia-ml-py")
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        log.debug("no GPU is measured: %s", error)
        return None
    return pynvml


def _gpus(nvml: Any) -> tuple[Gpu, ...]:
    def ask(question: Callable[..., _T], *arguments: object) -> _T | None:
        """Each model answers only some questions, and one that has left the bus none."""
        with contextlib.suppress(nvml.NVMLError):
            return question(*arguments)
        return None

    def gpu(index: int) -> Gpu:
        if (device := ask(nvml.nvmlDeviceGetHandleByIndex, index)) is None:
            return Gpu(index)
        rates = ask(nvml.nvmlDeviceGetUtilizationRates, device)
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, device)
        power = ask(nvml.nvmlDeviceGetPowerUsage, device)
        limit = ask(nvml.nvmlDeviceGetEnforcedPowerLimit, device)
        return Gpu(
            index,
            percent=rates.gpu if rates else None,
            memory_used=memory.used if memory else None,
            memory_total=memory.total if memory else None,
            watts=power and power / 1000,
            most_watts=limit and limit / 1000,
            celsius=ask(nvml.nvmlDeviceGetTemperature, device, nvml.NVML_TEMPERATURE_GPU),
        )

    return tuple(map(gpu, range(ask(nvml.nvmlDeviceGetCount) or 0)))
