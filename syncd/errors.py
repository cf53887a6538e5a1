"""The failures that syncd expects. Each says what failed, on what, and what to do."""

from syncd.base.redaction import redact


class SyncdError(Exception):
    """Something could not be stored, restored or delivered. Commands show it without a traceback.

    `problem` names the operation, its object and the cause; `remedy` is an instruction.
    """

    exit_code = 1

    def __init__(self, problem: str, remedy: str = "") -> None:
        self.problem = redact(problem)
        self.remedy = redact(remedy)
        super().__init__(self.problem, self.remedy)

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}" if self.remedy else self.problem


class UsageError(SyncdError):
    """A wrong argument or setting, which no retry will mend."""

    exit_code = 2


class MissingExtraError(UsageError):
    """An optional dependency is not installed."""

    @classmethod
    def of(cls, subject: str, package: str, extra: str) -> "MissingExtraError":
        return cls(
            f"{subject} needs the package {package}, which is not installed",
            f"run: pip install 'syncd[{extra}]'",
        )


class StoreError(SyncdError):
    """The store could not be read or written."""


class TrackerError(SyncdError):
    """A tracker could not be reached, or refused a request."""
