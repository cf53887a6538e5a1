"""How a daemon tells the world whether the work is safe."""

from syncd.daemon.reporting.reporter import Reporter

__all__ = ["Reporter"]
