"""In-memory caches that share one budget of bytes.

Plans hold waves, which hold tables, so evicting from one cache alone would free nothing. When the
budget is spent all are emptied together. A hit is a plain `dict.get`: it is on the one-token path.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

BUDGET = 64 << 20
_ENTRY_BYTES = 8 << 10  # a plan with its key, closures and packed arguments, rounded up

_T = TypeVar("_T")
_caches: list[dict[Any, Any]] = []
_spent = 0


def cache() -> dict[Any, Any]:
    _caches.append({})
    return _caches[-1]


def remember(where: dict[Any, Any], key: Hashable, value: _T, nbytes: int = 0) -> _T:
    global _spent
    cost = nbytes + _ENTRY_BYTES
    if _spent + cost > BUDGET:
        forget()
    _spent += cost
    where[key] = value
    return value


def forget() -> None:
    global _spent
    _spent = 0
    for each in _caches:
        each.clear()
