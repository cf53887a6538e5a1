import contextlib
import os
import signal
import termios
from pathlib import Path

import pytest

from tests.run.jobs import descendants, is_alive, python, wait_for_line
from tests.run.test_signals import on_a_terminal
from tests.store.helpers import files_under
from tests.support.command import picture, syncd, syncd_in_background
from tests.support.node import write
from tests.support.waiting import installed, wait_for

pytestmark = pytest.mark.slow


def logs(job, *options):
    return syncd("logs", job.store, *options).stdout.splitlines()


def helper_of(parent, ending):
    def find():
        for pid in descendants(parent):
            with contextlib.suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                if any(word.endswith(ending) for word in words[:4]):
                    return pid
        return None

    return wait_for(find)


def test_the_console_outlives_its_node_and_stays_out_of_the_root(job):
    script = f"""
import os, sys
assert not os.listdir({str(job.root)!r})
print("attempt", os.environ["SYNCD_ATTEMPT"], os.environ["MY_API_KEY"], flush=True)
sys.stderr.write("".join(f"\\r{{n}}%" for n in range(101)) + "\\nValueError: no end of line")
sys.exit(3)
"""
    env = {**os.environ, "MY_API_KEY": "hunter2hunter2"}
    first = job.run(*python(script), env=env, expect=3)
    assert first.stdout == "attempt 1 hunter2hunter2\n"
    assert "\n99%\n100%\nValueError: no end of line" in first.stderr
    assert not any(b"hunter2" in data for data in picture(job.state).values() if data)
    job.move_to_a_new_node()
    job.run(*python(script), env=env, expect=3)
    rest = ["100%", "ValueError: no end of line"]
    assert logs(job) == [
        *("==> attempt 1 <==", "attempt 1 ***", *rest),
        *("==> attempt 2 <==", "attempt 2 ***", *rest),
    ]
    assert logs(job, "--attempt", "1", "--tail", "1") == rest[1:]
    syncd("restore", job.store, job.place / "restored")
    assert not picture(job.place / "restored")

    job.store = job.options[1] = job.place / "another-store"
    job.run("echo", "private", options=["--no-console"])
    assert "has no console" in syncd("logs", job.store, expect=1).stderr


def test_a_flood_arrives_whole_and_is_followed_within_the_cap(job):
    script = "for n in range(15_000): print(f'{n:0999}')\nprint('waiting', flush=True); input()"
    options = ["--interval", "0.2", "--trial", "a"]
    with job.running(*python(f"{script}; print('end')"), options=options, stdin=-1) as run:
        wait_for_line(run, "waiting")
        with syncd_in_background("logs", job.store, "-f", log=job.new_log()) as follower:
            wait_for_line(follower, "waiting")
            run.process.communicate(b"\n", timeout=180)
            wait_for_line(follower, "waiting\nend\n")
    assert "".join(f"{n:0999}\n" for n in range(15_000)) in "".join(
        line for line in run.log.splitlines(keepends=True) if "syncd:" not in line
    )
    stored = logs(job, "a")
    assert (int(stored[0]), stored[-1]) == (0, "end")
    assert sum("left out" in line for line in stored) == 1
    assert 9e6 < sum(map(len, stored)) < 10 * 2**20


def test_no_process_of_syncd_holds_the_trainer_up(job):
    script = """
import os
print("pid", os.getpid(), "is ready", flush=True)
while word := input():
    print("x" * 40_000_000 if word == "flood" else "", word, "is through", flush=True)
"""
    with job.running(*python(script), stdin=-1, bufsize=0) as run:

        def gets_through(word):
            run.process.stdin.write(f"{word}\n".encode())
            wait_for(lambda: f"{word} is through" in run.log)

        wait_for_line(run, "is ready")
        os.kill(helper_of(run.process.pid, "relay.py"), signal.SIGKILL)
        gets_through("a new relay")
        relay = helper_of(run.process.pid, "relay.py")
        scribe = helper_of(relay, "console.scribe")  # the first relay's may still be ending
        os.kill(scribe, signal.SIGSTOP)
        run.process.send_signal(signal.SIGSTOP)
        try:
            gets_through("flood")
        finally:
            os.kill(scribe, signal.SIGCONT)
        everyone = descendants(run.process.pid)
        run.process.kill()
        os.kill(relay, signal.SIGTERM)
        gets_through("an orphan")
        run.process.stdin.write(b"\n")
        wait_for(lambda: not any(map(is_alive, everyone)))
    syncd("watch", job.root, *job.options, "--once")
    stored = "\n".join(logs(job))
    assert "came too fast" in stored
    assert stored.endswith("an orphan is through")


def test_a_terminal_keeps_its_size_its_modes_and_its_bytes(job):
    script = """
import os, signal, sys, tty
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGWINCH})
print("terminals:", sys.stdout.isatty(), sys.stderr.isatty())
while os.get_terminal_size().columns != 132:
    signal.sigwait({signal.SIGWINCH})
tty.setcbreak(1)
print("\\x1b[1mpress a key\\x1b[0m")
print("got", sys.stdin.read(1))
"""
    command = [installed("syncd"), "run", job.root, *job.options, "--", *python(script)]
    with on_a_terminal(*command) as (process, terminal):
        terminal.expect("terminals: True True\r\n")
        termios.tcsetwinsize(terminal.descriptor, (40, 132))
        terminal.expect("\x1b[1mpress a key\x1b[0m\r\n")
        terminal.type(b"y")
        terminal.expect("got y")
        terminal.expect("all is safe")
        assert process.wait(180) == 0
    assert logs(job) == ["terminals: True True", "press a key", "got y"]


def test_a_sidecar_shows_the_trials_own_logs(job):
    write(job.root / "a/train.log", "\r1%\r99%\n\x1b]0;title\x07token=hunter2\n")
    write(job.root / "b/stderr", "boom\n")
    write(job.root / "b/notes.txt", "no console\n")
    syncd("watch", job.root, *job.options, "--once")
    assert logs(job) == ["==> a/train.log <==", "99%", "token=***", "==> b/stderr <==", "boom"]
    assert logs(job, "b") == ["boom"]


@pytest.mark.parametrize("path", ["t", ".syncd-parts/console"])
def test_a_purge_erases_the_console(job, path):
    job.run("sh", "-c", f"touch {job.root}/file; echo hunter2", options=["--trial", "t"])
    assert b"hunter2" in b"".join(files_under(job.store).values())
    syncd("forget", job.store, path, "--purge")
    assert b"hunter2" not in b"".join(files_under(job.store).values())
    assert syncd("verify", job.store, "--data").returncode == 0
