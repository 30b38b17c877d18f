"""The records of a benchmark: what to measure, and the calls that compete in it."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple

import numpy as np

from .._arrays.registry import host_values
from .._call.names import Array

#: Only this many tokens of a result are checked.
CHECKED_TOKENS = 16

Calls = dict[str, Callable[[], Array]]


class Setting(NamedTuple):
    """The description of one benchmark case, from which its inputs and calls are built."""

    operation: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    device: str = "cpu"
    out: bool = False
    #: The least speed-up wanted over each named peer. A target of 0.8 asks for 80% of its speed.
    targets: tuple[tuple[str, float], ...] = ()
    #: Whether to measure in a process where torch asks for huge pages, as fastpe does.
    huge_pages: bool = False

    @property
    def label(self) -> str:
        shape = "×".join(map(str, self.shape))  # noqa: RUF001
        return f"{self.operation} {shape} {self.dtype}{' out=' * self.out}" + (
            ", torch in huge pages" * self.huge_pages
        )


class Sweep(NamedTuple):
    """Many shapes of one call, timed against one peer to find those at which fastpe is slow."""

    settings: list[Setting]
    peer: str
    #: The most wanted for the "median" and the "worst" of fastpe's time divided by the peer's.
    targets: dict[str, float]


@dataclass
class Contest:
    """The calls that compete on one set of inputs, and the result that they should give.

    The names of our own contenders start with "fastpe". Each peer is compared with the nearest of
    ours before it in `contenders`, which uses the same array library.
    """

    contenders: Calls
    #: The number of bytes that one call must read and write.
    bytes_moved: int
    #: The right values of `result[checked]`.
    exact: np.ndarray
    checked: object = ...
    #: The contenders whose results are not checked, because they compute something else or are
    #: known to be too inexact.
    unchecked: tuple[str, ...] = ("copy", "fill", "clone")
    #: A function to run, untimed, before each call.
    before: Callable[[], object] | None = None
    #: A function that resets inputs which change between calls, so that the next result is `exact`.
    restart: Callable[[], object] = field(default=lambda: None)
    #: The largest number of calls in one timed sample.
    max_calls: int = 1000
    #: How a GPU is timed: "host", "events", or None for whichever suits the size.
    method: str | None = None


class Builder(NamedTuple):
    """How to build the cases of one operation, and which shapes it accepts."""

    build: Callable[[Setting], Contest]
    #: The shape to use if none is given.
    shape: tuple[int, ...]
    #: Whether a shape may have any number of batch axes.
    any_rank: bool = False


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def values(array: Array) -> np.ndarray:
    return host_values(array).astype(np.float64)


def pytorch() -> ModuleType:
    if not installed("torch"):
        raise ModuleNotFoundError("this benchmark needs PyTorch: pip install torch")
    return importlib.import_module("torch")
