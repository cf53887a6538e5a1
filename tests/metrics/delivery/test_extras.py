"""What a run shows beside its rows, and that the rows never pay for it."""

import sys
import time
from types import SimpleNamespace

import pytest

from syncd.base.timing import Timings
from syncd.console.transcript import TextWriter, Transcripts
from syncd.errors import TrackerError
from syncd.metrics import Attempt, budget
from syncd.metrics.machine import Machine
from syncd.metrics.origin import attempt_here
from syncd.metrics.surroundings import Surroundings
from syncd_mlflow.extras import system_points
from syncd_wandb.extras import system_metrics
from tests.support.memory_tracker import MemoryTracker, RunWithExtras
from tests.support.node import append
from tests.support.nodes import write_rows
from tests.support.waiting import wait_for

TICK = 0.02


@pytest.fixture
def memory():
    return MemoryTracker(kind=RunWithExtras)


@pytest.fixture
def daemon(node, tmp_path):
    """As `node`, with surroundings."""

    def make(*trackers, name="first", store_error=lambda: None, timings=None, **switches):
        state, quick = tmp_path / f"state-{name}", Timings(extras=TICK)
        around = Surroundings(tmp_path / "root", state, store_error, timings=quick, **switches)
        timings = {"extras": TICK, **(timings or {})}
        return node(*trackers, name=name, surroundings=around, timings=timings)

    return make


def run_command(pipeline, state, number, output):
    pipeline.begin_command(Attempt(time.time(), {"attempt": str(number)}))
    transcripts = Transcripts(state)
    TextWriter(transcripts.directory(transcripts.begin(number, 0))).write(output)


def test_a_sidecar_shows_each_line_of_a_log_once(daemon, memory, log):
    console = log.with_name("train.log")
    write_rows(log, range(3))
    append(log.parent / "wandb/debug.log", "the SDK's own\n")
    append(console, "start --api-key hunter2\n10%\r\x1b[32m100%\x1b[0m\nhalf")
    with daemon(memory) as first:
        assert first.sync()
        append(console, " a line\n")
        wait_for(lambda: len(memory.run.lines()) == 3)
    append(console, "on another node\n")
    write_rows(log, [3])
    with daemon(memory, name="second") as second:
        assert second.sync()
    assert memory.run.lines() == ["start --api-key ***", "100%", "half a line", "on another node"]
    assert (memory.run.extras.attempts, memory.run.samples()) == ((), [])


def test_a_log_that_is_restored_or_written_anew(daemon, memory, log):
    console = log.with_name("train.log")
    write_rows(log, range(3))
    console.write_text("first\nlost with the node\n")
    with daemon(memory) as first:
        assert first.sync()
    console.write_text("first\n")
    with daemon(memory) as restarted:
        for text in ("first\n", "first\nresumed here\n", "first\nagain\n", "another start\n"):
            console.write_text(text)
            assert restarted.sync()
    assert memory.run.lines()[2:] == [
        "[syncd: restored to an earlier state]", "resumed here", "first", "again", "another start"
    ]  # fmt: skip


def test_a_flood_loses_its_middle_and_keeps_its_last_words(daemon, memory, log, tmp_path):
    write_rows(log, [1])
    with daemon(memory) as first:
        flood = b"".join(b"%099d\n" % number for number in range(120_000))
        run_command(first, tmp_path / "state-first", 1, flood + b"Traceback\n")
        assert first.sync()
    lines = memory.run.lines()
    assert (int(lines[0]), int(lines[-2]), lines[-1]) == (0, 119_999, "Traceback")
    assert sum("left out" in line for line in lines) == 1
    assert sum(map(len, lines)) <= 512 * 1024


def test_last_words_precede_the_end_even_of_a_run_that_had_ended(daemon, memory, log, tmp_path):
    write_rows(log, [1])
    for number in (1, 2):
        with daemon(memory) as each:
            run_command(each, tmp_path / "state-first", number, b"crash %d\n" % number)
            each.begin_attempt("a")
            each.announce("a", "failed")
            assert each.sync()
    assert memory.run.lines() == ["crash 1", "crash 2"]
    assert all(e.is_last or state == "running" for e, state in memory.run.shown if e.printed)
    assert memory.run.details.state == "failed"


