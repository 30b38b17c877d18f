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
from ..encodings import RMSNorm
from .inputs import INPUTS
from .inputs import Arrays as Arrays
from .names import Align, Array, Backend
from .values import DRAWS

Shape = tuple[int, ...]


class Layout(NamedTuple):
    shape: Shape
    dtype: str
    strides: Shape = ()  # in bytes
    device: int | None = None  # a CUDA ordinal, or None on the host


class Problem(NamedTuple):
    """What the shape rules work out from a request: its tokens, its columns and its result."""

    #: The sizes of the token axes. A token is one row of channels.
    tokens: Shape
    #: The token axes that positions count along: the sequence, or a grid's own axes.
    counted: tuple[int, ...]
    #: For each per-token input, the token axis that each of its leading axes lies along.
    axes: Arrays
    #: How many columns the encoding has, and how many of the result's pass through unchanged.
    encoded: int
    copied: int
    shape: Shape
    dtype: str
    #: How many coordinates each token has, if the positions have a last axis for them.
    coordinates: int | None = None
    #: The first rotated channel.
    first: int = 0
    #: The channel axis of the source and the result, or -1 if it is the last. `shape` has the
    #: channels on that axis, while every other field counts as if they were last.
    channel_axis: int = -1
    #: With a norm, the token axis of the heads, if there is one.
    heads: int | None = None
    #: Any results after the first, each with its field of `Addresses`. They start as zeros.
    extra: tuple[tuple[str, Layout], ...] = ()


class Derivative(enum.Enum):
    """How the inputs reach the result. `_torch/derivatives` has a rule for each."""

    SUM = enum.auto()
    CONCATENATION = enum.auto()
    LOOKUP = enum.auto()
    ROTATION = enum.auto()
    NORMED_ROTATION = enum.auto()
    FEATURES = enum.auto()
    HASHING = enum.auto()
    HARMONICS = enum.auto()


@dataclass(frozen=True, eq=False)
class Operation:
    """One row of `operations.OPERATIONS`: all that other code needs to know of an operation."""

    #: The name of the operation's PyTorch operator. Saved programs hold it, so it must not change.
    name: str
    #: The public name of each input, by its field of `Arrays`. A field that is left out goes by its
    #: own name. A field that shares one argument of the PyTorch operator with another field must be
    #: listed, because that is how the operator tells which of them it was given.
    arguments: Mapping[str, str]
    #: The input whose leading axes are the tokens.
    tokens_from: str
    #: The result takes its library and device from the first of these that is given.
    result_like: tuple[str, ...]
    shape_rule: Callable[[Options, Arrays], Problem]
    #: What the kernel does with the encoding.
    combine: Combination
    #: The operation's formula in `oracle.py`. It and `derivative` are None for an operation that
    #: only ever computes a gradient.
    formula: Callable[[Problem, Request], np.ndarray] | None
    derivative: Derivative | None
    #: The fields of `Arrays` and `Options` that are its operator's arguments. They may only gain
    #: more at the end. With None, the operator has the list of `_torch/shared_schema.py`.
    schema: tuple[str, ...] | None
    #: Given a request and its result's gradient, this returns the request for a kernel that takes
    #: the gradient back towards the source, or None if the call needs no such kernel.
    backward: Callable[[Request, Array], Request | None] = lambda request, gradient: None
    #: This takes the same, and returns a request for each other kernel that derivatives may run.
    other_kernels: Callable[[Request, Array], list[Request]] = lambda request, gradient: []
    #: Whether its caller must copy an input whose columns are not adjacent in memory.
    adjacent_columns: bool = False
    #: Whether `out` may be the source.
    in_place: bool = False
    #: How many arrays it returns. The shape rule describes any after the first in `Problem.extra`.
    results: int = 1

    @property
    def rotates(self) -> bool:
        return self.combine.pairing is not None


