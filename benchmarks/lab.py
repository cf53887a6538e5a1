"""What the rows share: a MinIO on loopback, and ways to measure a process that uses it."""

import contextlib
import os
import re
import shutil
import ssl
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import psutil
from blake3 import blake3

from benchmarks.delay import delayed
from tests.support.waiting import free_port, running_server

KIB, MIB, GIB = 2**10, 2**20, 2**30
BUCKET = "bench"
TOOLS = Path(__file__).parents[1] / ".tools/bench"
CHECKPOINTS = TOOLS.with_name("checkpoints")
"""What train.py has written."""

_USER, _PASSWORD = "labuser", "labsecret123"
# A child inherits its parent's peak memory, so a small process starts the one that is measured.
_LAUNCHER = """
import os, sys, time
started = time.monotonic()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(2, 2, 1)])
_, status, used = os.wait4(child, 0)
print(time.monotonic() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float
    requests: float
    sent_mib: float


def summary(costs):
    """The medians of each key's runs, and their number."""
    return {
        key: Cost(*map(statistics.median, zip(*runs, strict=True)))._asdict() | {"runs": len(runs)}
        for key, runs in costs.items()
    }


class Lab:
    """A scratch directory and an empty bucket. Requests and bytes are counted by MinIO."""

    def __init__(self, directory, server, endpoint, certificate):
        self.directory = directory
        self.endpoint = endpoint
        self.certificate = certificate
        self._server = server
        self._trust = ssl.create_default_context(cafile=certificate) if certificate else None
        self.environment = _environment(directory, endpoint, certificate)

    def counts(self):
        """Requests served and bytes received so far."""
        time.sleep(0.05)  # a request is counted after its reply
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._trust)
        )
        with opener.open(f"{self._server}/minio/metrics/v3/api/requests") as reply:
            page = reply.read().decode()
        found = (
            re.findall(rf"^minio_api_requests_{name}{{.*}} (\S+)$", page, re.MULTILINE)
            for name in ("total", "traffic_received_bytes")
        )
        return tuple(sum(map(float, values)) for values in found)

    def counts_since(self, earlier):
        return tuple(now - then for now, then in zip(self.counts(), earlier, strict=True))

    def run(self, *command, check=True):
        done = subprocess.run(
            [*map(str, command)], env=self.environment, capture_output=True, text=True, check=False
        )
        if check and done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
        return done

    def measure(self, command):
        os.sync()  # or this process would pay for the writes of the one before
        before = self.counts()
        times = self.run(sys.executable, "-IS", "-c", _LAUNCHER, *command).stdout.split()
        requests, sent = self.counts_since(before)
        return Cost(*map(float, times), requests, sent / MIB)

    @contextlib.contextmanager
    def running(self, *command):
        with open(self.directory / "log", "ab") as log:
            process = psutil.Popen(
                [*map(str, command)], env=self.environment, stdout=log, stderr=log
            )
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()

    def discard(self, name):
        """Free the disk of a prefix of the bucket, and of a scratch directory of that name."""
        for place in (self.directory / "minio" / BUCKET, self.directory):
            shutil.rmtree(place / name, ignore_errors=True)


@contextlib.contextmanager
def open_lab(directory, *, delay=0.0, rate=None, tls=False):
    port, certificates = free_port(), directory / "certificates"
    (directory / "minio" / BUCKET).mkdir(parents=True)
    certificates.mkdir()
    certificate = _make_certificate(certificates) if tls else None
    command = [TOOLS / "bin/minio", "server", directory / "minio", "--certs-dir", certificates]
    settings = {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_PROMETHEUS_AUTH_TYPE": "public",
        "MINIO_ROOT_USER": _USER,
        "MINIO_ROOT_PASSWORD": _PASSWORD,
    }
    command += ["--address", f"127.0.0.1:{port}"]
    with contextlib.ExitStack() as stack:
        log = directory / "minio.log"
        stack.enter_context(running_server(command, port, log, env=os.environ | settings))
        front = stack.enter_context(delayed(port, delay, rate)) if delay or rate else port
        host = f"http{'s' * tls}://127.0.0.1"
        lab = Lab(directory, f"{host}:{port}", f"{host}:{front}", certificate)
        lab.run("s5cmd", "ls")  # it waits until MinIO is ready
        yield lab


def write_noise(path, size, seed="", offset=0):
    """Bytes that do not compress or repeat, made faster than the kernel makes random ones."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    stream = blake3(f"{path.name}{seed}".encode())
    with open(path, "r+b") as file:
        file.seek(offset)
        file.writelines(
            stream.digest(min(8 * MIB, size - start), seek=start)
            for start in range(0, size, 8 * MIB)
        )


def write_weights(path, size):
    """Real bf16 weights again and again, each time from another start, so no chunk repeats."""
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = memoryview((CHECKPOINTS / "bf16/checkpoint-50/model.safetensors").read_bytes())
    with open(path, "wb") as file:
        file.writelines(
            weights[(at := MIB + start // KIB) : at + min(8 * MIB, size - start)]
            for start in range(0, size, 8 * MIB)
        )


def digest_of(directory):
    digest = blake3()
    for path in sorted(path for path in directory.rglob("*") if path.is_file()):
        digest.update(bytes(path.relative_to(directory))).update_mmap(path)
    return digest.digest()


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / KIB


def _make_certificate(directory):
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=bench"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "private.key"]
    subprocess.run([*command, "-out", "public.crt"], cwd=directory, check=True, capture_output=True)
    return directory / "public.crt"


def _environment(directory, endpoint, certificate):
    """Nothing of the user's: no profile, no proxy, no setting of a tool's."""
    trust = {"SSL_CERT_FILE": certificate, "AWS_CA_BUNDLE": certificate} if certificate else {}
    return {
        "PATH": f"{Path(sys.executable).parent}:{TOOLS / 'bin'}:{os.defpath}",
        "HOME": directory,
        "AWS_ACCESS_KEY_ID": _USER,
        "AWS_SECRET_ACCESS_KEY": _PASSWORD,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "S3_ENDPOINT_URL": endpoint,
        "RCLONE_CONFIG_S3_TYPE": "s3",
        "RCLONE_CONFIG_S3_PROVIDER": "Minio",
        "RCLONE_CONFIG_S3_ENV_AUTH": "true",
        "RCLONE_CONFIG_S3_ENDPOINT": endpoint,
        "RESTIC_PASSWORD": _PASSWORD,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        **trust,
    }
