"""The records that describe a call, which every layer below the public functions takes.

While a call is recorded, the sizes and numbers in them are traced: see `_run/replay.py`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from .._spec import Spec
from .names import Array, Backend

Shape = tuple[int, ...]


class Arrays(NamedTuple):
    """The inputs, or something about each."""

    source: Array = None  # x, an embedding matrix, or a gradient
    table: Array = None  # a learned table, Fourier weights, or a rotation's cosines
    positions: Array = None  # or coordinates, or points
    ids: Array = None
    mask: Array = None
    offsets: Array = None
    phase: Array = None  # of Fourier features, or a rotation's sines
    factor: Array = None  # 0-d, in place of `Options.scale` or `Options.amplitude`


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
    #: What the caller knows the inputs as, where that is not their field of `Arrays`.
    arguments: Mapping[str, str]
    #: The input whose leading axes are the tokens.
    carrier: str
    #: The result takes its library and device from the first of these that is given.
    leaders: tuple[str, ...]
    shape_rule: Callable[[Options, Arrays], Problem]
    #: What the kernel does with the encoding.
    combine: Literal["add", "write", "rotate", "pullback"]
    #: The oracle. None for what is only ever a gradient, as is its derivative.
    formula: Callable[[Problem, Request], np.ndarray] | None
    derivative: Derivative | None
    #: Whether `out` may be the source.
    in_place: bool = False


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

    def leader(self, arrays: Arrays) -> str:
        """The input whose library and device the result takes."""
        for field in self.operation.leaders:
            if getattr(arrays, field) is not None:
                break
        return field

    def name(self, field: str) -> str:
        if field == "positions" and getattr(self.encoding, "axes", None):
            return "coordinates"
        return self.operation.arguments.get(field, field)


class Request(NamedTuple):
    options: Options
    arrays: Arrays
    offset: int = 0
    out: Array = None

    def leading_array(self) -> Array:
        return getattr(self.arrays, self.options.leader(self.arrays))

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
