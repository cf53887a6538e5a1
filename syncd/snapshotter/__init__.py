"""From capture to the store: what has changed, what may be deleted, and when to commit."""

from syncd.snapshotter.pipeline import SnapshotService, writer_name
from syncd.snapshotter.waiting import Waiting

__all__ = ["SnapshotService", "Waiting", "writer_name"]
