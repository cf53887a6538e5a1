"""Runs a trainer unchanged. With STALL set, holds it before its third save and stalls it in that.

It talks to the test through files in the working directory: `held`, `go` and `stalled`.
Unlike tests/trainers/stall.py, it also stops writers in C++ and Rust, and on other threads.
"""

import ctypes
import faulthandler
import os
import resource
import runpy
import signal
import sys
import time
from pathlib import Path

# More than any log of these trainers, and less than their weights.
_BYTES_WRITTEN = 20_000


def stall_in_the_next_large_file():
    # The writer gets SIGXFSZ, has its traceback written, and sleeps in `pause`: all without Python.
    libc = ctypes.CDLL(None)
    libc.signal(int(signal.SIGXFSZ), libc.pause)
    report = os.open("stalled", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGXFSZ, report, all_threads=True, chain=True)
    resource.setrlimit(resource.RLIMIT_FSIZE, (_BYTES_WRITTEN, resource.RLIM_INFINITY))


def print_and_hold(*words, **options):
    print(*words, **options)
    if words == ("step", 6) and "STALL" in os.environ:
        # The job's log may be over the limit already.
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        Path("held").write_text(str(os.getpid()))
        while not Path("go").exists():
            time.sleep(0.02)
        stall_in_the_next_large_file()


del sys.argv[0]
runpy.run_path(sys.argv[0], {"print": print_and_hold}, run_name="__main__")
