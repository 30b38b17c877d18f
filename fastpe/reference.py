"""fastpe's functions in plain float64 NumPy, to test against. They take no `out=` or `backend=`.

Results are float64 NumPy arrays whatever the input. The angles are rounded to float64, an error of
about 1e-16 of the position, so at far positions the kernels are the more accurate of the two.

>>> fastpe.reference.encode(2, 2).round(6)
array([[0.      , 1.      ],
       [0.841471, 0.540302]])
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ._arrays.dtypes import float_name, numpy_dtype
from ._arrays.registry import host_values
from ._call import alignment, arguments, oracle, shapes, values
from ._call.arguments import USUAL_AXIS
from ._call.names import Align, ArrayLike, ColumnLayout, Convention, Like
from ._call.request import Arrays, Layout, Request
from ._run import indices, lengths, seeds
from .additive import Encoding
from .encodings import RMSNorm, Rotary
from .fields import coarse_to_fine
from .hash_grid import HashGrid
from .positions import packed_positions, padded_coordinates, padded_positions
from .weights import gaussian_weights, positional_weights, power2_weights

__all__ = [
    "add_positional",
    "apply_rotary",
    "apply_rotary_qk",
    "coarse_to_fine",
    "concat_positional",
    "embed",
    "encode",
    "fourier_features",
    "gaussian_weights",
    "hash_features",
    "nerf_features",
    "packed_positions",
    "padded_coordinates",
    "padded_positions",
    "positional_weights",
    "power2_weights",
    "spherical_harmonics",
]


def _evaluate(request: Request) -> np.ndarray:
    arrays = [a if a is None else host_values(a) for a in request.arrays]
    request = request._replace(arrays=Arrays(*arrays))
    layouts = (a if a is None else Layout(a.shape, a.dtype.name) for a in arrays)
    problem = shapes.check(request.options, Arrays(*layouts))
    shapes.check_offset(request.options, problem, request.offset)
    nothing = np.empty(problem.shape)  # An impossible size fails here, before any index is read.
    if nothing.size == 0:
        return nothing
    indices.check(problem, request)
    if request.options.encoding._follows_length:
        request = lengths.at_its_length(problem, request)
    return oracle.evaluate(problem, request)


def _with_usual_axis(seq_axis: int, **others: object) -> dict[str, object]:
    return {"seq_axis": None if seq_axis is USUAL_AXIS else seq_axis, **others}


def add_positional(
    x: ArrayLike,
    encoding: Encoding = None,
    *,
    offset: int | ArrayLike = 0,
    positions: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: float | Like[object] = 1.0,
    seq_axis: int = USUAL_AXIS,
    channel_axis: int = -1,
    dropout: float = 0.0,
    seed: int | ArrayLike | None = None,
) -> np.ndarray:
    """`fastpe.add_positional` in float64."""
    seed = seeds.as_array(seed, x) if dropout else None
    return _evaluate(arguments.add(**_with_usual_axis(**locals())))


def concat_positional(
    x: ArrayLike,
    dim: int,
    encoding: Encoding = None,
    *,
    offset: int | ArrayLike = 0,
    positions: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    seq_axis: int = USUAL_AXIS,
    channel_axis: int = -1,
) -> np.ndarray:
    """`fastpe.concat_positional` in float64."""
    return _evaluate(arguments.concat(**_with_usual_axis(**locals())))


def embed(
    ids: ArrayLike,
    weight: ArrayLike,
    encoding: Encoding = None,
    *,
    offset: int | ArrayLike = 0,
    positions: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: float | Like[object] = 1.0,
    seq_axis: int = -1,
    dropout: float = 0.0,
    seed: int | ArrayLike | None = None,
) -> np.ndarray:
    """`fastpe.embed` in float64."""
    seed = seeds.as_array(seed, weight) if dropout else None
    return _evaluate(arguments.embed(**locals()))


def encode(
    positions: float | ArrayLike,
    dim: int,
    encoding: Encoding = None,
    *,
    mask: ArrayLike | None = None,
    dtype: object = None,
) -> np.ndarray:
    """`fastpe.encode` in float64, rounded to `dtype` if one is given."""
    if values.is_integer(positions):
        nothing = np.empty((values.integer("positions", positions, 0), 0))
        exact = concat_positional(nothing, dim, encoding, mask=mask)
    else:
        given = {"positions": positions, "dim": dim, "encoding": encoding, "mask": mask}
        exact = _evaluate(arguments.encode(**given, dtype="float64"))
    return exact if dtype is None else exact.astype(numpy_dtype(float_name(dtype)))


def apply_rotary(
    x: ArrayLike,
    rotary: Rotary | None = None,
    *,
    offset: int | ArrayLike = 0,
    positions: ArrayLike | None = None,
    coordinates: ArrayLike | None = None,
    cos: ArrayLike | None = None,
    sin: ArrayLike | None = None,
    seq_axis: int = -2,
    norm: RMSNorm | None = None,
    norm_weight: ArrayLike | None = None,
) -> np.ndarray:
    """`fastpe.apply_rotary` in float64."""
    return _evaluate(arguments.rotate(**locals()))


def apply_rotary_qk(
    q: ArrayLike,
    k: ArrayLike,
    rotary: Rotary | None = None,
    *,
    offset: int | ArrayLike = 0,
    positions: ArrayLike | None = None,
    coordinates: ArrayLike | None = None,
    cos: ArrayLike | None = None,
    sin: ArrayLike | None = None,
    seq_axis: int = -2,
    align: Align | None = None,
    norm: RMSNorm | None = None,
    norm_weight: Sequence[ArrayLike | None] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`fastpe.apply_rotary_qk` in float64."""
    given = dict(locals())
    if norm_weight is not None:
        given["norm_weight"], given["key_norm_weight"] = arguments.split_weights(norm_weight)
    queries, keys = alignment.rotate(
        lambda **each: tuple(map(_evaluate, arguments.rotate_both(**each))), given
    )
    return queries, keys


def fourier_features(
    points: ArrayLike,
    weights: ArrayLike,
    *,
    dim: int | None = None,
    phase: float | ArrayLike | None = None,
    amplitude: float | Like[object] = 1.0,
    layout: ColumnLayout = "halves",
    cos_first: bool = True,
) -> np.ndarray:
    """`fastpe.fourier_features` in float64."""
    return _evaluate(arguments.fourier(**locals()))


def nerf_features(
    points: ArrayLike,
    levels: int | range | Sequence[float] | Like[object],
    *,
    convention: Convention = "paper",
    include_input: bool | None = None,
    level_weights: ArrayLike | None = None,
    variance: ArrayLike | None = None,
) -> np.ndarray:
    """`fastpe.nerf_features` in float64."""
    return _evaluate(arguments.nerf(**locals()))


def hash_features(
    points: ArrayLike, params: ArrayLike, grid: HashGrid, *, level_weights: ArrayLike | None = None
) -> np.ndarray:
    """`fastpe.hash_features` in float64, apart from the one rounding that its formula has."""
    return _evaluate(arguments.hashed(**locals()))


def spherical_harmonics(directions: ArrayLike, levels: int) -> np.ndarray:
    """`fastpe.spherical_harmonics` in float64."""
    return _evaluate(arguments.harmonics(**locals()))
