import json

import pytest

from syncd.metrics.readers import Catalog
from tests.metrics.delivery.conftest import log, memory, node  # noqa: F401 - fixtures
from tests.metrics.readers.support import CATALOG, write

# ruff: noqa: F811 - fixtures


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def progress(steps):
    return lines({"current_steps": n, "total_steps": 9, "loss": n, "epoch": n / 2} for n in steps)


def sync(pipeline):
    with pipeline:
        assert pipeline.sync()


STATE = json.dumps({"log_history": [{"step": 1, "loss": 7}]})


@pytest.mark.parametrize(
    ("table", "step_key"),
    [
        ("current_steps,total_steps,epoch,x\n10,300,0.1,1\n", "current_steps"),
        ("Epoch,TotalEnvSteps,x\n0,4000,1\n", "TotalEnvSteps"),
        ("total_steps,epoch,x\n300,1,1\n", "epoch"),
        ("total_steps,epoch,x\n300,1,1\n600,2,1\n", "total_steps"),
        ("steps,epoch,x\n50,1,1\n50,2,1\n50,3,1\n", "epoch"),
        ("episode,steps,x\n1,30,1\n2,12,1\n3,40,1\n4,9,1\n", "episode"),
        ("step,epoch,x\n1,0,1\n2,0,1\n1,0,1\n2,0,1\n3,1,1\n", "step"),
        ("step,env_steps,x\n1,10,1\n2,20,1\n", "step"),
    ],
)
def test_the_step_is_a_whole_number_that_grows(tmp_path, table, step_key):
    trial = write(tmp_path, {"any.csv": table})
    (source,) = CATALOG.sources(trial, None).files
    assert CATALOG.step_key_of(trial, source) == step_key


def test_the_users_step_key_outranks_the_rows(tmp_path):
    trial, catalog = write(tmp_path, {"log.jsonl": progress([2])}), Catalog(step_key="epoch")
    assert catalog.step_key_of(trial, *catalog.sources(trial, None).files) == "epoch"


def test_a_trainers_state_wins_over_a_poorer_log_of_a_new_run(tmp_path):
    trial = write(tmp_path, {"trainer_log.jsonl": progress([1, 2]), "trainer_state.json": STATE})
    assert CATALOG.sources(trial, None).choice == "huggingface"
    assert CATALOG.sources(trial, "jsonl").choice == "jsonl"
    assert CATALOG.sources(trial, None, anonymous=True).choice == "jsonl:current_steps"
    trial = write(tmp_path, {"trainer_log.jsonl": '{"step": 1, "loss": 2}\n'})
    assert CATALOG.sources(trial, None).choice == "jsonl"


def test_a_log_known_by_its_rows_renames_no_other_and_comes_last(tmp_path):
    files = {"critic.csv": "step,loss\n1,2\n", "actor.csv": "env_steps,loss\n1,2\n"}
    found = CATALOG.sources(write(tmp_path, files), "csv").files
    assert [(s.path, s.prefix, s.step_key) for s in found] == [
        ("critic.csv", "", None),
        ("actor.csv", "actor/", "env_steps"),
    ]


def test_a_header_alone_does_not_settle_the_axis(node, memory, log):
    table = log.with_suffix(".csv")
    table.write_text("env_steps,loss\n")
    sync(node(memory))
    table.write_text("env_steps,loss\n10,1\n")
    sync(node(memory))
    table.write_text("env_steps,loss\n10,1\n20,2\n")
    sync(node(memory, name="second"))
    assert memory.series() == [(10, 1), (20, 2)]


@pytest.mark.parametrize("name", ["first", "second"])
@pytest.mark.parametrize("options", [{}, {"experiment": None}], ids=["named", "anonymous"])
def test_a_run_whose_step_was_taken_by_name_keeps_it(node, memory, log, monkeypatch, name, options):
    log.write_text(progress([2, 4]))
    with monkeypatch.context() as released:
        released.setattr("syncd.metrics.readers.axis.better_step_key", lambda *_: None)
        sync(node(memory, **options))
    log.write_text(progress([2, 4, 6]))
    log.with_name("trainer_state.json").write_text(STATE)
    sync(node(memory, name=name, **options))
    assert memory.series() == [(1, 2), (2, 4), (3, 6)]
    assert memory.run.details.step_key == "epoch"


@pytest.mark.parametrize("name", ["first", "second"])
def test_a_count_within_the_epoch_is_one_rising_curve(node, memory, log, name):
    def epochs(*numbers):
        return lines({"epoch": e, "iter": i, "loss": e} for e in numbers for i in (5, 10))

    log.write_text(epochs(1, 2))
    sync(node(memory))
    log.with_name("metrics.2.jsonl").write_text("")
    log.rename(log.with_name("metrics.1.jsonl"))
    log.with_name("metrics.2.jsonl").write_text(epochs(3, 4, 4))
    sync(node(memory, name=name))
    assert [step for step, _ in memory.series()] == [*range(5, 41, 5), 35, 40]
    assert memory.run.attempts() == [1] * 8 + [2] * 2


def test_an_evaluations_own_count_does_not_shift_a_global_step(node, memory, log):
    rows = [({"iter": 100 * e, "loss": e}, {"iter": 7, "acc": e}) for e in (1, 2, 3)]
    log.write_text(lines({"epoch": e, **row} for e, two in enumerate(rows) for row in two))
    sync(node(memory))
    assert memory.series() == [(100, 1), (200, 2), (300, 3)]
