"""Whole files to snapshots, and back. docs/format.md describes the bytes and the protocol."""

from syncd.base.paths import PARTS, is_under
from syncd.store.changes import Change, Commit, Rejection
from syncd.store.entries import Content, Directory, Entry, File, Link, Source
from syncd.store.errors import DamageError, NewerFormatError, NoSnapshotError, StoreRefusedError
from syncd.store.forget import ForgetResult
from syncd.store.limits import Limits
from syncd.store.prune import PruneResult
from syncd.store.records import Checkpoint, Experiment, Owner, SnapshotInfo, TrialRecord
from syncd.store.restorer import TEMPORARY_PREFIX
from syncd.store.restoring import RestoreResult, restore
from syncd.store.retention import Retention
from syncd.store.snapshot import Snapshot
from syncd.store.store import Store
from syncd.store.verify import VerifyResult
from syncd.store.writer import Writer

__all__ = [
    "PARTS",
    "TEMPORARY_PREFIX",
    "Change",
    "Checkpoint",
    "Commit",
    "Content",
    "DamageError",
    "Directory",
    "Entry",
    "Experiment",
    "File",
    "ForgetResult",
    "Limits",
    "Link",
    "NewerFormatError",
    "NoSnapshotError",
    "Owner",
    "PruneResult",
    "Rejection",
    "RestoreResult",
    "Retention",
    "Snapshot",
    "SnapshotInfo",
    "Source",
    "Store",
    "StoreRefusedError",
    "TrialRecord",
    "VerifyResult",
    "Writer",
    "is_under",
    "restore",
]
