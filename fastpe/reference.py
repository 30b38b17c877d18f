"""The oracle: fastpe's functions as plain float64 NumPy, less `out=` and `backend=`.

Results are float64 NumPy arrays whatever the input. Its angles are rounded to float64, an error of
about 1e-16 of the position, so at far positions the kernels are the more accurate of the two.

>>> fastpe.reference.encode(2, 2).round(6)
array([[0.      , 1.      ],
       [0.841471, 0.540302]])
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import _indices, _oracle, _request, _shapes, _values
from ._arrays import dtype_name, library_of, numpy_dtype
from ._execute import at_its_length, follows_length
from ._request import Array, Arrays, Request
from .positions import packed_positions, padded_positions
from .weights import gaussian_weights, positional_weights, power2_weights

__all__ = [
    "add_positional",
    "apply_rotary",
    "concat_positional",
    "embed",
    "encode",
    "fourier_features",
    "gaussian_weights",
    "nerf_features",
    "packed_positions",
    "padded_positions",
    "positional_weights",
    "power2_weights",
]


def _evaluate(request: Request) -> np.ndarray:
    arrays = [a if a is None else library_of(a).host_values(a) for a in request.arrays]
    request = request._replace(arrays=Arrays(*arrays))
    layouts = (a if a is None else _shapes.Layout(a.shape, a.dtype.name) for a in arrays)
    problem = _shapes.check(request.options, Arrays(*layouts))
    _shapes.check_offset(request.options, request.offset)
    if 0 in problem.shape:
        return np.empty(problem.shape)
    _indices.check(problem, request)
    if follows_length(request.options.encoding):
        request = at_its_length(problem, request)
    return _oracle.evaluate(problem, request)


def add_positional(
    x: Array,
    encoding: Any = None,
    *,
    offset: int | Array = 0,
    positions: Array | None = None,
    mask: Array | None = None,
    scale: float = 1.0,
    seq_axis: int = -2,
) -> np.ndarray:
    """`fastpe.add_positional` in float64."""
    where: Any = {"offset": offset, "positions": positions, "mask": mask, "axis": seq_axis}
    return _evaluate(_request.sequence("add", x, encoding, scale=scale, **where))


def concat_positional(
    x: Array,
    dim: int,
    encoding: Any = None,
    *,
    offset: int | Array = 0,
    positions: Array | None = None,
    mask: Array | None = None,
    seq_axis: int = -2,
) -> np.ndarray:
    """`fastpe.concat_positional` in float64."""
    where: Any = {"offset": offset, "positions": positions, "mask": mask, "axis": seq_axis}
    return _evaluate(_request.sequence("concat", x, encoding, width=dim, **where))


def embed(
    ids: Array,
    weight: Array,
    encoding: Any = None,
    *,
    offset: int | Array = 0,
    positions: Array | None = None,
    mask: Array | None = None,
    scale: float = 1.0,
    seq_axis: int = -1,
) -> np.ndarray:
    """`fastpe.embed` in float64."""
    where: Any = {"offset": offset, "positions": positions, "mask": mask, "axis": seq_axis}
    return _evaluate(_request.sequence("embed", weight, encoding, ids=ids, scale=scale, **where))


def encode(
    positions: int | Array,
    dim: int,
    encoding: Any = None,
    *,
    mask: Array | None = None,
    dtype: Any = None,
) -> np.ndarray:
    """`fastpe.encode` in float64, rounded to `dtype` if one is given."""
    if _values.is_integer(positions):
        nothing = np.empty((_values.integer("positions", positions, 0), 0))
        exact = concat_positional(nothing, dim, encoding, mask=mask)
    else:
        where: Any = {"positions": positions, "mask": mask, "width": dim, "dtype": "float64"}
        exact = _evaluate(_request.sequence("encode", None, encoding, **where))
    return exact if dtype is None else exact.astype(numpy_dtype(dtype_name(dtype)))


def apply_rotary(
    x: Array,
    rotary: Any = None,
    *,
    offset: int | Array = 0,
    positions: Array | None = None,
    seq_axis: int = -2,
) -> np.ndarray:
    """`fastpe.apply_rotary` in float64."""
    where: Any = {"offset": offset, "positions": positions, "axis": seq_axis}
    return _evaluate(_request.sequence("rotate", x, rotary, **where))


def fourier_features(
    points: Array,
    weights: Array,
    *,
    dim: int | None = None,
    phase: Array | None = None,
    amplitude: float = 1.0,
    layout: str = "halves",
    cos_first: bool = True,
) -> np.ndarray:
    """`fastpe.fourier_features` in float64."""
    return _evaluate(_request.fourier(points, weights, dim, phase, amplitude, layout, cos_first))


def nerf_features(points: Array, levels: int | range, *, convention: str = "paper") -> np.ndarray:
    """`fastpe.nerf_features` in float64."""
    return _evaluate(_request.nerf(points, _request.nerf_spec(levels, convention)))
