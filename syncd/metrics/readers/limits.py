"""Bounds on what a file can cost. docs/metrics.md states them."""

from syncd.config.units import MIB

BATCH_BYTES = MIB // 4
"""One read stops at the first record that ends past this many bytes."""

RECORD_BYTES = 16 * MIB
DEPTH = 64
VALUES = 50_000
KEY_LENGTH = 1000
TEXT_LENGTH = 4096
SHOWN_TEXT_BYTES = 64 * 1024
QUOTED_LINES = 100
CONFIG_BYTES = MIB
RAY_STATE_BYTES = 128 * MIB

MEDIA_FILES = 1000
MEDIA_BYTES = 256 * MIB
"""Of the images and texts in a trial's logs, so many and so much are sent."""

DATA_TABLES = 200
"""Of a trial's tables that are named as examples, this many are checked for being logs."""
