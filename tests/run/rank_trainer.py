"""One of two ranks: python rank_trainer.py ROOT RANK MEETING_PLACE

Each attempt makes one step. It saves as torch DCP does, and the second attempt fails.
"""

import json
import os
import sys
import time
from pathlib import Path

RANKS = (0, 1)


def save(root, rank, step, data="weights"):
    (checkpoint := root / f"step_{step}").mkdir(exist_ok=True)
    (checkpoint / f"__{rank}_0.distcp").write_text(f"{data} {step} {rank}")
    if rank == 0:
        (checkpoint / ".metadata").write_text(str(step))


def load(checkpoint, data="weights"):
    step = int((checkpoint / ".metadata").read_text())
    for rank in RANKS:
        assert (checkpoint / f"__{rank}_0.distcp").read_text() == f"{data} {step} {rank}"
    return step


def train(root, rank, meeting_place):
    attempt, resume_from = int(os.environ["SYNCD_ATTEMPT"]), os.environ["SYNCD_RESUME_FROM"]
    step = load(Path(resume_from)) if resume_from else 0
    print(f"attempt {attempt} after step {step}", flush=True)
    (meeting_place / f"{attempt}-{rank}").touch()
    while not all((meeting_place / f"{attempt}-{other}").exists() for other in RANKS):
        time.sleep(0.02)
    with open(root / "metrics.jsonl", "a") as log:
        log.write(json.dumps({"step": step + 1, "loss": rank}) + "\n")
    save(root, rank, step + 1)
    sys.exit(3 if attempt == 2 else 0)


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
