"""The quickstart's trainer, with its arguments, and with a course that a test can rely on.

Its first attempt stops at step 15 and waits for SIGTERM, on which it saves. One that resumes goes
on to step 30, and writes a final model just before it ends.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from examples import quickstart

WAITING = "the trainer waits for its end"
STOP, LAST_STEP = 15, 30


def final_model():
    return random.Random(0).randbytes(20 * 2**20)


def main():
    assert os.getuid() != 0
    directory, rate, _ = sys.argv[1:]
    trial, rate = Path(directory), float(rate)
    if os.environ.get("SYNCD_RESUME_FROM"):
        quickstart.train(trial, rate, LAST_STEP)
        (trial / "final.bin").write_bytes(final_model())
        return 0
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    quickstart.train(trial, rate, STOP)
    print(WAITING, flush=True)
    signal.sigwait({signal.SIGTERM})
    time.sleep(0.5)  # so that a pass made at the signal is too early
    model = json.loads((trial / "checkpoint-10/model.json").read_text())
    quickstart.save(model | {"step": STOP}, trial / f"checkpoint-{STOP}")
    return int(os.environ.get("CODE_AFTER_SIGTERM", 128 + signal.SIGTERM))