def test_failing_extras_cost_no_row_and_no_verdict(daemon, memory, log):
    points = write_rows(log, range(3))
    append(log.with_name("train.log"), "a line\n")
    memory.fail(TrackerError("no artifacts today"), only="show")
    with daemon(memory) as first:
        assert first.sync()
        tries = memory.requests.count("show")
        wait_for(lambda: first.problems() or memory.requests.count("show") > tries + 2)
        assert first.problems() == []
        memory.recover()
        wait_for(lambda: memory.run.lines() == ["a line"])
    assert (memory.series(), memory.requests.count("open")) == (points, 1)


def test_extras_take_no_query_that_rows_could_want(daemon, memory, log, monkeypatch):
    write_rows(log, range(3))
    asked = []
    with daemon(memory, timings={"lease": 0.2}) as first:
        assert first.sync()
        monkeypatch.setattr(budget.Budget, "has_spare", lambda _: asked.append(1))
        append(log.with_name("train.log"), "a line\n")
        before = memory.requests.count("inspect")
        first.scan()
        wait_for(lambda: append(log.with_name("train.log"), "more\n") or len(asked) > 3)
        assert memory.requests.count("inspect") == before
        append(log.with_name("train.log"), "last\n")
        write_rows(log, [3])
        first.scan()
        wait_for(lambda: memory.run.lines()[-1:] == ["last"])  # with the row's own look at the run


def test_a_budget_has_nothing_to_spare_once_a_quarter_is_gone():
    shared = budget.Budget([SimpleNamespace(query_interval=100.0)])
    spare = [shared.ask("a row", 0) == 0 and shared.has_spare() for _ in range(12)]
    assert spare == [True] * 10 + [False] * 2


def test_a_displaced_node_shows_nothing(daemon, node, memory, log):
    write_rows(log, range(3))
    with daemon(memory, system_metrics=False) as first, node(memory, name="second") as second:
        assert first.sync()
        second.begin_attempt("a")
        assert second.sync()
        wait_for(lambda: time.monotonic() > first._routes()[0].sender.inspected_at + 0.05)
        before = memory.requests.count("inspect")
        append(log.with_name("train.log"), "from the old node\n")
        first.scan()
        wait_for(lambda: memory.requests.count("inspect") > before + 1)
    assert memory.run.lines() == []


def test_an_alert_comes_and_goes(daemon, memory, log):
    write_rows(log, range(3))
    errors = ["cannot reach s3://me:hunter2@bucket"]
    with daemon(memory, store_error=lambda: errors[-1]) as first:
        assert first.sync()
        assert memory.run.extras.alert.endswith("store fails: cannot reach s3://me:***@bucket")
        errors.append(None)
        wait_for(lambda: memory.run.extras.alert is None)
        first.announce("a", "paused")
        wait_for(lambda: memory.run.extras.alert == "paused")
        first.announce("a", "running")
        wait_for(lambda: memory.run.extras.alert is None)


def test_only_a_trial_that_runs_here_is_sampled(daemon, memory, log):
    for name in "abc":
        write_rows(log.parents[1] / name / log.name, range(3))
    with daemon(memory) as first:
        first.announce("a", "running")
        first.announce("b", "running")
        assert first.sync()
        a, b, c = sorted(memory.runs, key=lambda run: run.details.name)
        wait_for(a.samples)
        first.announce("a", "finished")
        assert first.sync()
        at_the_end, so_far = a.samples(), len(b.samples())
        wait_for(lambda: len(b.samples()) > so_far + 3)
    assert (a.samples(), c.samples()) == (at_the_end, [])
    assert len({sample.time for sample in b.samples()}) == len(b.samples())
    assert "host" in b.extras.attempts[0].facts


