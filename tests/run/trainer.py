"""A trainer that resumes from $SYNCD_RESUME_FROM, and saves as Hugging Face's does.

Its bytes follow from the step, so any copy of a checkpoint can be checked.
"""

import argparse
import hashlib
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

FILES = ("model.bin", "optimizer.bin")
MARKER = "trainer_state.json"


def weights(step, name, size):
    return hashlib.shake_128(f"{step} {name}".encode()).digest(size)


def save(root, step, size=1000, files=(*FILES, MARKER), pause=0):
    checkpoint = Path(root, f"checkpoint-{step}")
    checkpoint.mkdir(parents=True, exist_ok=True)
    for name in files:
        state = json.dumps({"global_step": step, "size": size}).encode()
        data = state if name == MARKER else weights(step, name, size)
        with open(checkpoint / name, "wb", buffering=0) as file:
            file.write(data[: len(data) // 2])
            time.sleep(pause)
            file.write(data[len(data) // 2 :])
    return checkpoint


def load(checkpoint):
    """The step of a checkpoint, which must be whole."""
    state = json.loads(Path(checkpoint, MARKER).read_text())
    for name in FILES:
        expected = weights(state["global_step"], name, state["size"])
        assert Path(checkpoint, name).read_bytes() == expected, f"{checkpoint}/{name} is torn"
    return state["global_step"]


def train(options):
    asked_to_end = []
    if options.save_on_term is not None:
        signal.signal(signal.SIGTERM, lambda *_: asked_to_end.append(True))
    attempt = os.environ.get("SYNCD_ATTEMPT", "1")
    resume_from = os.environ.get("SYNCD_RESUME_FROM")
    step = load(resume_from) if resume_from and not options.start_over else 0
    print(f"attempt {attempt} begins after step {step}", flush=True)
    while step < options.steps and not asked_to_end:
        if step == int(os.environ.get("HOLD_AT", "-1")):
            print("holding", flush=True)
            while not asked_to_end:
                time.sleep(0.02)
        step += 1
        with open(options.root / "metrics.jsonl", "a") as log:
            log.write(json.dumps({"step": step, "loss": int(attempt) * 1000 + step}) + "\n")
        if step % options.save_every == 0 and not asked_to_end:
            save(options.root, step, options.size, pause=options.stall)
            old = options.root / f"checkpoint-{step - 2 * options.save_every}"
            shutil.rmtree(old, ignore_errors=True)
        time.sleep(options.pace)
    if asked_to_end:
        time.sleep(options.save_on_term)
        save(options.root, step, options.size)
        sys.exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("root", type=Path)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--size", type=int, default=1000)
    parser.add_argument("--pace", type=float, default=0)
    parser.add_argument("--stall", type=float, default=0)
    parser.add_argument("--save-on-term", type=float, metavar="DELAY")
    parser.add_argument("--start-over", action="store_true")
    train(parser.parse_args())
