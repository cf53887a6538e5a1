import json
import os
import re
import signal
import subprocess

import pytest

from tests.run.jobs import Job, daemon_of, python, wait_for_line
from tests.support.command import picture, syncd
from tests.support.nodes import write_rows
from tests.support.waiting import installed, wait_for

pytestmark = pytest.mark.slow


def test_a_job_that_loses_its_node_three_times_has_one_run_with_every_step(tmp_path, tracker):
    job = Job(tmp_path, "--track", tracker.url, "--interval", "0.3", "--grace", "300")
    trainer = job.trainer("--steps", "30", "--save-on-term", "0.3")

    def until(step):
        return job.running(*trainer, env={**os.environ, "HOLD_AT": str(step)})

    with until(7):
        wait_for(lambda: "checkpoint-5" in job.stored() and len(tracker.series("loss")) == 7, 180)
        wait_for(lambda: len(job.stored_steps()) == 7)
    job.move_to_a_new_node()

    with until(12) as second:
        wait_for_line(second, "holding")
        assert second.stop() == 0, second.log
    assert tracker.run().state == "paused"
    job.move_to_a_new_node()

    with until(20):  # the tracker may be ahead of the store or behind it
        wait_for(lambda: "checkpoint-20" in job.stored(), 180)
    job.move_to_a_new_node()

    last = job.run(*trainer)
    assert "attempt 4 begins after step 20" in last.stdout
    assert "warning" not in last.stderr
    attempts = {1: range(1, 8), 2: range(6, 14), 3: range(14, 21), 4: range(21, 31)}
    rows = [(step, n * 1000 + step) for n, steps in attempts.items() for step in steps]
    run = tracker.run()
    assert run.series("loss") == rows
    assert [row["attempt"] for row in run.rows[:15]] == [1] * 7 + [2] * 8
    assert run.state == "finished"


def test_a_failed_command_is_started_again_from_a_whole_checkpoint(job, mlflow_project):
    write_rows(job.root / "of-another-day/metrics.jsonl", [1])
    script = f"""
import os, sys
sys.path.insert(0, {str(job.trainer()[1].parent)!r})
import trainer
n, out = int(os.environ["SYNCD_ATTEMPT"]), {str(job.root / "today")!r}
print(n, os.path.basename(os.environ["SYNCD_RESUME_FROM"]))
trainer.save(out, n)
trainer.save(out, n + 5, files=trainer.FILES)
open(out + "/metrics.jsonl", "a").write('{{"step": %d, "loss": 1}}\\n' % n)
sys.exit(7)
"""
    options = ["--max-restarts", "1", "--track", mlflow_project.url]
    result = job.run(*python(script), "--token", "hunter2", options=options, expect=7)
    assert result.stdout.splitlines() == ["1 ", "2 checkpoint-1"]
    assert "not stored: today/checkpoint-7" in result.stderr
    other, run = mlflow_project.runs()
    assert [(row["step"], row["attempt"]) for row in run.rows] == [(1, 1), (2, 2)]
    assert (other.state, run.state) == ("running", "failed")
    assert job.notes()["attempt"] == "2"
    assert not any(b"hunter2" in data for data in picture(job.store).values() if data)


@pytest.mark.parametrize(("code", "state"), [(0, "finished"), (3, "failed")])
def test_a_job_that_logs_nothing_has_a_run_that_ends(job, mlflow_project, code, state):
    result = job.run(
        "sh", "-c", f"exit {code}", options=["--track", mlflow_project.url], expect=code
    )
    assert mlflow_project.run().state == state
    last_words = "the command failed with 3" if code else "all is safe"
    assert last_words in result.stderr.splitlines()[-1]


def test_the_training_outlives_its_daemon(job):
    with job.running(
        "sh", "-c", f"echo ready; read word; echo $word > {job.root}/end", stdin=-1
    ) as run:
        wait_for_line(run, "ready")
        os.kill(daemon_of(run.process.pid), signal.SIGKILL)
        run.process.communicate(b"done\n", timeout=180)
    assert run.process.returncode == 0, run.log
    assert "end" in job.stored()


def test_a_launcher_may_close_the_standard_streams(job):
    command = ["sh", "-c", f"echo to nowhere && touch {job.root}/made"]
    run = [installed("syncd"), "run", job.root, *job.options, "--", *command]
    subprocess.run(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *run], check=True)
    assert job.stored() == {"made"}


def test_a_process_that_outlives_the_command_is_pointed_out(job):
    with job.running("sh", "-c", "sleep 600 & echo $! is behind") as run:
        assert run.process.wait(180) == 0
    pid = re.search(r"(\d+) is behind", run.log)[1]
    assert f"left pid {pid} running" in run.log


def test_a_trainer_that_starts_over_is_pointed_out(job):
    job.run(*job.trainer())
    job.move_to_a_new_node()
    assert "THE TRAINER HAS STARTED OVER" in job.run(*job.trainer("--start-over")).stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [([], "no command"), (["pyhton", "x"], "pyhton was not found"), (["sh x"], "one argument"),
     ([__file__], "chmod +x")],
)  # fmt: skip
def test_a_wrong_command_is_said_before_anything_is_done(job, command, message):
    assert message in job.run(*command, expect=2).stderr
    assert not os.listdir(job.place)


def test_a_store_that_cannot_be_asked_is_no_first_start(tmp_path, s3_url, s3_proxy):
    s3_proxy.fail(403)
    result = Job(tmp_path, store=s3_url).run("echo", "started", expect=1)
    assert not result.stdout


def test_a_trainer_that_tracks_is_led_to_the_run_that_run_id_names(job, tracker):
    write_rows(job.root / "metrics.jsonl", [1])
    naming = ["--track", tracker.url, "--trial", "a"]
    result = job.run("env", options=[*naming, "--trainer-tracks"])
    printed = syncd("run-id", "--to", job.store, *naming, "--json").stdout
    variables = json.loads(printed)
    assert {f"{name}={value}" for name, value in variables.items()} <= {*result.stdout.splitlines()}
    assert variables[f"{tracker.kind.upper()}_RUN_ID"] == tracker.run().id
    assert tracker.run().rows == []
    assert "metrics.jsonl" in job.stored("a")


def test_run_id_needs_a_name_to_go_by():
    result = syncd("run-id", "--track", "mlflow://x?uri=http://127.0.0.1:1", expect=2)
    assert "give --to STORE or --experiment NAME" in result.stderr
