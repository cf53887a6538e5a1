"""Submits a pool of Linux spot nodes, a job, and a task under `syncd run` for each learning rate.

Needs `pip install -r requirements.txt` and `az login`. It is safe to run again: tasks that exist
are left as they are, and new ones are added.
"""

import argparse
import json
import re
import shlex
import sys
from datetime import timedelta

from azure.batch import BatchClient
from azure.batch import models as batch
from azure.core.exceptions import AzureError, ResourceExistsError
from azure.identity import DefaultAzureCredential
from azure.mgmt.batch import BatchManagementClient
from azure.mgmt.batch import models as management

# Whole paths throughout: a task's PATH lacks what the start task has installed.
SOURCE = "/opt/source"
BIN = "/opt/syncd/bin"
TRAINER = f"{SOURCE}/examples/quickstart.py"
WITH_SECRETS = f"{SOURCE}/deploy/azure-batch/with_secrets.py"


def in_shell(*lines: str) -> str:
    """Batch gives a command no shell, so without this no variable is expanded."""
    return shlex.join(["/bin/sh", "-ec", "; ".join(lines)])


def describe_pool(options: argparse.Namespace) -> management.Pool:
    apt = "apt-get --yes -o DPkg::Lock::Timeout=300"  # a new node is busy with its own updates
    install = management.StartTask(
        command_line=in_shell(
            f"test ! -x {BIN}/syncd || exit 0",  # it runs again at each reboot
            "umask 022",  # the tasks have another user
            f"{apt} update",
            f"{apt} install git python3-venv",
            f"rm -rf {SOURCE}",
            f"git clone --depth 1 -- {shlex.quote(options.source)} {SOURCE}",
            "python3 -m venv /opt/syncd",
            f'{BIN}/pip install "{SOURCE}[azure,mlflow,wandb]"',
        ),
        user_identity=management.UserIdentity(
            auto_user=management.AutoUserSpecification(scope="Pool", elevation_level="Admin")
        ),
        max_task_retry_count=3,
        wait_for_success=True,
    )
    ubuntu = management.VirtualMachineConfiguration(
        image_reference=management.ImageReference(
            publisher="canonical", offer="ubuntu-24_04-lts", sku="server", version="latest"
        ),
        node_agent_sku_id="batch.node.ubuntu 24.04",
    )
    # A node for each unfinished task, so that a pool without work costs nothing.
    scaling = management.AutoScaleSettings(
        formula=(
            "$TargetDedicatedNodes = 0; "
            f"$TargetLowPriorityNodes = min(max($PendingTasks.GetSample(1)), {options.nodes}); "
            "$NodeDeallocationOption = taskcompletion;"
        ),
        evaluation_interval=timedelta(minutes=5),
    )
    return management.Pool(
        identity=management.BatchPoolIdentity(
            type="UserAssigned",
            user_assigned_identities={options.identity: management.UserAssignedIdentities()},
        ),
        properties=management.PoolProperties(
            vm_size=options.vm_size,
            deployment_configuration=management.DeploymentConfiguration(
                virtual_machine_configuration=ubuntu
            ),
            scale_settings=management.ScaleSettings(auto_scale=scaling),
            start_task=install,
        ),
    )


def describe_job(options: argparse.Namespace) -> batch.BatchJobCreateOptions:
    variables = {
        "SYNCD_EXPERIMENT": options.experiment,
        "SYNCD_TO": f"az://{options.container}/{options.experiment}",
        "SYNCD_TRACK": ",".join(options.track),
        "AZURE_STORAGE_ACCOUNT_NAME": options.storage_account,
        "AZURE_CLIENT_ID": options.client_id,
    }
    return batch.BatchJobCreateOptions(
        id=options.experiment,
        pool_info=batch.BatchPoolInfo(pool_id=options.experiment),
        common_environment_settings=[
            batch.EnvironmentSetting(name=name, value=value)
            for name, value in variables.items()
            if value
        ],
    )


