"""The settings, their sources and units, and the limits that follow from them."""

from syncd.config.units import parse_size

__all__ = ["parse_size"]
