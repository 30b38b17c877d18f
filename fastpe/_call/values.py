"""Checks of plain Python arguments. They are kept simple enough for torch.compile to trace."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Collection
from typing import Any, TypeVar, cast

import numpy as np

from fastpe_kernels.replay.tape import Traced, TracedReal

from . import tracing

MAX_OFFSET = 2**40
MAX_WIDTH = 65536
MAX_NERF_WIDTH = 2**20
MAX_FOURIER_ROWS = 2**24
MAX_AXES = 8
#: The least number that becomes infinity in float32.
_FLOAT32_OVERFLOWS = 2.0**128 - 2.0**103
#: The least float32 that a processor never takes for 0.
LEAST_FLOAT32 = 2.0**-126
#: The number of values that one of dropout's random draws can have.
DRAWS = 2**16

_Name = TypeVar("_Name", bound=str)


def is_symbolic_length(value: object) -> bool:
    """Whether the value is a `SymInt`, which is how torch.export passes a dynamic size."""
    return type(value).__name__ == "SymInt"


def _is_symbolic(value: object) -> bool:
    return type(value).__name__ in ("SymInt", "SymFloat")


def is_integer(value: object) -> bool:
    if isinstance(value, (int, np.integer, Traced)):
        return not isinstance(value, bool)
    return is_symbolic_length(value)


def integer(name: str, value: Any, least: int | None = None) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an int, not {type(value).__name__} ({value!r})")
    if least is not None and value < least:
        raise ValueError(f"{name} is {value}, but must be at least {least}")
    return int(value) if isinstance(value, np.integer) else value


def fixed(name: str, value: object, least: int | None = None, most: int | None = None) -> int:
    """Checks an int as `integer` does, and makes torch.compile specialise on its value.

    The fields of an encoding need this, because they cannot be symbolic.
    """
    number = operator.index(integer(name, value, least))
    if most is not None and number > most:
        raise ValueError(f"{name} is {value}, but must be at most {most}")
    return number


def real(name: str, value: object) -> float:
    if isinstance(value, (int, float, np.integer, np.floating)):
        if not isinstance(value, bool):
            return float(value)
    elif isinstance(value, Traced):
        return cast(float, value.real())
    elif isinstance(value, TracedReal) or _is_symbolic(value):
        return cast(float, value)
    raise TypeError(f"{name} must be a Python number, not {type(value).__name__} ({value!r})")


def width(name: str, value: Any) -> int:
    """Checks a width as `integer` does, and also accepts an input's size under `jit.trace`.

    The trace then holds that size as a constant, and `jit.trace` gives its usual warning.
    """
    return integer(name, int(value) if tracing.is_size(value) else value)


def check_finite(name: str, value: object) -> None:
    if not -math.inf < real(name, value) < math.inf:  # torch 2.11 cannot trace math.isfinite
        raise ValueError(f"{name} is {value}, but must be finite")


def check_fits(name: str, value: float, dtype: str, least: float = 0.0) -> None:
    """Refuses a number that is not finite in the type in which data of this dtype is computed."""
    check_finite(name, value)
    if dtype == "float64" or _is_symbolic(value):  # A comparison would restrict a traced program.
        return
    if not -_FLOAT32_OVERFLOWS < value < _FLOAT32_OVERFLOWS or (least and value < least):
        raise ValueError(
            f"{name} is {value}, but {dtype} data is computed in float32, which cannot hold that: "
            f"keep its size {f'from {least:.2g} to' if least else 'below'} 3.4e+38, or use float64"
        )


def finite(name: str, value: object) -> float:
    """Checks that a number is finite, and makes torch.compile specialise on it, as `fixed` does."""
    symbolic = sys.modules.get("torch.fx.experimental.symbolic_shapes")
    number: float = getattr(symbolic, "guard_scalar", float)(real(name, value))
    check_finite(name, number)
    return float(number) + 0.0


def positive(name: str, value: object) -> float:
    number = finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} is {value}, but must be greater than 0")
    return number


def drop_below(name: str, value: object) -> int:
    """Checks a probability, and returns it in units of 1 / DRAWS. No other becomes 0 or 1."""
    if (number := real(name, value)) == 0:
        return 0
    number = finite(name, number.fixed() if isinstance(number, TracedReal) else number)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} is {value}, but must be a probability, from 0 to 1")
    return DRAWS if number == 1 else min(max(round(number * DRAWS), 1), DRAWS - 1)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: object, known: Collection[_Name]) -> _Name:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, known))}")
    return str(value)  # type: ignore[return-value]


def entries(name: str, given: Any, each: str, count: int | None = None) -> tuple[object, ...]:
    """Returns the entries of a sequence, or of an array of any library, as a tuple.

    There must be `count` of them, or at least one if that is None. `each` says what one entry
    stands for, in the error message.
    """
    if isinstance(given, str) or not hasattr(given, "__len__"):
        raise TypeError(f"{name} must be a sequence with one entry per {each}, not {given!r}")
    if len(given) == 0 or count not in (None, len(given)):
        raise ValueError(f"{name} is {given!r}, but needs {count or 'one or more'} entries")
    if len(given) > MAX_WIDTH:
        raise ValueError(f"{name} has {len(given)} entries, but at most 65536 are supported")
    plain = isinstance(given, (tuple, list, range, np.ndarray)) or not hasattr(given, "tolist")
    return tuple(given if plain else given.tolist())


def check_width(width: int) -> None:
    if width > MAX_WIDTH:
        raise ValueError(f"the encoding's width is {width}, but at most 65536 is supported")


def within_reach(name: str, value: int) -> int:
    """Returns an offset after checking that its magnitude is at most `MAX_OFFSET`."""
    if abs(value) > MAX_OFFSET:
        raise ValueError(f"{name} is {value}, but must lie between -2**40 and 2**40")
    return value
