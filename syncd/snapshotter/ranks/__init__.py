"""One trainer on several nodes, each of which has only its own part of a checkpoint.

Rank 0 announces a checkpoint. Each rank commits its part to a place that readers do not see, and
whoever finds all parts there moves them into the tree in one commit.
"""

from syncd.snapshotter.ranks.naming import rank_of, with_rank
from syncd.snapshotter.ranks.ranks import Ranks
from syncd.snapshotter.ranks.staging import Note

__all__ = ["Note", "Ranks", "rank_of", "with_rank"]
