"""Asks one question of a store, or of all the stores under a prefix."""

from collections.abc import Callable
from typing import Self, TypeVar

from syncd.base.parallel import run_all
from syncd.errors import StoreError
from syncd.store import NoSnapshotError, Store
from syncd.store.finding import stores_under

Answer = TypeVar("Answer")

_STORES_AT_ONCE = 8


class Stores:
    """The store at a URL or, if there is none, those under it. Close it, or use `with`."""

    def __init__(self, url: str) -> None:
        self.top = Store(url)
        self._url = url
        self._found: dict[str, Store] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for store in (self.top, *self._found.values()):
            store.close()

    @property
    def is_prefix(self) -> bool:
        return bool(self._found)

    def find(self) -> list[Store]:
        """Raises NoSnapshotError if there is none. A later call finds new ones too."""
        if not self._found and self.top.experiment():
            return [self.top]
        self._found = {url: self._found.get(url) or Store(url) for url in stores_under(self._url)}
        if not self._found:
            raise NoSnapshotError(
                f"{self.top.url} has no snapshots, and no store is under it",
                "check the URL, or fill it with `syncd watch`",
            )
        return [*self._found.values()]

    def ask(
        self, question: Callable[[Store], Answer]
    ) -> tuple[dict[Store, Answer], list[StoreError]]:
        """The answers and the failures: under a prefix, one bad store hides no other."""

        def ask_one(store: Store) -> Answer | StoreError:
            try:
                return question(store)
            except StoreError as error:
                if not self.is_prefix:
                    raise
                return error

        stores = [*self._found.values()] or self.find()
        outcomes = dict(zip(stores, run_all(ask_one, stores, _STORES_AT_ONCE), strict=True))
        failures = [outcome for outcome in outcomes.values() if isinstance(outcome, StoreError)]
        return {s: a for s, a in outcomes.items() if not isinstance(a, StoreError)}, failures


def short_name(url: str, prefix: str) -> str:
    """Of a store under a prefix; "" for the prefix itself."""
    return url.removeprefix(prefix.rstrip("/")).lstrip("/")
