"""The records that describe a call, which every layer below the public functions takes.

While a call is recorded, the sizes and numbers in them are traced: see `_run/replay.py`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastpe_kernels.plan import Combination

from .._spec import Spec
from .inputs import Arrays as Arrays
from .names import Array, Backend

Shape = tuple[int, ...]


class Layout(NamedTuple):
    shape: Shape
    dtype: str
    strides: Shape = ()  # in bytes
    device: int | None = None  # a CUDA ordinal, or None on the host


class Problem(NamedTuple):
    """What the shape rules make of a request."""

    tokens: Shape
    #: The token axes that positions count along: the sequence, or a grid's own axes.
    counted: tuple[int, ...]
    #: For each per-token input, the token axis of each of its leading axes.
    axes: Arrays
    #: Columns of the encoding, and columns of the result that pass through unchanged.
    encoded: int
    copied: int
    shape: Shape
    dtype: str
    #: Coordinates per token, if the positions have an axis for them.
    coordinates: int | None = None
    #: The first rotated channel.
    first: int = 0
    #: Of the source and the result, or -1. Everything else here has the channels last.
    channel_axis: int = -1
    #: Any results after the first, each with its field of the kernels' `Addresses`.
    extra: tuple[tuple[str, Layout], ...] = ()


class Derivative(enum.Enum):
    """How the inputs reach the result. `_torch/derivatives` has a rule for each."""

    SUM = enum.auto()
    CONCATENATION = enum.auto()
    LOOKUP = enum.auto()
    ROTATION = enum.auto()
    FEATURES = enum.auto()


@dataclass(frozen=True, eq=False)
class Operation:
    """A row of `operations.OPERATIONS`."""

    #: That of its PyTorch operator, which saved programs hold.
    name: str
    #: What the caller knows the inputs as, by their fields of `Arrays`. A field that is left out
    #: has its own name, but one that shares an operator's argument with another must be here.
    arguments: Mapping[str, str]
    #: The input whose leading axes are the tokens.
    tokens_from: str
    #: The result takes its library and device from the first of these that is given.
    result_like: tuple[str, ...]
    shape_rule: Callable[[Options, Arrays], Problem]
    #: What the kernel does with the encoding.
    combine: Combination
    #: The oracle. None for what is only ever a gradient, as is its derivative.
    formula: Callable[[Problem, Request], np.ndarray] | None
    derivative: Derivative | None
    #: Whether `out` may be the source.
    in_place: bool = False
    #: How many arrays it returns. The shape rule describes any further ones in `Problem.extra`.
    results: int = 1


class Options(NamedTuple):
    """What a call depends on, other than its arrays and offset."""

    operation: Operation
    encoding: Spec
    #: The factor on the source.
    scale: float = 1.0
    #: The factor on Fourier features. Other encodings hold their own.
    amplitude: float = 1.0
    #: Whether a rotation is undone.
    backwards: bool = False
    #: `seq_axis`, an axis of the carrier.
    axis: int = -1
    width: int | None = None
    dtype: str | None = None
    #: Above 0, the encoding's derivative of that order with respect to its angle.
    order: int = 0
    #: A row of the embedding matrix that gets no gradient.
    padding_idx: int | None = None
    backend: Backend | None = None
    channel_axis: int = -1
    #: Whether the caller left `seq_axis` to its default, which gives way to `channel_axis`.
    usual_axis: bool = False
    #: For the shorter of q and k, how many more tokens the other has. A scaling that follows the
    #: length counts those too, so that both get the same frequencies.
    extra_length: int = 0

    def like_field(self, arrays: Arrays) -> str:
        """The input whose library and device the result takes."""
        for field in self.operation.result_like:
            if getattr(arrays, field) is not None:
                break
        return field

    def like_name(self, arrays: Arrays) -> str:
        """What the caller knows that input as."""
        return self.name(self.like_field(arrays))

    def name(self, field: str) -> str:
        if field == "positions" and getattr(self.encoding, "axes", None):
            return "coordinates"
        return self.operation.arguments.get(field, field)


class Request(NamedTuple):
    options: Options
    arrays: Arrays
    offset: int = 0
    out: Array = None

    def like(self) -> Array:
        return getattr(self.arrays, self.options.like_field(self.arrays))

    def given(self) -> list[tuple[str, Array]]:
        """The name and the value of each array that it has, `out` among them."""
        return [*self.arrays.given(), *([] if self.out is None else [("out", self.out)])]

    def having(self, **changes: Any) -> Request:
        """With other options, arrays, offset or out, by their fields' names."""
        offset, out = changes.pop("offset", self.offset), changes.pop("out", self.out)
        arrays = {name: changes.pop(name) for name in Arrays._fields if name in changes}
        options = self.options._replace(**changes)
        return Request(options, self.arrays._replace(**arrays), offset, out)


class Pair(NamedTuple):
    """Rotations of queries and of keys, which differ only in their source and their out."""

    queries: Request
    keys: Request


def each_of(asked: Request | Pair) -> tuple[Request, ...]:
    return tuple(asked) if isinstance(asked, Pair) else (asked,)


def map_requests(function: Callable[[Request], Array], asked: Request | Pair) -> Array:
    """The function's result for a single request, or the tuple of its results for a pair."""
    if isinstance(asked, Pair):
        return function(asked.queries), function(asked.keys)
    return function(asked)
