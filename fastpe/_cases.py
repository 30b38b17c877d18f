"""The one table of example calls, which `fastpe check`, `fastpe warm` and `fastpe bench` all read.

A row says how to call a public function at any shape, and which calls each command makes of it. So
a new operation is checked, warmed and timed once it has a row here.

    CASES["add"].arguments(lambda *shape: np.zeros(shape), 2, 16, 64)  # {"x": an array}
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ._call.names import Array
from .encodings import RMSNorm, Rotary
from .hash_grid import HashGrid

Arguments = dict[str, Any]
#: Makes an array of real numbers between -1 and 1, in the shape that its arguments give.
Reals = Callable[..., Array]


class Call(NamedTuple):
    """One call of a row's function."""

    shape: tuple[int, ...]
    #: Arguments to add to the row's own, or to replace them. One may be a function of `Reals`.
    more: Mapping[str, Any] = MappingProxyType({})
    #: The other fields are for `fastpe check`.
    dtype: str = "float32"
    #: No angle exceeds this many radians. The reference's own error grows with it.
    reach: float = 100.0
    #: How many values of the encoding, each with its own error, add up to one of the result.
    products: int = 1
    #: Whether to check the gradient of each real array. That would take too long for a wide one.
    backward: bool = True


class Case(NamedTuple):
    #: The name of a function that both fastpe and `fastpe.reference` have.
    function: str
    #: Given `Reals` and the sizes of a shape, this returns the function's arguments.
    arguments: Callable[..., Arguments]
    #: The shape that `fastpe bench` times unless it is given another, or None if it cannot.
    timed: tuple[int, ...] | None
    #: Each new kind of call compiles a kernel or two, so these try several things at once.
    checked: tuple[Call, ...]
    #: docs/deployment.md lists these for users.
    warmed: tuple[Call, ...] = ()
    #: How many of a shape's sizes, at its end, describe one token. The others count the tokens.
    token_sizes: int = 1

    def arguments_of(self, call: Call, reals: Reals) -> Arguments:
        more = {name: each(reals) if callable(each) else each for name, each in call.more.items()}
        return self.arguments(reals, *call.shape) | more


def _integers(low: int, high: int, *shape: int, dtype: str = "int64") -> np.ndarray:
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def _x(reals: Reals, *shape: int) -> Arguments:
    return {"x": reals(*shape)}


def _embedding(reals: Reals, *shape: int) -> Arguments:
    return {"ids": _integers(0, 32000, *shape[:-1]), "weight": reals(32000, shape[-1])}