class Options(NamedTuple):
    """What a call depends on, other than its arrays and offset."""

    operation: Operation
    encoding: Spec
    #: The factor on the source.
    scale: float = 1.0
    #: The factor on Fourier features. Other encodings hold their own.
    amplitude: float = 1.0
    #: Whether to rotate by the negated angles, which undoes a rotation.
    backwards: bool = False
    #: `seq_axis`, which is an axis of the input that `Operation.tokens_from` names.
    axis: int = -1
    #: `dim`, the number of columns of an encoding that is appended or alone.
    width: int | None = None
    dtype: str | None = None
    #: If this is above 0, the encoding is replaced by its derivative of that order with respect to
    #: its angle.
    order: int = 0
    #: A row of the embedding matrix that gets no gradient.
    padding_idx: int | None = None
    backend: Backend | None = None
    channel_axis: int = -1
    #: Whether the caller left `seq_axis` at its default, which moves to another axis if it turns
    #: out to be `channel_axis`.
    usual_axis: bool = False
    #: For the shorter of q and k, how many more tokens the other has. A scaling that follows the
    #: length counts those too, so that both get the same frequencies.
    extra_length: int = 0
    #: The probability of dropout, in units of 2**-16. An element is zeroed if its random 16-bit
    #: draw is below this.
    drop_below: int = 0
    #: What scales the source before a rotation.
    norm: RMSNorm | None = None
    #: How many rows of partial sums make up the gradient of a norm's weight or a hash grid's table.
    partial_rows: int = 1
    #: In a `Pair`, which of k's positions q has. With None, the two must be equally long.
    align: Align | None = "start"
    #: In a `Pair`, whether q has positions, cos or sin that are not k's.
    apart: bool = False

    @property
    def gain(self) -> float:
        """The factor on the elements that dropout keeps."""
        return DRAWS / max(DRAWS - int(self.drop_below), 1)

    @property
    def full_amplitude(self) -> float:
        """The factor on the encoding, from whichever argument or field sets it."""
        return self.amplitude if self.encoding._of_points else self.encoding._amplitude

    def like_field(self, arrays: Arrays) -> str:
        """Returns the field of the input whose library and device the result takes."""
        for field in self.operation.result_like:
            if getattr(arrays, field) is not None:
                break
        return field

    def like_name(self, arrays: Arrays) -> str:
        """Returns the public name of the input whose library and device the result takes."""
        return self.name(self.like_field(arrays))

    def name(self, field: str) -> str:
        """Returns the name by which the caller knows a field of `Arrays`, for error messages."""
        if field == "positions" and self.operation.rotates and self.encoding._coordinates:
            return "coordinates"
        return self.operation.arguments.get(field, field)


class Request(NamedTuple):
    options: Options
    arrays: Arrays
    offset: int = 0
    out: Array = None

    def like(self) -> Array:
        """Returns the input whose library and device the result takes."""
        return getattr(self.arrays, self.options.like_field(self.arrays))

    def given(self) -> list[tuple[str, Array]]:
        """Returns the name and the value of each array in the request, including `out`."""
        return [*self.arrays.given(), *([] if self.out is None else [("out", self.out)])]

    def having(self, **changes: Any) -> Request:
        """Returns a copy with some fields changed: any of `Options` or `Arrays`, offset or out."""
        offset, out = changes.pop("offset", self.offset), changes.pop("out", self.out)
        arrays = {name: changes.pop(name) for name in list(changes) if name in INPUTS}
        return Request(
            self.options._replace(**changes) if changes else self.options,
            self.arrays._replace(**arrays) if arrays else self.arrays,
            offset,
            out,
        )


class Pair(NamedTuple):
    """Rotations of queries and of keys.

    Unless they are `Options.apart`, they differ only in their source, norm weight, offset and out.
    """

    queries: Request
    keys: Request

    def joined(self) -> tuple[Request, Array]:
        """Returns the request and the keys from which `operations.paired` makes this pair."""
        assert not self.queries.options.apart
        keys = self.keys.arrays
        request = self.queries.having(offset=self.keys.offset, key_norm_weight=keys.norm_weight)
        return request, keys.source


def each_of(asked: Request | Pair) -> tuple[Request, ...]:
    return tuple(asked) if isinstance(asked, Pair) else (asked,)


def map_requests(function: Callable[[Request], Array], asked: Request | Pair) -> Array:
    """Returns the function's result for a single request, or a tuple of two for a pair."""
    if isinstance(asked, Pair):
        return function(asked.queries), function(asked.keys)
    return function(asked)
