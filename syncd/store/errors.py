"""Failures that callers of the store tell apart."""

from syncd.errors import StoreError


class StoreRefusedError(StoreError):
    """The store said no, and waiting will not change that: a missing bucket, bad credentials."""


class StoreFullError(StoreRefusedError):
    """The disk or the quota of a store in a directory is used up."""


class DamageError(StoreError):
    """Something that a snapshot needs is missing, or is not what was written."""

    def __init__(self, problem: str, remedy: str = "run `syncd verify` on the store") -> None:
        super().__init__(problem, remedy)
        self.cause = self.problem
        """The problem without the name of the snapshot that has it."""


class RolledBackError(StoreError):
    """The store no longer has a snapshot that it had shown as its newest."""


class NoSnapshotError(StoreError):
    """The snapshot was pruned, or never existed."""


class NewerFormatError(StoreError):
    """A later release of syncd wrote this."""

    @classmethod
    def of(cls, subject: str, found: int, known: int) -> "NewerFormatError":
        return cls(
            f"{subject} has format version {found}, and this syncd reads up to version {known}",
            "upgrade syncd from the source that you installed it from",
        )
