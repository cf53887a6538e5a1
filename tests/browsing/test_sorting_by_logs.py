import json

from tests.support.command import syncd
from tests.support.node import append, save_huggingface


def test_a_trainer_state_without_a_history_leaves_the_ranking_to_the_logs(node):
    for step, loss in ((10, 0.2), (20, 0.5)):
        append(node / "metrics.jsonl", json.dumps({"step": step, "eval_loss": loss}) + "\n")
        save_huggingface(node / f"checkpoint-{step}")
    node.sync()
    result = syncd("checkpoints", node.store, "--sort", "eval_loss")
    assert "Lowest eval_loss: syncd://checkpoint-10::" in result.stdout
