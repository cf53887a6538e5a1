import importlib.metadata
import json
import os
import runpy
import shlex
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from tests.deploy import trainer
from tests.deploy.azure_mock import TOKEN, running_azure
from tests.deploy.machine import Machine, new_volume
from tests.deploy.outcome import EVERY_STEP, steps_in, stored
from tests.deploy.recipes import CHECKOUT, DEPLOY, read, tool
from tests.support.stores import BUCKET

IDENTITY = "/subscriptions/sub/resourceGroups/group/providers/Microsoft.ManagedIdentity/x/nodes"
OPTIONS = [
    "--subscription", "sub", "--resource-group", "group", "--account", "lab",
    "--storage-account", "lab", "--container", BUCKET, "--identity", IDENTITY,
    "--client-id", "client", "--source", "https://git.example/it's syncd.git",
]  # fmt: skip


@pytest.fixture
def azure(tmp_path, monkeypatch):
    """With a user who is logged in. No other kind of credential is tried."""
    token = json.dumps({"accessToken": TOKEN, "expires_on": 2**32})
    (tmp_path / "az").write_text(f"#!/bin/sh\necho '{token}'\n")
    (tmp_path / "az").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")
    with running_azure() as server:
        server.authority.cert_pem.write_to_path(tmp_path / "authority")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "authority"))
        yield server


@pytest.fixture
def submit(azure, monkeypatch, capsys):
    def submit(*arguments):
        line = ["submit.py", *OPTIONS, "--management-url", f"https://{azure.address}", *arguments]
        monkeypatch.setattr(sys, "argv", line)
        runpy.run_path(str(DEPLOY / "azure-batch/submit.py"), run_name="__main__")
        return capsys.readouterr().out

    return submit


def test_the_sdks_that_are_tested_are_those_required():
    for requirement in map(Requirement, read("azure-batch/requirements.txt").splitlines()):
        assert importlib.metadata.version(requirement.name) in requirement.specifier


def test_it_submits_a_pool_a_job_and_tasks(submit, azure):
    submit("line-fit", "0.1", "0.01")
    pool = azure.pools["line-fit"]
    assert pool["identity"] == {"type": "UserAssigned", "userAssignedIdentities": {IDENTITY: {}}}
    assert pool["properties"]["startTask"]["userIdentity"]["autoUser"]["elevationLevel"] == "Admin"
    assert list(azure.jobs) == ["line-fit"]
    assert sorted(azure.tasks) == ["lr-0_01", "lr-0_1"]
    for task in azure.tasks.values():
        assert task["userIdentity"] == {"autoUser": {"scope": "pool", "elevationLevel": "nonadmin"}}


def test_a_dry_run_shows_what_would_be_sent_and_sends_nothing(submit, azure):
    plan = json.loads(submit("line-fit", "0.1", "--dry-run"))
    assert not azure.pools
    submit("line-fit", "0.1")
    sent = azure.pools["line-fit"], azure.jobs["line-fit"], [azure.tasks["lr-0_1"]]
    assert (plan["pool"], plan["job"], plan["tasks"]) == sent


def test_submitting_again_adds_the_new_tasks(submit, azure):
    submit("line-fit", "0.1")
    assert "exists" in submit("line-fit", "0.1", "0.2")
    assert sorted(azure.tasks) == ["lr-0_1", "lr-0_2"]


def test_a_job_that_is_being_deleted_gets_no_tasks(submit, azure):
    submit("line-fit", "0.1")
    azure.job_conflict = "JobBeingDeleted"
    with pytest.raises(SystemExit, match=r"cannot submit line-fit .*JobBeingDeleted"):
        submit("line-fit", "0.2")
    assert list(azure.tasks) == ["lr-0_1"]


def test_a_wrong_account_is_named(submit):
    with pytest.raises(SystemExit, match=r"account other: .*ResourceNotFound"):
        submit("line-fit", "0.1", "--account", "other")


def test_a_name_that_batch_would_refuse_creates_nothing(submit, azure, capsys):
    with pytest.raises(SystemExit):
        submit("line.fit", "0.1")
    assert "letters, digits" in capsys.readouterr().err
    assert not azure.pools


