import contextlib
import fcntl
import os
import pty
import select
import shlex
import signal
import subprocess
import termios

import pytest

from tests.run.jobs import descendants, is_alive, lose_node, python, wait_for_line
from tests.support.command import in_background
from tests.support.waiting import installed, wait_for

pytestmark = pytest.mark.slow

NAMES_ITS_SIGNALS = """
import signal, sys
numbers = {signal.SIGINT, signal.SIGUSR1, signal.SIGTERM}
assert not signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("name?", flush=True)
print("hello", input(), sys.stdout.isatty(), flush=True)
while (info := signal.sigwaitinfo(numbers)).si_signo != signal.SIGTERM:
    how = "relayed" if info.si_pid else "typed"
    print(f"{signal.Signals(info.si_signo).name} {how}", flush=True)  # in one piece
sys.exit(5)
"""


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.screen = descriptor, ""

    def type(self, keys):
        os.write(self.descriptor, keys)

    def expect(self, text):
        def is_shown():
            while text not in self.screen and select.select([self.descriptor], [], [], 0)[0]:
                self.screen += os.read(self.descriptor, 4096).decode()
            return text in self.screen

        wait_for(is_shown, timeout=180, what=text)


@contextlib.contextmanager
def on_a_terminal(*command):
    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(command, **streams, start_new_session=True, preexec_fn=take_terminal)  # noqa: PLW1509
    try:
        yield process, Terminal(ours)
    finally:
        lose_node(process)
        os.close(ours)
        os.close(theirs)


def test_the_command_has_the_terminal_and_gets_each_signal_once(job):
    command = [installed("syncd"), "run", job.root, *job.options, "--", *python(NAMES_ITS_SIGNALS)]
    with on_a_terminal(*command) as (process, terminal):
        terminal.expect("name?")
        terminal.type(b"you\n")
        terminal.expect("hello you True")
        # Held back until the command has its own, or the kernel could merge the two.
        process.send_signal(signal.SIGSTOP)
        terminal.type(b"\x03")
        terminal.expect("SIGINT typed")
        process.send_signal(signal.SIGCONT)
        process.send_signal(signal.SIGUSR1)
        terminal.expect("SIGUSR1 relayed")
        assert "SIGINT relayed" not in terminal.screen
        process.send_signal(signal.SIGINT)
        terminal.expect("SIGINT relayed")
        process.terminate()
        assert process.wait(180) == 5


def test_a_trainer_behind_a_shell_still_gets_to_save(job):
    trainer = shlex.join(map(str, job.trainer("--save-on-term", "0.5")))
    options = ["--grace", "300", "--max-restarts", "5"]
    with job.running("sh", "-c", f"HOLD_AT=1 {trainer}; exit", options=options) as run:
        wait_for_line(run, "holding")
        assert run.stop() == 128 + signal.SIGTERM
    assert "checkpoint-2" in job.stored()
    assert "attempt 2" not in run.log


def test_as_pid_1_it_reaps_orphans_and_hears_sigterm(job):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run(["env", *unshare, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user may not make a PID namespace")
    script = """
        orphan=$(sh -c 'sleep 0.1 >/dev/null & echo $!')
        while [ -e /proc/$orphan ]; do sleep 0.05; done
        echo "reaped by $PPID"; exec sleep 600
    """
    run = [installed("syncd"), "run", job.root, *job.options, "--", "sh", "-c", script]
    with in_background(*unshare, *run, log=job.new_log()) as container:
        wait_for_line(container, "reaped by 1")
        inside = descendants(container.process.pid)
        os.kill(inside[0], signal.SIGTERM)
        assert container.process.wait(180) == 128 + signal.SIGTERM
    assert not any(map(is_alive, inside))
