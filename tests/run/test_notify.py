import os
import socket

import pytest

from syncd.config.settings import Settings
from syncd.config.sources import gather
from syncd.daemon.notifier import Notifier
from syncd.daemon.vitals import Vitals
from syncd.daemon.watchman import Watchman
from syncd.errors import UsageError
from syncd.status import Status
from tests.run.jobs import python, wait_for_line
from tests.support.clouds import Webhook, serving
from tests.support.command import picture, syncd_in_background
from tests.support.node import write
from tests.support.waiting import wait_for


@pytest.fixture
def webhook():
    with serving(Webhook()) as mock:
        yield mock


@pytest.mark.slow
def test_a_job_that_stalls_recovers_and_fails(job, webhook):
    script = """
import os, select, sys
print(os.environ.get("SYNCD_NOTIFY"), "begins", flush=True)
input()
for _ in range(10**9):
    print("\\rbar", end="", flush=True)
    if select.select([0], [], [], 0.05)[0]:
        break
print()
sys.exit("@everyone <!channel> api_key=hunter2")
"""
    env = {**os.environ, "SYNCD_NOTIFY": webhook.url}
    with job.running(*python(script), options=["--stall", "3"], stdin=-1, env=env) as run:
        wait_for_line(run, "None begins")
        wait_for(lambda: webhook.news[-1:] == ["has logged nothing for 3s"])
        os.write(run.process.stdin.fileno(), b"\n")
        wait_for(lambda: webhook.news[-1:] == ["logs again"])
        run.process.communicate(b"\n", timeout=180)
    assert webhook.news[-3:] == ["has logged nothing for 3s", "logs again", "failed with 1"]
    assert webhook.messages[-1]["message"].endswith("@\u200beveryone <\u200b!channel> api_key=***")
    files = [*picture(job.place).values()]
    assert not any(b"s3cr3t" in data for data in files if data)


@pytest.mark.slow
def test_restarts_are_told_once_and_a_failing_notifier_harms_nothing(job, webhook):
    with serving(Webhook(status=500)) as failing:
        options = ["--notify", f"{failing.url}, {webhook.url}", "--max-restarts", "2"]
        result = job.run("sh", "-c", "exit $((SYNCD_ATTEMPT < 3))", options=options)
    assert webhook.news == ["failed with 1, and is started again", "has finished"]
    assert "a message did not reach JSON" in result.stderr
    assert "s3cr3t" not in result.stderr


@pytest.mark.slow
def test_a_sidecar_tells_that_it_is_unsafe_and_safe_again(job, webhook):
    write(job.root / "a", "1")
    options = [*job.options, "--notify", webhook.url, "--stall", "1", "--interval", "0.2"]
    with syncd_in_background("watch", job.root, *options, log=job.new_log()) as sidecar:
        wait_for_line(sidecar, "snapshot 1")
        job.root.rename(job.place / "away")
        wait_for(lambda: "has been unsafe for 1s" in webhook.news)
        (job.place / "away").rename(job.root)
        wait_for(lambda: "is syncing again" in webhook.news)
        assert sidecar.stop(2) == 0
    news = [each for each in webhook.news if "logged nothing" not in each]
    assert news == ["has been unsafe for 1s", "is syncing again", "is stopped"]


def test_a_hung_notifier_delays_no_other_and_bad_news_follows_a_stop(webhook):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        urls = [f"json://127.0.0.1:{deaf.getsockname()[1]}/?rto=600", webhook.url]
        watchman = Watchman(Settings.of(".", {"notify": urls}))
        watchman.start(Vitals)
        watchman.is_stopped("is preempted", "SIGTERM", 25)
        watchman.has_ended(Status(problems=("the store is away",)), "failed with 143")
        wait_for(lambda: len(webhook.news) == 2)
    assert webhook.news == ["is preempted", "has ended, and not all is safe"]
    assert "the store is away" in webhook.messages[1]["message"]


def test_no_error_shows_the_url(tmp_path):
    write(tmp_path / "syncd.toml", "notify = slack://s3cr3t/b/c\n")
    attempts = [
        lambda: Notifier(["nothing://s3cr3t"]),
        lambda: Notifier(["s3cr3t"]),
        lambda: Settings.of(".", {"notify": ["slack://s3cr3t", ""]}),
        lambda: gather({}, tmp_path / "syncd.toml"),
    ]
    for attempt in attempts:
        with pytest.raises(UsageError) as error:
            attempt()
        assert "s3cr3t" not in str(error.value)
    assert "s3cr3t" not in repr(Settings.of(".", {"notify": "slack://s3cr3t"}))
