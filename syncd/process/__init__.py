"""A child process that exchanges typed messages with its parent, one line of JSON each."""

from syncd.process.child import Child
from syncd.process.parent import Parent

__all__ = ["Child", "Parent"]
