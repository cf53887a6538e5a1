import json

from syncd.metrics.readers import huggingface


def save(trial, history):
    folder = trial / f"checkpoint-{history[-1]['step']}"
    folder.mkdir(exist_ok=True)
    state = {"global_step": history[-1]["step"], "log_history": history, "max_steps": 10**6}
    (folder / "trainer_state.json").write_text(json.dumps(state, indent=2))


def test_a_save_costs_only_its_new_rows(node, memory, log, monkeypatch):
    parsed, flatten = [], huggingface.flatten
    monkeypatch.setattr(huggingface, "flatten", lambda row: parsed.append(row) or flatten(row))
    history = [{"step": step, "loss": 1} for step in (*range(99), 98, 98, 100)]
    for length in (100, 101, 102):  # twice in one checkpoint, with a row that repeats
        save(log.parent, history[:length])
        with node(memory) as running:
            assert running.sync()
    assert parsed == history
    assert memory.series() == [(row["step"], 1) for row in history]


def test_a_history_that_was_rolled_back_is_read_again(node, memory, log):
    with node(memory) as running:
        for losses in ([5, 4, 3], [5, 6, 7, 8]):
            save(log.parent, [{"step": n, "loss": loss} for n, loss in enumerate(losses)])
            assert running.sync()
    assert memory.series() == [(0, 5), (1, 4), (2, 3), (1, 6), (2, 7), (3, 8)]
