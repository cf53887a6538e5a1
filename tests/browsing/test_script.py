"""The script in docs/format.md that needs no syncd."""

import re
import subprocess
import sys
from pathlib import Path

from syncd.store import Store
from tests.browsing.helpers import put
from tests.store.helpers import contents, files_under, noise

TESTS = Path(__file__).parents[1]


def run_script(directory, *arguments):
    page = (TESTS.parent / "docs/format.md").read_text().partition("## A reader")[2]
    (script,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert "import syncd" not in script
    assert "from syncd" not in script
    directory.mkdir()
    subprocess.run([sys.executable, "-c", script, *map(str, arguments)], cwd=directory, check=True)
    return files_under(directory)


def test_the_golden_store(tmp_path):
    golden = TESTS / "golden/format-1"
    assert run_script(tmp_path / "new", golden, ".") == contents(Store(golden).snapshot())
    assert run_script(tmp_path / "old", golden, "t/gone", 1) == {"t/gone": b"gone"}


def test_the_golden_store_of_format_2(tmp_path):
    golden = TESTS / "golden/format-2"
    assert run_script(tmp_path / "out", golden, ".") == contents(Store(golden).snapshot())


def test_a_store_of_today(writer, store, url, tmp_path):
    put(writer, {f"many/{number}": str(number) for number in range(600)})
    put(writer, {"many/1": None, "big": noise(20_000), "text": "compressible " * 1000})
    assert run_script(tmp_path / "out", url, "t") == contents(store.snapshot())
