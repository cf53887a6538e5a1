"""Real frameworks, killed inside a save, go on from the save before it on an empty disk.

`make frameworks` runs this. SYNCD_TEST_COMMAND names another `syncd` than that of this environment.
"""

import os
import re
import signal
import subprocess

import pytest

from tests.frameworks.catalog import FRAMEWORKS, HERE, python_of, script_of, variables
from tests.support.command import in_background, picture
from tests.support.waiting import installed, wait_for

SYNCD = os.path.abspath(os.environ.get("SYNCD_TEST_COMMAND") or installed("syncd"))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif("SYNCD_TEST_ENVIRONMENTS" not in os.environ, reason="see `make frameworks`"),
]


def steps_in(log):
    return [int(step) for step in re.findall(r"^step (\d+)$", log, re.MULTILINE)]


def text_of(path):
    return path.read_text() if path.exists() else ""


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_killed_in_a_save_it_resumes_on_an_empty_disk(name, tmp_path):
    home, store = tmp_path / "node", tmp_path / "store"
    place = {"cwd": home, "env": variables(name, home)}  # the state goes to this HOME

    def start(log, **more):
        home.mkdir()
        trainer = [python_of(name), "-u", HERE / "trainers/stall.py", *script_of(name)]
        line = [SYNCD, "run", "out", "--to", store, "--", *trainer]
        return in_background(*line, log=tmp_path / log, cwd=home, env=place["env"] | more)

    def while_it_runs(condition, what):
        def holds():
            assert first.process.poll() is None, first.log
            return condition()

        return wait_for(holds, timeout=300, what=what)

    with start("first.log", STALL="1") as first:
        trainer = int(while_it_runs(lambda: text_of(home / "held"), "the last step"))
        while_it_runs(lambda: any(home.glob(f"out/{FRAMEWORKS[name].second_save}")), "two saves")
        # This stands for the passes of the minutes that real saves lie apart.
        subprocess.run([SYNCD, "flush", "out"], capture_output=True, check=False, **place)
        (home / "go").touch()
        while_it_runs(lambda: text_of(home / "stalled"), "the stall in the third save")
        os.kill(trainer, signal.SIGKILL)
        assert first.process.wait() == 128 + signal.SIGKILL, first.log
    home.rename(tmp_path / "lost")

    with start("second.log") as second:
        code = second.process.wait()
    assert code == 0, second.log
    assert steps_in(second.log) == [5, 6], second.log

    subprocess.run([SYNCD, "restore", store, tmp_path / "copy"], check=True, **place)
    # A save that the trainer has dropped or the node has lost may rightly stay in the store.
    assert picture(home / "out").items() <= picture(tmp_path / "copy").items(), second.log
