"""What any daemon needs: Linux calls, SQLite, threads, deadlines, logging and plugins."""

from syncd.base.threads import spawn
from syncd.base.timing import Backoff, Deadline

__all__ = ["Backoff", "Deadline", "spawn"]
