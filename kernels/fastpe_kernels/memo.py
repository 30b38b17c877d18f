"""In-memory caches that share one budget of bytes.

Recordings hold the tables that waves became, so evicting from one cache alone would free nothing.
When the budget is spent all are emptied together. A hit is a plain `dict.get`, as every call makes.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

BUDGET = 64 << 20
_ENTRY_BYTES = 8 << 10  # a key and the small objects that hang from an entry, rounded up

_T = TypeVar("_T")
_Key = TypeVar("_Key", bound=Hashable)
_caches: list[dict[Any, Any]] = []
_spent = 0


def cache() -> dict[Any, Any]:
    _caches.append({})
    return _caches[-1]


def fits(nbytes: int) -> bool:
    return _spent + nbytes + _ENTRY_BYTES <= BUDGET


def remember(where: dict[_Key, _T], key: _Key, value: _T, nbytes: int = 0) -> _T:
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
