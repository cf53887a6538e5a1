"""Where an attempt comes from: its commit, user, host and job."""

import contextlib
import getpass
import os
import socket
import subprocess
import time

from syncd.base.redaction import redact_setting
from syncd.metrics.protocol import Attempt

_GIT_SECONDS = 2
_LONGEST_FACT = 1000

# The first whose variables are all set names the job.
_JOBS = (
    ("SkyPilot", "{SKYPILOT_TASK_ID}"),
    ("SLURM", "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}"),
    ("SLURM", "{SLURM_JOB_ID}"),
    ("PBS", "{PBS_JOBID}"),
    ("LSF", "{LSB_JOBID}"),
    ("AWS Batch", "{AWS_BATCH_JOB_ID}"),
    ("Azure Batch", "{AZ_BATCH_JOB_ID}/{AZ_BATCH_TASK_ID}"),
    ("SageMaker", "{TRAINING_JOB_NAME}"),
    ("Vertex AI", "{CLOUD_ML_JOB_ID}"),
)


def attempt_here(**facts: str | None) -> Attempt:
    """One that begins now, in this process's directory. A fact that is None is left out."""
    found = {"host": socket.gethostname(), "user": _user(), "commit": _commit(), **_job(), **facts}
    kept = {name: redact_setting(fact)[:_LONGEST_FACT] for name, fact in found.items() if fact}
    return Attempt(time.time(), kept)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return str(os.getuid())


def _commit() -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            ["git", "rev-parse", "--verify", "HEAD"],
            stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=_GIT_SECONDS,
        ).strip()  # fmt: skip
    return None


def _job() -> dict[str, str]:
    for scheduler, pattern in _JOBS:
        with contextlib.suppress(KeyError):
            return {"scheduler": scheduler, "job": pattern.format_map(os.environ)}
    return {}
