import contextlib
import os
import re
import shlex
import shutil
import subprocess
import zipfile

import pytest
import yaml
from hatchling.builders.wheel import WheelBuilder

from syncd.config.units import parse_duration
from tests.deploy.machine import Machine, new_volume
from tests.deploy.outcome import steps_in, stored
from tests.deploy.recipes import CHECKOUT, DEPLOY, read
from tests.support.trackers import MlflowProject
from tests.support.waiting import free_port, installed

DOCKERFILES = sorted(str(path.relative_to(DEPLOY)) for path in DEPLOY.rglob("Dockerfile"))


def instructions(dockerfile, verb):
    """The words of each such instruction, without its flags."""
    lines = re.findall(rf"^{verb} (.*)", read(dockerfile).replace("\\\n", " "), re.MULTILINE)
    return [[word for word in shlex.split(line) if not word.startswith("--")] for line in lines]


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """What `docker build` would be sent."""
    directory = tmp_path_factory.mktemp("context")
    for name in re.findall(r"^!(.*)", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE):
        source, target = CHECKOUT / name, directory / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, target)
    return directory


def test_the_build_context_is_enough_for_the_wheel(context, tmp_path):
    (wheel,) = WheelBuilder(str(context)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        packages = {name.partition("/")[0] for name in archive.namelist()}
    assert packages > {"syncd", "syncd_mlflow", "syncd_ray", "syncd_wandb"}


@pytest.mark.parametrize("dockerfile", DOCKERFILES)
def test_the_build_context_has_what_is_copied(dockerfile, context):
    sources = [source for source, _ in instructions(dockerfile, "COPY")]
    assert sources
    assert not [source for source in sources if not (context / source).exists()]


def test_the_compose_specification_accepts():
    check = [installed("check-jsonschema"), "--builtin-schema", "vendor.compose-spec"]
    subprocess.run([*check, DEPLOY / "docker/compose.yaml"], check=True)


def test_the_grace_fits_the_services():
    service = yaml.safe_load(read("docker/compose.yaml"))["services"]["syncd"]
    grace = service["command"][service["command"].index("--grace") + 1]
    assert parse_duration(grace) < parse_duration(service["stop_grace_period"])


class Compose(contextlib.ExitStack):
    """Runs services on the image's files, as its user, and waits for their health checks."""

    def __init__(self, scratch, blanks):
        super().__init__()
        self._scratch = scratch
        project = yaml.safe_load(read("docker/compose.yaml", blanks))
        self.services = project["services"]
        self.volumes = {name: new_volume(scratch) for name in project["volumes"]}
        self.running = {}

    def up(self, name):
        if name in self.running:
            return self.running[name]
        service = self.services[name]
        for needed in service.get("depends_on", ()):
            self.up(needed)
        machine = self._machine(service)
        ((entrypoint,),) = instructions("docker/Dockerfile", "ENTRYPOINT")
        command = service.get("entrypoint", [entrypoint.strip("[]")]) + service["command"]
        self.running[name] = process = self.enter_context(machine.start(*command))
        if check := service.get("healthcheck"):
            process.wait_until(lambda: machine.succeeds(*check["test"][1:]), "its health check")
        return process

    def stop(self, name):
        return self.running.pop(name).stop()

    def _machine(self, service):
        ((user,),) = instructions("docker/Dockerfile", "USER")
        machine = Machine(self._scratch)
        machine.user, machine.group = map(int, user.split(":"))
        machine.writable = {top: new_volume(self._scratch) for top in ("/tmp", "/home/trainer")}
        for source, target in instructions("docker/Dockerfile", "COPY"):
            machine.read_only[target] = CHECKOUT / source
        for volume, target, *mode in (volume.split(":") for volume in service["volumes"]):
            mounts = machine.read_only if mode == ["ro"] else machine.writable
            mounts[target] = self.volumes[volume]
        for name, value in service.get("environment", {}).items():
            if value:
                machine.environment[name] = re.sub(r"\$\{\w+:-(.*)\}", r"\1", value)
        return machine


@pytest.mark.slow
def test_compose_goes_on_after_a_stop(scratch):
    port = free_port()
    blanks = {"5000": port, "9464": free_port(), "0.0.0.0": "127.0.0.1"}
    project = MlflowProject(f"http://127.0.0.1:{port}", "line-fit")
    with Compose(scratch, blanks) as compose:
        first_save = compose.volumes["data"] / "checkpoint-10/.syncd-complete"
        compose.up("trainer").wait_until(first_save.exists)
        assert compose.stop("trainer") == 143
        assert compose.stop("syncd") == 0

        metrics = compose.volumes["data"] / "metrics.jsonl"
        last_step = metrics.read_text().count("\n") + 20
        compose.services["trainer"]["command"][-1] = str(last_step)
        trainer = compose.up("trainer")
        assert trainer.wait() == 0
        assert "resuming from /data/checkpoint-" in trainer.log
        log = metrics.read_bytes()
        assert stored(compose.volumes["store"] / "line-fit", "lr-0.1/metrics.jsonl") == log
        steps = steps_in(project.run())
        assert (len(steps), set(steps)) == (log.count(b"\n"), set(range(1, last_step + 1)))


@pytest.mark.parametrize(
    ("trainer", "flush", "expected"), [(0, 0, 0), (0, 1, 1), (7, 0, 7), (7, 1, 7)]
)
def test_the_trainers_container_fails_if_training_or_flush_does(trainer, flush, expected, tmp_path):
    for name, code in {"python": trainer, "syncd": flush}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} $1\nexit {code}\n")
        (tmp_path / name).chmod(0o755)
    result = subprocess.run(
        [DEPLOY / "docker/train-and-flush.sh", tmp_path],
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stdout) == (expected, "python /app/train.py\nsyncd flush\n")
