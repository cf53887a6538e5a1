"""Lists of packs that no snapshot needs. The date of a list starts their last hour."""

import re
import secrets
from collections.abc import Collection, Iterable

from syncd.base.parallel import run_all
from syncd.store import packs
from syncd.store.backends import Backend, Listed
from syncd.store.history import History

_PACK_NAME = re.compile(r"^[0-9a-f]{32}$", re.MULTILINE)


def add(backend: Backend, unneeded: Collection[bytes]) -> None:
    text = "".join(f"{pack.hex()}\n" for pack in sorted(unneeded))
    backend.write(f"trash/{secrets.token_hex(12)}", text.encode())


def read(history: History, lists: list[Listed]) -> set[bytes]:
    """The packs on these lists. A list is only a hint: what it loses is found a day later."""

    def read_one(item: Listed) -> str:
        try:
            return history.backend.read(f"trash/{item.name}").decode(errors="replace")
        except FileNotFoundError:
            return ""  # another pruner has dealt with it

    texts = run_all(read_one, [item for item in lists if item.size], history.limits.concurrency)
    return {bytes.fromhex(name) for text in texts for name in _PACK_NAME.findall(text)}


def stored_packs(listing: Iterable[Listed]) -> dict[bytes, Listed]:
    return {bytes.fromhex(item.name): item for item in listing if _PACK_NAME.fullmatch(item.name)}


def intact(history: History, wanted: set[bytes]) -> set[bytes]:
    """Those of these packs that the store has, and is not about to delete."""
    trashed = read(history, history.backend.list("trash"))
    stored = stored_packs(history.backend.list("packs", after=min(wanted).hex()[:-1]))
    return (wanted & stored.keys()) - trashed


def empty(history: History, doomed: Collection[bytes], lists: Iterable[Listed]) -> None:
    """Delete packs, and then the lists that named them."""
    for names in ([*map(packs.name_of, doomed)], [f"trash/{item.name}" for item in lists]):
        run_all(history.delete, names, history.limits.concurrency)
