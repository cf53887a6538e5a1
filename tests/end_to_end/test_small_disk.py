"""The trainer keeps its disk, whatever becomes of the store."""

import shutil
import subprocess

import pytest

from tests.support.waiting import installed

pytestmark = pytest.mark.slow

_SAVE = """
save() {
    mkdir -p disk/root/t/step_$1 && head -c 8M /dev/urandom > disk/root/t/step_$1/weights.bin &&
    touch disk/root/t/step_$1/.syncd-complete && rm -rf disk/root/t/step_$(($1 - 1))
}
"""


def on_a_small_disk(place, script):
    """Runs it in namespaces of its own, with 64 MiB at ./disk, and returns the file `log`."""
    unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("this user cannot mount a small disk")
    start = f"""
        set -e; mkdir disk; mount -t tmpfs -o size=64m tmpfs disk; mkdir disk/root; touch log
        syncd={installed("syncd")}
    """
    command = [*unshare, "sh", "-c", start + _SAVE + script]
    code = subprocess.run(command, cwd=place, timeout=200, check=False).returncode
    log = (place / "log").read_text()
    assert code == 0, log
    assert "Traceback" not in log
    return log


def test_a_store_on_the_trainers_disk_leaves_room_for_the_next_save(tmp_path):
    log = on_a_small_disk(
        tmp_path,
        """
        $syncd watch disk/root --to disk/store --state state --keep all --settle 0 2> log &
        until grep -q found log; do sleep 0.05; done
        for step in $(seq 10); do
            save $step
            $syncd flush disk/root --state state >> log 2>&1 || true
        done
        """,
    )
    assert "the store shares the trainer's disk" in log


def test_prune_works_on_a_full_disk(tmp_path):
    on_a_small_disk(
        tmp_path,
        """
        for step in 1 2 3; do
            save $step
            $syncd watch disk/root --to disk/store --state state --keep all --once 2>> log
        done
        cat /dev/zero > disk/ballast || true
        $syncd prune disk/store --keep 1 --keep-within 0 --keep-checkpoints 0 >> log 2>&1
        $syncd verify disk/store --data >> log 2>&1
        test "$(ls disk/store/snapshots | wc -l)" -lt 3
        """,
    )


def test_deleted_checkpoints_are_let_go_while_the_store_hangs(tmp_path, s3_url, s3_proxy):
    s3_proxy.fail("hang", only=lambda request: request.size > 1 << 20)
    on_a_small_disk(
        tmp_path,
        f"""
        $syncd watch disk/root --to {s3_url} --state state --concurrency 1 2> log &
        is_held() {{ ls -l /proc/$!/fd | grep -q weights.bin; }}
        mkdir -p disk/root/t/step_1
        head -c 40M /dev/urandom > disk/root/t/step_1/weights.bin
        until is_held; do sleep 0.05; done
        rm -r disk/root/t/step_1
        for try in $(seq 400); do is_held || break; sleep 0.05; done
        head -c 40M /dev/urandom > disk/root/t/next.bin
        """,
    )