def describe_task(rate: float, secrets: list[str]) -> batch.BatchTaskCreateOptions:
    # Whoever can read a job can read its commands and variables, so they hold only addresses.
    fetch = [f"{BIN}/python", WITH_SECRETS, *secrets, "--"] if secrets else []
    syncd = shlex.join([*fetch, f"{BIN}/syncd"])
    root = '"$AZ_BATCH_TASK_WORKING_DIR/out"'
    return batch.BatchTaskCreateOptions(
        id="lr-" + re.sub(r"[^\w-]", "_", str(rate)),
        # An evicted task may get no signal at all, so the interval is what it can lose.
        command_line=in_shell(
            f'exec {syncd} run {root} --trial "$AZ_BATCH_TASK_ID" --interval 10s --grace 25s '
            f"--latest-checkpoint -- {BIN}/python {TRAINER} {root} {rate} 3000"
        ),
        # One user for syncd and the trainer, and no administrator.
        user_identity=batch.UserIdentity(
            auto_user=batch.AutoUserSpecification(scope="pool", elevation_level="nonadmin")
        ),
        constraints=batch.BatchTaskConstraints(max_task_retry_count=3),
    )


def submit(
    options: argparse.Namespace,
    pool: management.Pool,
    job: batch.BatchJobCreateOptions,
    tasks: list[batch.BatchTaskCreateOptions],
) -> None:
    credential = DefaultAzureCredential()
    account = options.resource_group, options.account
    # Only the management API can give a pool an identity.
    with BatchManagementClient(credential, options.subscription, options.management_url) as manager:
        endpoint = manager.batch_account.get(*account).properties.account_endpoint
        manager.pool.create(*account, job.pool_info.pool_id, pool)
    with BatchClient(f"https://{endpoint}", credential) as client:
        try:
            client.create_job(job)
        except ResourceExistsError as error:
            if error.model.code != "JobExists":
                raise
            print(f"the job {job.id} exists, and keeps its store and trackers")
        client.create_tasks(job.id, tasks)
    print(f"the job {job.id} has the tasks {', '.join(task.id for task in tasks)}")


def batch_id(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        raise argparse.ArgumentTypeError("Batch takes up to 64 letters, digits, - and _")
    return text


def secret_address(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*=https://[\w.:-]+/secrets/[\w-]+(/\w+)?/?", text):
        # Without the text, which may be the key itself.
        raise argparse.ArgumentTypeError(
            "put the key in a key vault, and give its address: "
            "WANDB_API_KEY=https://VAULT.vault.azure.net/secrets/NAME"
        )
    return text


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("experiment", type=batch_id, help="also names the pool and the job")
    add("rates", type=float, nargs="+", metavar="rate")
    add("--subscription", required=True, metavar="ID")
    add("--resource-group", required=True, metavar="NAME", help="of the Batch account")
    add("--account", required=True, metavar="NAME", help="the Batch account")
    add("--storage-account", required=True, metavar="NAME")
    add("--container", required=True, metavar="NAME", help="holds the store")
    add(
        "--identity",
        required=True,
        metavar="RESOURCE_ID",
        help="a managed identity that is Storage Blob Data Contributor on the container",
    )
    add("--client-id", required=True, metavar="ID", help="of that identity")
    add("--source", required=True, metavar="GIT_URL", help="where the nodes clone syncd from")
    add("--track", action="append", default=[], metavar="URL", help="mlflow://NAME?uri=SERVER")
    add(
        "--secret",
        type=secret_address,
        action="append",
        default=[],
        metavar="VARIABLE=URL",
        help="a Key Vault secret, such as a tracker's key, that each task fetches into a variable",
    )
    add("--vm-size", default="Standard_D4s_v5", metavar="SIZE", help="default: %(default)s")
    add("--nodes", type=int, default=4, metavar="N", help="at most; default: %(default)s")
    add("--management-url", metavar="URL", help="in place of Azure Resource Manager's")
    add("--dry-run", action="store_true", help="print the requests as JSON, and send none")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    pool, job = describe_pool(options), describe_job(options)
    tasks = [describe_task(rate, options.secret) for rate in dict.fromkeys(options.rates)]
    if options.dry_run:
        plan = {"pool": pool.as_dict(), "job": job.as_dict(), "tasks": [t.as_dict() for t in tasks]}
        print(json.dumps(plan, indent=2))
        return
    try:
        submit(options, pool, job, tasks)
    except AzureError as error:
        sys.exit(f"cannot submit {job.id} to the Batch account {options.account}: {error}")


if __name__ == "__main__":
    main()
