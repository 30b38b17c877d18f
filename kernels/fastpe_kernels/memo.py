"""In-memory caches that share one budget of bytes.

A recording keeps alive the tables that were made from its waves, so evicting from one cache alone
would free nothing. When the budget is spent, all caches are therefore emptied together. A cache is
a plain dict, because every call makes a lookup and `dict.get` is the fastest:

    tables = cache()
    found = tables.get(key) or remember(tables, key, make(), nbytes)
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

BUDGET = 64 << 20
#: Each entry is charged this much more, which covers its key and the small objects that it holds.
_ENTRY_BYTES = 8 << 10

_T = TypeVar("_T")
_Key = TypeVar("_Key", bound=Hashable)
_caches: list[dict[Any, Any]] = []
_spent = 0


def cache() -> dict[Any, Any]:
    """Returns a new dict, which `forget` will empty along with all the others."""
    _caches.append({})
    return _caches[-1]


def fits(nbytes: int) -> bool:
    """Returns whether an entry of this size can be added without emptying the caches."""
    return _spent + nbytes + _ENTRY_BYTES <= BUDGET


def remember(where: dict[_Key, _T], key: _Key, value: _T, nbytes: int = 0) -> _T:
    """Stores and returns the value, after emptying every cache if the budget has no room for it."""
    global _spent
    if not fits(nbytes):
        forget()
    _spent += nbytes + _ENTRY_BYTES
    where[key] = value
    return value


def forget() -> None:
    global _spent
    _spent = 0
    for each in _caches:
        each.clear()
