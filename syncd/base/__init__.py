"""What any daemon needs: Linux calls, SQLite, text, threads, deadlines, logging and plugins."""

from syncd.base.text import decode
from syncd.base.threads import spawn
from syncd.base.timing import Backoff, Deadline, Timings

__all__ = ["Backoff", "Deadline", "Timings", "decode", "spawn"]
