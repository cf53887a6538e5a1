"""From capture to the store: what has changed, what may be deleted, and when to commit."""

from syncd.snapshotter.pipeline import SnapshotPipeline, is_rolled_back, writer_name

__all__ = ["SnapshotPipeline", "is_rolled_back", "writer_name"]