def _pair(reals: Reals, batch: int, heads: int, *rest: int) -> Arguments:
    return {"q": reals(batch, heads, *rest), "k": reals(batch, -(-heads // 3), *rest)}


def _with_norm(reals: Reals, *shape: int) -> Arguments:
    return {"x": reals(*shape), "seq_axis": 1, "norm": RMSNorm(), "norm_weight": reals(shape[-1])}


def _projected(reals: Reals, *shape: int) -> Arguments:
    return {"points": reals(*shape[:-1]), "weights": 8 * reals(shape[-1], shape[-2])}


def _in_grid(reals: Reals, *shape: int) -> Arguments:
    grid = HashGrid(shape[-2], table_size=2 ** shape[-1])
    return {"points": reals(*shape[:-1]), "params": reals(grid.size), "grid": grid}


# Five rows leave one over from the CPU's groups of four. The odd widths leave a part of a vector
# over, and the even ones take a GPU's 16-byte loads.
_TOKENS = (5, 37)
# A float32 cannot hold the first of these offsets, nor an int32 the second.
_FAR, _FARTHER = 10**8 + 1, 2**32 + 5
_LEARNED = {
    "encoding": lambda reals: reals(7, 19),
    "positions": _integers(0, 7, *_TOKENS),
    "mask": _integers(0, 10, *_TOKENS) > 2,
}
_FEW_WORDS = {"ids": _integers(0, 7, *_TOKENS, dtype="int32"), "weight": lambda reals: reals(7, 20)}
#: At an odd width one sine has no cosine beside it, which takes other kernels.
_WIDTHS = (16, 15)
_SEQUENCES = tuple(Call((2, 4, d), {"dropout": p}) for d, p in itertools.product(_WIDTHS, (0, 0.1)))
_COUNTED = np.arange(4)
_ROTATIONS = tuple(Call((2, 2, 4, 16), {"positions": each}) for each in (None, _COUNTED))
_SMALL_GRID = HashGrid(
    levels=3, table_size=40, base_resolution=2, growth=2, interpolation="smoothstep"
)
#: At these points float32 finds each cell exactly, and no difference reaches across a cell's edge.
_HASHED = {
    "grid": _SMALL_GRID,
    "points": (2 * _integers(0, 1024, *_TOKENS, 3) + 1) / 2048,
    "params": lambda reals: reals(_SMALL_GRID.size),
}
_FADED = {"level_weights": lambda reals: reals(4), "variance": lambda reals: reals(4, 3) ** 2}
_BATCH = (32, 512, 768)

CASES = {
    "add": Case(
        "add_positional",
        _x,
        _BATCH,
        checked=(
            Call((*_TOKENS, 67), {"offset": _FAR, "scale": 0.5}, reach=_FAR),
            # This result has over 4 MiB, from which size NumPy arrays get a second thread.
            Call((5, 401, 528), reach=401, backward=False),
            Call((5, 48, 83), {"channel_axis": 1}, backward=False),
            Call((*_TOKENS, 19), _LEARNED),
        ),
        warmed=_SEQUENCES,
    ),
    "concat": Case(
        "concat_positional",
        lambda reals, *shape: {"x": reals(*shape), "dim": max(shape[-1] // 4, 1)},
        _BATCH,
        checked=(Call((*_TOKENS, 19), {"dim": 41, "encoding": "marian", "offset": -7}, "float16"),),
    ),
    "embed": Case(
        "embed",
        _embedding,
        _BATCH,
        checked=(Call((*_TOKENS, 20), _FEW_WORDS | {"scale": 0.5}, "float64"),),
        warmed=_SEQUENCES,
    ),
    "dropout": Case(
        "add_positional",
        lambda reals, *shape: {"x": reals(*shape), "dropout": 0.1, "seed": 7},
        _BATCH,
        checked=(Call((*_TOKENS, 68), {"dropout": 0.5}, products=2),),
    ),
    "encode": Case(
        "encode",
        lambda reals, length, dim: {"positions": np.arange(length), "dim": dim},
        (32768, 1024),
        checked=(Call((37, 67), {"positions": lambda reals: 50 * reals(37)}),),
        # The backward pass of real positions encodes them in float64, for the slope of each column.
        warmed=tuple(
            Call((4, width), {"positions": positions})
            for width in _WIDTHS
            for positions in (4, _COUNTED, _COUNTED.astype("f4"), _COUNTED.astype("f8"))
        ),
    ),
    "rotary": Case(
        "apply_rotary",
        _x,
        (1, 32, 4096, 128),
        checked=(Call((2, 5, 37, 64), {"offset": _FARTHER}, "bfloat16", _FARTHER, products=2),),
        warmed=_ROTATIONS,
    ),
    "rotary-qk": Case(
        "apply_rotary_qk",
        _pair,
        None,
        checked=(
            Call(
                (2, 6, 37, 32),
                {"rotary": Rotary(layout="interleaved"), "positions": _integers(-50, 50, 2, 37)},
                products=2,
            ),
        ),
        warmed=_ROTATIONS,
    ),
    "rotary-norm": Case(
        "apply_rotary",
        _with_norm,
        (1, 512, 16, 128),
        checked=(Call((2, 5, 7, 40), {"seq_axis": -2}, products=8),),
    ),
    "gaussian": Case(
        "fourier_features",
        _projected,
        (262144, 3, 256),
        checked=(Call((*_TOKENS, 3, 18), {"phase": lambda reals: reals(18), "dim": 35}),),
        token_sizes=2,
    ),
    "nerf": Case(
        "nerf_features",
        lambda reals, *shape: {"points": reals(*shape[:-1]), "levels": shape[-1]},
        (262144, 3, 10),
        checked=(
            Call((*_TOKENS, 3, 5)),
            Call(
                (4, 3, 4), _FADED | {"convention": "nerfstudio", "include_input": True}, products=2
            ),
        ),
        warmed=tuple(Call((4, 3, 4), more) for more in ({}, {"variance": _FADED["variance"]})),
        token_sizes=2,
    ),
    "hash": Case(
        "hash_features",
        _in_grid,
        (65536, 3, 19),
        checked=(Call((*_TOKENS, 3, 3), _HASHED, products=2),),
        warmed=tuple(Call((4, n, 3), {"points": np.zeros((4, n), "f4")}) for n in (2, 3)),
        token_sizes=2,
    ),
    "harmonics": Case(
        "spherical_harmonics",
        lambda reals, *shape: {"directions": reals(*shape[:-1], 3) / 3**0.5, "levels": shape[-1]},
        (65536, 4),
        checked=(Call((*_TOKENS, 4)),),
        warmed=(Call((4, 4)),),
    ),
}
