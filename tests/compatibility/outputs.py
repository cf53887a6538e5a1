"""The JSON that each command prints for one small trial."""

import json

from tests.compatibility.interface import fields
from tests.support.command import syncd
from tests.support.node import append, save_huggingface, write


def printed_fields(place, tracker):
    root, store, state = place / "root", place / "store", ["--state", place / "state"]
    append(root / "t/metrics.jsonl", '{"step": 1, "loss": 0.5}\n')
    save_huggingface(root / "t/checkpoint-1")
    write(root / "t/checkpoint-2/training_args.bin")
    syncd(
        "watch", root, "--once", "--to", store, "--track", tracker, "--settle=0", *state, expect=1
    )
    commands = {
        "status": [root, *state],
        "flush": [root, *state],
        "doctor": [root, "--to", store, *state],
        "checkpoints": [store],
        "plugins": [],
        **{name: [store] for name in ("du", "ls", "prune", "snapshots", "verify")},
    }
    printed = {n: syncd(n, *words, "--json", expect=None).stdout for n, words in commands.items()}
    return {name: sorted(fields(json.loads(text))) for name, text in printed.items()}
