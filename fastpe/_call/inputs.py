"""The arrays that a call can take. Each is declared once, as a field of `Arrays`.

A field's `Input` tells the rest of fastpe what to do with the array: which dtypes and shapes to
accept, which device it may be on, and how it follows the tokens under `vmap` and in a shard. So an
optional gate for each token would be

    gate: Annotated[Array, Input(REALS, "tokens")] = None

and a public function could then pass `gate=gate` on. Only the formulas that use it need more code.
"""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple, get_type_hints

from .names import FLOATS, Array


class Dtypes(NamedTuple):
    #: The name of an allowed dtype begins with one of these.
    prefixes: tuple[str, ...]
    #: How an error message describes the allowed dtypes.
    words: str


REALS = Dtypes(FLOATS, "float16, bfloat16, float32 or float64")
INTEGERS = Dtypes(("int", "uint"), "integers")
NUMBERS = Dtypes(FLOATS + INTEGERS.prefixes, "integers or floats of at most 64 bits")
FLAGS = Dtypes(("bool", *INTEGERS.prefixes), "bool or 0/1 integers")


class Input(NamedTuple):
    dtypes: Dtypes
    #: A "tokens" input has an entry for each token, and may be broadcast along any axis but the
    #: sequence. A "scalar" input is 0-d. With None, the operation's shape rule checks the shape.
    shape: Literal["tokens", "scalar"] | None = None
    #: Whether the input must be on the result's device. Any other input is small enough to be
    #: copied there, so it may be on the host.
    bulky: bool = False


class Arrays(NamedTuple):
    """A call's inputs, with None for those that it lacks.

    The same record also holds one fact about each input, such as its `Layout`.
    """

    #: The rows that the encoding is combined with, such as x, or the matrix that `ids` index.
    source: Annotated[Array, Input(REALS, bulky=True)] = None
    #: A learned encoding, with a row for each position.
    table: Annotated[Array, Input(REALS, bulky=True)] = None
    #: Where each token is: one number, or the coordinates of a cell or a point on a last axis.
    positions: Annotated[Array, Input(NUMBERS, "tokens")] = None
    #: Each token's row of the source.
    ids: Annotated[Array, Input(INTEGERS)] = None
    #: Whether each token gets an encoding.
    mask: Annotated[Array, Input(FLAGS, "tokens")] = None
    #: What to add to the positions: one value for each batch row, or one for all rows.
    offsets: Annotated[Array, Input(INTEGERS)] = None
    #: The caller's own cosines and sines for a rotation.
    cos: Annotated[Array, Input(REALS, bulky=True)] = None
    sin: Annotated[Array, Input(REALS, bulky=True)] = None
    #: The frequencies of Fourier features, and what is added to their angles.
    fourier_weights: Annotated[Array, Input(NUMBERS)] = None
    phase: Annotated[Array, Input(NUMBERS)] = None
    #: `Options.scale` or `Options.amplitude`, whichever the operation has, given as an array.
    factor: Annotated[Array, Input(NUMBERS, "scalar")] = None
    #: The seed of dropout's mask.
    seed: Annotated[Array, Input(INTEGERS, "scalar")] = None
    #: The weight of a rotation's norm.
    norm_weight: Annotated[Array, Input(REALS, bulky=True)] = None
    #: Where one request stands for both q and k, the weight of k's norm.
    key_norm_weight: Annotated[Array, Input(REALS, bulky=True)] = None
    #: A factor for each level of a hash grid or of NeRF's frequencies.
    level_weights: Annotated[Array, Input(NUMBERS)] = None
    #: The variance of each coordinate of the points.
    variance: Annotated[Array, Input(REALS, bulky=True)] = None
    #: The flat table of a hash grid.
    params: Annotated[Array, Input(REALS, bulky=True)] = None
    #: A vector at each point, along which a hash grid's operation is differentiated.
    direction: Annotated[Array, Input(REALS, bulky=True)] = None
    #: In the backward pass of a norm, whose source is a gradient, the x of the forward pass.
    norm_input: Annotated[Array, Input(REALS, bulky=True)] = None

    @property
    def rows(self) -> Array:
        """The learned table or the given cosines, or None if fastpe computes the encoding."""
        return self.cos if self.table is None else self.table

    def given(self) -> list[tuple[str, Array]]:
        """Returns the name and the value of each field that is not None."""
        return [pair for pair in zip(self._fields, self, strict=True) if pair[1] is not None]


INPUTS: dict[str, Input] = {
    field: hint.__metadata__[0]
    for field, hint in get_type_hints(Arrays, include_extras=True).items()
}
