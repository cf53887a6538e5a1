import io
import json
import math
import os

import pytest

from syncd import Store
from syncd.config.settings import Settings
from syncd.config.sources import gather
from syncd.console.printed import Bar, Parser
from syncd.console.transcript import ROWS, home_in_store
from syncd.errors import UsageError
from syncd.metrics.readers import ReadRequest
from syncd.metrics.readers.printed import ConsoleLogReader
from tests.run.jobs import python, wait_for_line
from tests.support.command import syncd
from tests.support.node import write
from tests.support.waiting import free_port, wait_for

SLOW = r"(?P<loss>(\d+\s*)+)!"


def rows_of(text, pattern="auto", piece=10**6):
    reader, data, rows = ConsoleLogReader([pattern]), text.encode(), []
    request = ReadRequest("train.log")
    for end in range(piece, len(data) + piece, piece):
        batch = reader.read(io.BytesIO(data[:end]), request)
        request = ReadRequest("train.log", batch.offset, batch.memo)
        rows += [(record.step, dict(record.values)) for record in batch.records]
    return rows


@pytest.mark.parametrize(
    ("line", "step", "values"),
    [
        ("step=3 loss=0.5 lr=3e-4", 3, {"step": 3, "loss": 0.5, "lr": 0.0003}),
        ("12:30:01 Step 1,000/9,000: train loss: 2, val loss: 3.5.", 1000,
         {"step": 1000, "train_loss": 2, "val_loss": 3.5}),
        ("\x1b[32mEpoch [2/9]\x1b[0m acc: 91.5% loss=tensor(0.25, device='cpu')\r", 2,
         {"epoch": 2, "acc": 91.5, "loss": 0.25}),
        ("{'loss': '0.69', 'epoch': '0.5', 'name': 'a'}", None, {"loss": 0.69, "epoch": 0.5}),
        ('INFO {"step": 7, "val": {"f1": 0.5}, "x": -Infinity}', 7,
         {"step": 7, "val/f1": 0.5, "x": -math.inf}),
        ("loss=1.5 password=1234", None, {"loss": 1.5}),
    ],
)  # fmt: skip
def test_auto_reads_what_trainers_print(line, step, values):
    assert rows_of(f"{line}\n") == [(step, values)]


def test_auto_passes_over_what_is_no_row():
    lines = ["seed: 42", "version: 2.13.0", "host=10.0.0.1:80", "Epoch 3", "id: 5e3f", "x: info"]
    assert not rows_of("\n".join([*lines, " 5%|#| 5/99 [00:01, loss=0.5]", "loss=0.12"]))


@pytest.mark.parametrize("piece", [1, 7, 10**6])
def test_hugging_faces_rows_get_the_count_of_its_bar(piece):
    def bar(count):
        return f"\r {count}%|#  | {count}/100 [00:01<00:09, 9it/s]"

    inner, clear = f"\n{bar(3)}\x1b[A", "\r      \r"
    text = (
        f"{bar(0)}{bar(8)}{clear}{{'loss': nan, 'epoch': 1.0}}\n{bar(10)}{inner}"
        f"{clear}\n{clear}\x1b[A{{'eval_loss': 2, 'epoch': 1.5}}\n{inner}{bar(15)}{bar(16)}"
    )
    assert [(step, [*row][1]) for step, row in rows_of(text, piece=piece)] == [
        (10, "loss"),
        (15, "eval_loss"),
    ]


def test_a_bar_in_another_stream_gives_the_count_that_is_drawn_after_the_row():
    parser = Parser(["auto"], Bar(), is_in_order=False)
    parser.parse("|#| 40/99 [\n\r     \x1b[A\r")  # an evaluation's bar is wiped
    assert not parser.parse("{'loss': 1.5}\n")
    (row,) = parser.parse("|#| 41/99 [\r     \r|#| 42/99 [\r")
    assert row.values == {"step": 42, "loss": 1.5}
    parser.parse("{'loss': 2.5}\n")
    (row,) = parser.overdue([b"", b"|#| 45/99 ["], is_last=True)  # a bar that has not moved since
    assert row.values["step"] == 45


