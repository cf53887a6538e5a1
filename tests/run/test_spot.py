"""Every request here goes to a stand-in on loopback, named by its endpoint."""

import re
import signal

import pytest

from syncd.config.settings import Settings
from syncd.daemon.trainers import signal_trainers
from syncd.errors import SyncdError, UsageError
from syncd.process.spot import metadata_server
from tests.run.jobs import python, wait_for_line
from tests.support.clouds import Metadata, Webhook, serving
from tests.support.command import in_background, syncd_in_background
from tests.support.node import write

CLOUDS = ("aws", "gcp", "azure")

SAVES_ON_USR1 = """
import signal, sys, time
sys.path.insert(0, {tests!r})
import trainer
signal.pthread_sigmask(signal.SIG_BLOCK, {{signal.SIGUSR1}})
log = open({root!r} + "/metrics.jsonl", "a")
print("training", flush=True)
signal.sigwait({{signal.SIGUSR1}})
time.sleep(1.5)  # longer than --grace
trainer.save({root!r}, 7)
"""


@pytest.fixture
def metadata():
    with serving(Metadata(skew=3600)) as mock:
        yield mock


def server_of(cloud, metadata):
    return metadata_server(cloud, f"http://{metadata.address}")


def trainer_of(job):
    return python(SAVES_ON_USR1.format(tests=str(job.trainer()[1].parent), root=str(job.root)))


def test_the_usual_addresses():
    assert [type(metadata_server(c, "http://127.0.0.1:1")).default_endpoint for c in CLOUDS] == [
        "http://169.254.169.254",
        "http://metadata.google.internal",
        "http://169.254.169.254",
    ]
    assert Settings.of(".", {}).spot is None


@pytest.mark.parametrize(("cloud", "seconds"), [("aws", 100), ("gcp", 30), ("azure", 100)])
def test_a_notice_has_the_time_that_is_left_whatever_our_clock_says(metadata, cloud, seconds):
    server = server_of(cloud, metadata)
    assert server.ask() is None
    metadata.token = "the first has expired"
    metadata.give_notice(100)
    assert seconds - 15 < server.ask().seconds <= seconds


def test_aws_without_tokens_and_past_its_time(metadata):
    metadata.token = None
    metadata.give_notice(-60)
    assert server_of("aws", metadata).ask().seconds == 5


@pytest.mark.parametrize("cloud", CLOUDS)
@pytest.mark.parametrize("fault", [(500, ""), (302, ""), (200, "<html>"), (200, "[]"), (200, "")])
def test_a_failing_server_is_no_notice(metadata, cloud, fault):
    server, metadata.fault = server_of(cloud, metadata), fault
    with pytest.raises(SyncdError, match="cannot ask"):
        server.ask()
    metadata.fault = None
    metadata.give_notice(100)
    assert server.ask()


@pytest.mark.parametrize(
    "options",
    [{"spot": "ec2"}, {"on_notice": "SIGFOO"}, {"on_notice": 0}, {"stall": "1m"},
     {"spot_endpoint": "http://127.0.0.1:1"}, {"spot": "aws", "spot_endpoint": "127.0.0.1:1"}],
)  # fmt: skip
def test_wrong_settings_are_refused(options):
    with pytest.raises(UsageError):
        Settings.of(".", options)


@pytest.mark.slow
def test_a_notice_ends_a_job_in_its_own_time(job, metadata):
    options = [*metadata.options("aws"), "--on-notice", "usr1", "--grace", "1"]
    with (
        serving(Webhook()) as webhook,
        job.running(*trainer_of(job), options=[*options, "--notify", webhook.url]) as run,
    ):
        wait_for_line(run, "training")
        metadata.give_notice(120)
        assert run.process.wait(180) == 0, run.log
    left = re.search(r"AWS will terminate this machine: finishing within (\d+)", run.log)[1]
    assert 90 < int(left) < 120
    assert "checkpoint-7" in job.stored()
    assert webhook.news == ["is preempted"]


@pytest.mark.slow
def test_a_sidecar_signals_the_process_that_writes_the_metrics(job, metadata):
    write(job.root / "train.log", "")
    options = [*job.options, *metadata.options("azure"), "--on-notice", "SIGUSR1", "--grace", "1"]
    with (
        in_background(*trainer_of(job), log=job.new_log()) as trainer,
        in_background("sleep", "600", log=job.root / "train.log") as bystander,
        syncd_in_background("watch", job.root, *options, log=job.new_log()) as sidecar,
    ):
        wait_for_line(trainer, "training")
        metadata.give_notice(120)
        assert trainer.process.wait(180) == 0
        assert bystander.stop() == -signal.SIGTERM
        assert sidecar.process.wait(180) == 0, sidecar.log
    assert "checkpoint-7" in job.stored()


def test_a_pid_file_names_the_trainer(job):
    settings = Settings.of(job.root, {"trainer_pid": job.place / "pid"})
    assert not signal_trainers(settings)
    with in_background("sleep", "600", log=job.new_log()) as trainer:
        write(job.place / "pid", f"{trainer.process.pid}\n")
        assert signal_trainers(settings)
        assert trainer.process.wait(60) == -signal.SIGTERM
