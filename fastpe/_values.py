"""Checks of plain Python arguments. Simple enough for torch.compile to trace."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from typing import Any

import numpy as np

MAX_OFFSET = 2**40
MAX_WIDTH = 65536


def is_integer(value: Any) -> bool:
    if isinstance(value, (int, np.integer)):
        return not isinstance(value, bool)
    return type(value).__name__ == "SymInt"  # a length that torch.export keeps symbolic


def integer(name: str, value: Any, least: int | None = None) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an int, not {type(value).__name__} ({value!r})")
    if least is not None and value < least:
        raise ValueError(f"{name} is {value}, but must be at least {least}")
    return int(value) if isinstance(value, np.integer) else value


def fixed(name: str, value: Any, least: int | None = None) -> int:
    """An `integer` that torch.compile specialises on, as it must for the fields of an encoding."""
    return operator.index(integer(name, value, least))


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, np.integer, np.floating)):
        raise TypeError(f"{name} must be a Python number, not {type(value).__name__} ({value!r})")
    return float(value)


def finite(name: str, value: Any) -> float:
    if not -math.inf < real(name, value) < math.inf:  # torch 2.11 cannot trace math.isfinite
        raise ValueError(f"{name} is {value}, but must be finite")
    return float(value) + 0.0


def positive(name: str, value: Any) -> float:
    if finite(name, value) <= 0:
        raise ValueError(f"{name} is {value}, but must be greater than 0")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, known))}")
    return str(value)


def within_reach(name: str, value: int) -> int:
    if abs(value) > MAX_OFFSET:
        raise ValueError(f"{name} is {value}, but must lie between -2**40 and 2**40")
    return value