def test_an_epoch_with_fractions_is_no_step():
    text = "{'loss': 3, 'epoch': 0.5}\n{'loss': 2, 'epoch': 1}\n"
    assert [step for step, _ in rows_of(text)] == [None, None]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("loss (.*", "missing \\)"), (r"(?P<step>\d+) (\S+)", "name a group"), ("Auto", "give auto")],
)
def test_a_wrong_pattern_is_refused(pattern, cause):
    with pytest.raises(UsageError, match=cause):
        Settings.of(".", {"parse": pattern})


def test_the_variable_holds_one_pattern(monkeypatch):
    monkeypatch.setenv("SYNCD_PARSE", r"(?P<a>\d{1,3})")
    assert Settings.of(".", gather({})).parse == (r"(?P<a>\d{1,3})",)


@pytest.mark.slow
def test_printed_rows_arrive_live_and_once_from_node_to_node(job, mlflow_project):
    script = f"""
import os
attempt = int(os.environ["SYNCD_ATTEMPT"])
for step in (2 * attempt - 1, 2 * attempt):
    print("iter", step, "has loss", step / 4)
open({str(job.root / "metrics.jsonl")!r}, "a").write('{{"step": 1, "loss": 9}}\\n')
input()
"""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    job.options += ["--interval", "0.2", "--parse", r"iter (?P<step>\d+) has loss (?P<loss>\S+)"]
    away = ["--track", f"mlflow://x?uri=http://127.0.0.1:{free_port()}"]
    there = ["--track", mlflow_project.url]

    def stored_rows(attempt):
        with Store(job.store) as store:
            head = store.snapshot()
            for path, _ in head.walk(home_in_store("")):
                if f"attempt-{attempt}." in path and path.endswith(ROWS):
                    return len(head.open(path).readlines())
        return 0

    with job.running(*python(script), options=there, stdin=-1, env=env):
        wait_for(lambda: len(mlflow_project.series("loss")) == 2 and stored_rows(1) == 2)
    job.move_to_a_new_node()
    with job.running(*python(script), options=away, stdin=-1, env=env) as run:
        wait_for_line(run, "iter 4")
        wait_for(lambda: stored_rows(2) == 2)
    job.move_to_a_new_node()
    last = job.run(*python(script), options=there, input="\n")
    rows = [{"step": n, "loss": n / 4, "attempt": (n + 1) // 2} for n in range(1, 7)]
    assert mlflow_project.run().rows == rows
    assert "--metrics can name it too" in last.stderr
    assert "no rows" not in last.stderr


@pytest.mark.slow
def test_a_slow_pattern_is_named_and_holds_no_trainer_up(job):
    script = "print('1' * 80); print('x' * 3_000_000); print('done')"
    result = job.run(*python(script), options=["--parse", SLOW], expect=1)
    assert result.stdout.endswith("done\n")
    assert f"--parse '{SLOW}' is too slow" in result.stderr
    assert "not all is safe" in result.stderr
    assert syncd("logs", job.store).stdout.endswith("done\n")


@pytest.mark.slow
def test_a_sidecar_is_hinted_shown_and_fed(job, mlflow_project):
    write(job.root / "a/train.log", f"step 1 loss: 0.5\n{'1' * 80}\nstep 2 loss: 0.25\n")
    watch = ["watch", job.root, *job.options, "--track", mlflow_project.url, "--once"]
    assert "give --parse auto" in syncd(*watch).stderr
    shown = syncd("watch", job.root, "--dry-run", "--parse", "auto").stdout
    assert "finds 2 rows in train.log, whose step is step\n    step=1, loss=0.5\n" in shown
    doctor = ["doctor", job.root, *job.options, "--json", "--parse", SLOW]
    findings = {found["check"]: found for found in json.loads(syncd(*doctor, expect=1).stdout)}
    assert "is too slow" in findings["parse"]["text"]
    syncd(*watch, "--parse", r"step (?P<step>\d+) loss: (?P<loss>\S+)")
    assert mlflow_project.series("loss") == [(1, 0.5), (2, 0.25)]
