"""The one place that decides whether, and for how long, a failed request is repeated."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from syncd.base.redaction import redact
from syncd.base.timing import Backoff
from syncd.errors import StoreError
from syncd.store.backends.protocol import Backend, DeniedError, FullError, Listed, RefusedError
from syncd.store.errors import StoreFullError, StoreRefusedError
from syncd.store.limits import Limits

Result = TypeVar("Result")

log = logging.getLogger(__name__)

_RETRIES = Backoff(0.1, 5, jitter=1)


class RetryingBackend:
    """Every failure comes out as a StoreError, but for FileNotFoundError from `read`."""

    def __init__(self, inner: Backend, url: str, limits: Limits) -> None:
        self.failures = 0
        """Tries that have failed, also those that a later try made good."""
        self._inner = inner
        self._url = url.rstrip("/")
        self._limits = limits
        self._has_answered = False

    @property
    def creates_atomically(self) -> bool:
        return self._inner.creates_atomically

    def now(self) -> float:
        """By the store's clock, if a listing has shown it, as a bucket's does. Else by ours."""
        lead: float = getattr(self._inner, "clock_lead", 0.0)
        return time.time() + lead

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        def attempt() -> bytes | None:
            try:
                return self._inner.read(name, span)
            except FileNotFoundError:
                return None
            except EOFError:  # the span starts beyond the end
                return b""

        if (data := self._repeat("read", name, attempt)) is None:
            raise FileNotFoundError(name)
        return data

    def write(self, name: str, data: bytes) -> None:
        self._repeat("write", name, lambda: self._inner.write(name, data))

    def create(self, name: str, data: bytes, recheck: Callable[[], object] = object) -> bool:
        """`recheck` runs before each further try, and ends them by raising a StoreError."""
        return self._repeat("create", name, lambda: self._inner.create(name, data), recheck)

    def list(self, folder: str, after: str = "") -> list[Listed]:
        return self._repeat("list", folder, lambda: self._inner.list(folder, after))

    def delete(self, name: str, recheck: Callable[[], object] = object) -> None:
        self._repeat("delete", name, lambda: self._inner.delete(name), recheck)

    def close(self) -> None:
        self._inner.close()

    def _repeat(
        self,
        verb: str,
        name: str,
        attempt: Callable[[], Result],
        recheck: Callable[[], object] = object,
    ) -> Result:
        import tenacity

        def is_worth_repeating(state: tenacity.RetryCallState) -> bool:
            error = state.outcome.exception() if state.outcome else None
            self.failures += error is not None
            if verb == "write":
                _release_frames(error)
            if isinstance(error, DeniedError) and state.attempt_number == 1:
                self._inner.close()  # the credentials may have been renewed since we read them
                return True
            if not isinstance(error, Exception) or isinstance(error, RefusedError):
                return False
            log.debug("cannot %s %s/%s yet: %s", verb, self._url, name, _describe(error))
            return True

        limits = self._limits
        repeat = tenacity.Retrying(
            retry=is_worth_repeating,
            stop=tenacity.stop_after_delay(
                limits.patience if self._has_answered else limits.first_patience
            ),
            wait=lambda state: _RETRIES.pause(state.attempt_number),
            before=lambda state: recheck() if state.attempt_number > 1 else None,  # type: ignore[arg-type]
            reraise=True,
        )
        try:
            result = repeat(attempt)
        except StoreError:
            raise
        except Exception as error:
            problem = f"cannot {verb} {self._url}/{name}: {_describe(error)}"
            if isinstance(error, RefusedError):
                kind = StoreFullError if isinstance(error, FullError) else StoreRefusedError
                raise kind(problem, error.remedy) from error
            remedy = "check the network, the endpoint and the store's health"
            raise StoreError(problem, remedy) from error
        self._has_answered = True
        return result


def _release_frames(error: BaseException | None) -> None:
    """They hold the chunk, often in a cycle, and an outage would pile up one for each failure."""
    while error and error.__traceback__:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def _describe(error: Exception) -> str:
    return redact(str(error).strip().partition("\n")[0] or type(error).__name__)
