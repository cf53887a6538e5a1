"""Turns the files that trainers already write into rows and descriptions."""

from syncd.capture.trial import Trial
from syncd.metrics.readers.catalog import Catalog
from syncd.metrics.readers.description import Description, describe
from syncd.metrics.readers.protocol import (
    Batch,
    Reader,
    ReadRequest,
    Record,
    Selective,
    Skipped,
    Value,
)
from syncd.metrics.readers.sources import Source, Sources

__all__ = [
    "Batch",
    "Catalog",
    "Description",
    "ReadRequest",
    "Reader",
    "Record",
    "Selective",
    "Skipped",
    "Source",
    "Sources",
    "Trial",
    "Value",
    "describe",
]
