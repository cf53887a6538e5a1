import logging
import sys
from types import SimpleNamespace

import pytest

from syncd.cli import main
from tests.store.conftest import _no_fsync, other, store, url, writer  # noqa: F401


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """Runs the command in this process, which spares each call the start of Python."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])
    loggers = [logging.root, logging.getLogger("syncd")]
    levels = [logger.level for logger in loggers]

    def run(*arguments, expect=0):
        monkeypatch.setattr(sys, "argv", ["syncd", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capfd.readouterr()
        assert exit_.value.code == expect, err
        return SimpleNamespace(out=out, err=err)

    yield run
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)
