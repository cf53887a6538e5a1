import subprocess

import kubernetes_validate
import pytest
import yaml

from syncd.config.units import parse_duration
from tests.deploy import trainer
from tests.deploy.kubelet import Pod
from tests.deploy.machine import OTHER_USER
from tests.deploy.outcome import EVERY_STEP, assert_whole_training_is_stored, steps_in, stored
from tests.deploy.recipes import DEPLOY, read
from tests.support.trackers import MlflowProject
from tests.support.waiting import free_port

OLDEST, NEWEST = "1.29", kubernetes_validate.utils.latest_version()
TRIAL = "lr-1e-1"
CANNOT_SEE_WRITERS = "open files cannot be seen here"


def manifest(name, blanks=None):
    return yaml.safe_load(read(f"kubernetes/{name}.yaml", blanks))


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
@pytest.mark.parametrize("name", ["account", "job", "sidecar-job"])
def test_the_schemas_accept(name, version):
    kubernetes_validate.validate(manifest(name), version, strict=True)


def test_the_schemas_refuse_a_misspelt_field():
    with pytest.raises(kubernetes_validate.ValidationError, match="startProbe"):
        kubernetes_validate.validate(
            manifest("sidecar-job", {"startupProbe": "startProbe"}), NEWEST, strict=True
        )


@pytest.mark.parametrize("name", ["job", "sidecar-job"])
def test_the_grace_fits_the_pods(name):
    spec = manifest(name)["spec"]["template"]["spec"]
    words = [
        word for each in spec.get("initContainers", spec["containers"]) for word in each["args"]
    ]
    (grace,) = (word.removeprefix("--grace=") for word in words if word.startswith("--grace="))
    assert parse_duration(grace) < spec["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("code", [0, 3])
def test_a_pod_that_is_left_alone_ends_with_the_code_of_syncd_run(code):
    (container,) = manifest("job")["spec"]["template"]["spec"]["containers"]
    assert subprocess.call([*container["command"], "sh", "-c", f"exit {code}"]) == code


@pytest.fixture
def pod_of(scratch, store, train_py, mlflow_project):
    """Gives a new pod, with empty volumes, for the index 1 of a Job."""
    image = {
        "/app/train.py": train_py,
        "/app/train-and-flush.sh": DEPLOY / "docker/train-and-flush.sh",
    }

    def pod_of(name, *, bucket="/store", as_other_user=()):
        blanks = {
            "s3://BUCKET": bucket,
            "http://MLFLOW_HOST:5000": mlflow_project.server,
            "line-fit": mlflow_project.name,
            "0.0.0.0": "127.0.0.1",
            "9464": free_port(),
        }
        spec = manifest(name, blanks)["spec"]["template"]["spec"]
        # The hard case: with this code the Job would count an evicted pod as done.
        spec["containers"][0]["env"].append({"name": "CODE_AFTER_SIGTERM", "value": "0"})
        for container in spec.get("initContainers", []) + spec["containers"]:
            if container["name"] in as_other_user:
                other = {"runAsUser": OTHER_USER, "runAsGroup": OTHER_USER}
                container["securityContext"] = container["securityContext"] | other
        return Pod(spec, scratch, image=image, outside={"/store": store}, index=1)

    return pod_of


@pytest.mark.slow
def test_an_evicted_job_goes_on_in_a_new_pod(pod_of, s3_url, mlflow_project):
    with pod_of("job", bucket=s3_url) as pod:
        pod.start()
        pod.main.wait_for_line(trainer.WAITING)
        pod.main.wait_until(lambda: pod.passes("trainer", "readinessProbe"))
        assert pod.main.stop() == 143
    assert mlflow_project.run().state == "paused"

    with pod_of("job", bucket=s3_url) as pod:
        pod.start()
        assert pod.main.wait() == 0
        assert "resuming from /data/checkpoint-15" in pod.main.log
    assert_whole_training_is_stored(f"{s3_url}/{mlflow_project.name}", TRIAL)
    run = mlflow_project.run()
    assert (run.state, steps_in(run)) == ("finished", EVERY_STEP)


@pytest.mark.slow
@pytest.mark.parametrize("as_other_user", [(), ("restore", "trainer")], ids=["one-user", "two"])
def test_an_evicted_job_with_a_sidecar_goes_on_in_a_new_pod(
    as_other_user, pod_of, store, mlflow_project
):
    project = MlflowProject(mlflow_project.server, f"{mlflow_project.name}-sidecar")
    with pod_of("sidecar-job", as_other_user=as_other_user) as pod:
        pod.start()
        pod.main.wait_for_line(trainer.WAITING)
        assert pod.passes("syncd", "livenessProbe")
        pod.exec("trainer", "syncd", "flush", "/data")
        status = pod.exec("trainer", "syncd", "status", "/data")
        assert (CANNOT_SEE_WRITERS in status) == bool(as_other_user)
        assert pod.main.stop() == 143
        assert stored(store / project.name, f"{TRIAL}/checkpoint-15/model.json")
        assert pod.stop_sidecars() == [0]

    with pod_of("sidecar-job", as_other_user=as_other_user) as pod:
        pod.start()
        assert pod.main.wait() == 0
        assert "resuming from /data/checkpoint-15" in pod.main.log
        # The sidecar is killed with no grace at all, so the flush alone has done this.
    assert_whole_training_is_stored(store / project.name, TRIAL)
    assert steps_in(project.run()) == EVERY_STEP
