import shlex
import socket
import sys
from collections import defaultdict

import pytest

from syncd.config.units import parse_duration
from tests.deploy.machine import Machine, new_file, new_volume
from tests.deploy.outcome import steps_in, stored
from tests.deploy.recipes import CHECKOUT, read, tool

UNIT = "systemd/syncd@.service"


def settings_of(text):
    found = defaultdict(list)
    for line in text.splitlines():
        if "=" in line and not line.startswith("#"):
            key, _, value = line.partition("=")
            found[key].append(value)
    return found


def verify(scratch, text):
    tool("systemd-analyze", "systemd")
    unit = "/etc/systemd/system/syncd@.service"
    mounts = {unit: new_file(scratch, text, mode=0o644), "/opt/syncd": sys.prefix}
    writable = {top: new_volume(scratch) for top in ("/run", "/tmp")}
    machine = Machine(scratch, read_only=mounts, writable=writable)
    return machine.run("systemd-analyze", "verify", "--man=no", "syncd@line-fit.service")


def test_systemd_finds_nothing(scratch):
    assert verify(scratch, read(UNIT)) == ""


def test_systemd_would_find_a_misspelt_key(scratch):
    assert "Watchdog" in verify(scratch, read(UNIT, {"WatchdogSec": "Watchdog"}))


def test_the_grace_fits_the_unit():
    settings = settings_of(read(UNIT))
    command = shlex.split(*settings["ExecStart"])
    grace = command[command.index("--grace") + 1]
    assert parse_duration(grace) < parse_duration(*settings["TimeoutStopSec"])


@pytest.mark.slow
def test_it_gets_ready_feeds_the_watchdog_and_stores_all_at_a_stop(
    scratch, s3_url, tracker, monkeypatch
):
    name, run = tracker.name, new_volume(scratch)
    blanks = {"s3://BUCKET": s3_url, "http://MLFLOW_HOST:5000": tracker.server}
    specifiers = {"%i": name, "%S": "/var/lib", "%n": f"syncd@{name}.service"}
    settings = settings_of(read(UNIT, blanks | specifiers))
    root = {f"/srv/runs/{name}": new_volume(scratch)}
    keys = "[default]\naws_access_key_id = labuser\naws_secret_access_key = labsecret123\n"
    credential = f"syncd@{name}.service/" + settings["LoadCredential"][0].partition(":")[0]
    service = Machine(
        scratch,
        read_only=root
        | {"/opt/syncd": sys.prefix, f"/run/credentials/{credential}": new_file(scratch, keys)},
        writable={
            f"/var/lib/{settings['StateDirectory'][0]}": new_volume(scratch),
            "/tmp": new_volume(scratch),
            "/run/systemd": run,
        },
        environment=dict(each.split("=", 1) for each in settings["Environment"])
        | {"NOTIFY_SOCKET": "/run/systemd/notify", "WATCHDOG_USEC": 600_000},
    )
    service.environment |= {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    if tracker.kind == "wandb":  # as the EnvironmentFile would; its SDK finds no home to write in
        service.environment["SYNCD_TRACK"] = tracker.url

    monkeypatch.chdir(run)  # the path of a socket must be short
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind("notify")
        (run / "notify").chmod(0o777)
        notices.settimeout(120)
        with service.start(*shlex.split(*settings["ExecStart"]), is_init=False) as daemon:
            for awaited in (b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"):
                while notices.recv(4096) != awaited:
                    pass
            train = ["python", CHECKOUT / "examples/quickstart.py", f"/srv/runs/{name}/a", "0.1"]
            Machine(scratch, writable=root).run(*train)
            assert daemon.stop() == 0
    assert stored(f"{s3_url}/{name}", "a/checkpoint-30/model.json")
    assert steps_in(tracker.run()) == list(range(1, 31))