def test_the_switches_and_a_tracker_without_extras(daemon, memory, log, tmp_path):
    points, plain = write_rows(log, range(3)), MemoryTracker("plain://")
    append(log.with_name("train.log"), "a line\n")
    with daemon(memory, plain, console=False, system_metrics=False) as first:
        run_command(first, tmp_path / "state-first", 1, b"output\n")
        first.announce("a", "finished")
        assert first.sync()
        assert first._surroundings.samples_of("a", 0, time.time()) == ()
    assert (memory.run.lines(), memory.run.samples(), plain.series()) == ([], [], points)
    assert memory.run.extras.attempts[0].facts == {"attempt": "1"}


def test_a_guest_only_refers_and_is_never_unsafe(node, memory, log, caplog):
    write_rows(log, range(3))
    with node(memory, guest_of="") as first:
        memory.fail(TrackerError("down"))
        first.note_checkpoint("a", "a/1", "syncd://@1/a/1::store", 1)
        assert first.sync()
        memory.recover()
        assert first.sync()
        assert first.links()[""] == {"memory://": memory.run.url}
        memory.fail(TrackerError("down"))
        first.note_checkpoint("a", "a/2", "syncd://@2/a/2::store", 2)
        assert (first.sync(), first.problems()) == (True, [])
    assert set(memory.requests) == {"open", "refer"}
    assert [checkpoint.step for checkpoint in memory.run.checkpoints] == [1]
    assert "lacks 1 checkpoint" in caplog.text


def test_the_job_is_named_and_secrets_are_not(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {"JOB_ID": "12", "ARRAY_JOB_ID": "10", "ARRAY_TASK_ID": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    facts = attempt_here(command="train --hf-token hunter2", parent=None).facts
    assert (facts["scheduler"], facts["job"]) == ("SLURM", "10_2")
    assert facts["command"] == "train --hf-token ***"
    assert facts.keys().isdisjoint({"commit", "parent"})


def test_gpus_under_each_trackers_names(monkeypatch, tmp_path):
    """The real package, with the calls into the driver replaced. GPU 1 answers only one."""
    pynvml = pytest.importorskip("pynvml")

    def of_the_first(answer):
        def ask(device, *_):
            if device != "gpu-0":
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answer

        return ask

    for name, call in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": "gpu-{}".format,
        "nvmlDeviceGetUtilizationRates": lambda _: pynvml.c_nvmlUtilization_t(gpu=0),
        "nvmlDeviceGetMemoryInfo": of_the_first(
            pynvml.c_nvmlMemory_t(total=8 * 10**9, used=2 * 10**9)
        ),
        "nvmlDeviceGetPowerUsage": of_the_first(350_000),
        "nvmlDeviceGetEnforcedPowerLimit": of_the_first(700_000),
        "nvmlDeviceGetTemperature": of_the_first(61),
    }.items():
        monkeypatch.setattr(pynvml, name, call)
    sample = Machine(tmp_path).sample()
    assert {k: v for k, v in system_metrics(sample).items() if k.startswith("gpu")} == {
        "gpu.0.gpu": 0, "gpu.0.memoryAllocated": 25, "gpu.0.memoryAllocatedBytes": 2e9,
        "gpu.0.powerWatts": 350, "gpu.0.powerPercent": 50, "gpu.0.enforcedPowerLimitWatts": 700,
        "gpu.0.temp": 61, "gpu.1.gpu": 0,
    }  # fmt: skip
    assert {p.key[7:]: p.value for p in system_points(sample, 0) if "gpu" in p.key} == {
        "gpu_0_utilization_percentage": 0, "gpu_0_memory_usage_megabytes": 2000,
        "gpu_0_memory_usage_percentage": 25, "gpu_0_power_usage_watts": 350,
        "gpu_0_power_usage_percentage": 50, "gpu_1_utilization_percentage": 0,
    }  # fmt: skip
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert Machine(tmp_path).sample().gpus == ()