def test_each_command_has_a_shell_and_passes_shellcheck(submit, azure):
    submit("line-fit", "0.1", "--secret", "KEY=https://lab.vault.azure.net/secrets/key")
    for task in (azure.pools["line-fit"]["properties"]["startTask"], azure.tasks["lr-0_1"]):
        shell, _, script = shlex.split(task["commandLine"])
        assert shell == "/bin/sh"
        check = [tool("shellcheck", "shellcheck"), "--shell=sh", "-"]
        subprocess.run(check, input=script, text=True, check=True)


def test_a_trackers_key_reaches_syncd_and_nothing_else(submit, azure, tmp_path):
    address = f"https://{azure.address}/secrets/wandb"
    output = submit("line-fit", "0.1", "--secret", f"WANDB_API_KEY={address}")
    (tmp_path / "syncd").write_text('#!/bin/sh\necho "$@"; printf %s "$WANDB_API_KEY" > seen\n')
    (tmp_path / "syncd").chmod(0o755)
    line = azure.tasks["lr-0_1"]["commandLine"].replace("/opt/syncd/bin/syncd", "./syncd")
    line = line.replace("/opt/syncd", sys.prefix).replace("/opt/source", str(CHECKOUT))

    def run_task():
        return subprocess.run(
            shlex.split(line), cwd=tmp_path, capture_output=True, text=True, check=False
        )

    refused = run_task()
    assert refused.returncode == 1
    assert f"cannot fetch WANDB_API_KEY from {address}: 404" in refused.stderr
    assert not (tmp_path / "seen").exists()

    azure.secrets["wandb"] = "hunter2 $'\r\n"
    task = run_task()
    assert (tmp_path / "seen").read_bytes() == b"hunter2 $'"
    assert task.stdout.startswith("run /out --trial")
    assert "hunter2" not in repr([output, task, azure.pools, azure.jobs, azure.tasks])


def test_a_key_in_place_of_its_address_is_neither_sent_nor_shown(submit, azure, capsys):
    with pytest.raises(SystemExit):
        submit("line-fit", "0.1", "--secret", "WANDB_API_KEY=hunter2")
    error = capsys.readouterr().err
    assert "put the key in a key vault" in error
    assert "hunter2" not in error
    assert not azure.pools


@pytest.mark.slow
def test_a_task_goes_on_after_an_eviction_without_notice(
    submit, azure, scratch, train_py, azure_url, mlflow_project
):
    name = mlflow_project.name
    submit(name, "0.1", "--track", mlflow_project.url)
    task, store = azure.tasks["lr-0_1"], f"az://{BUCKET}/{name}"
    settings = {s["name"]: s["value"] for s in azure.jobs[name]["commonEnvironmentSettings"]}
    command = shlex.split(task["commandLine"].replace("--interval 10s", "--interval 1s"))

    def new_node():
        """Azurite's connection string, which it inherits, takes the place of the identity."""
        directory = "/mnt/batch/tasks/wd"
        variables = {"AZ_BATCH_TASK_WORKING_DIR": directory, "AZ_BATCH_TASK_ID": task["id"]}
        return Machine(
            scratch,
            read_only={"/opt/syncd": sys.prefix, "/opt/source/examples/quickstart.py": train_py},
            writable={directory: new_volume(scratch), "/tmp": new_volume(scratch)},
            environment=settings | variables | {"PATH": "/usr/bin:/bin", "HOME": directory},
            directory=directory,
        )

    with new_node().start(*command, is_init=False) as attempt:
        attempt.wait_for_line(trainer.WAITING)
        attempt.wait_until(lambda: stored(store, "lr-0_1/checkpoint-10/model.json"))
        attempt.lose_power()
    assert "resuming from /mnt/batch/tasks/wd/out/checkpoint-10" in new_node().run(*command)
    assert stored(store, "lr-0_1/final.bin") == trainer.final_model()
    run = mlflow_project.run()
    assert (run.state, sorted(set(steps_in(run)))) == ("finished", EVERY_STEP)
