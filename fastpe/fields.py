"""The encodings of neural fields: hash grids and harmonics. NeRF's is in `features.py`."""

from __future__ import annotations

import math
import sys
from types import ModuleType

import numpy as np

from ._arrays.registry import compute, is_tensor
from ._call import arguments, tracing, values
from ._call.names import Array, ArrayLike, Backend, Like, Numbers, Result
from ._run.dispatch import dispatcher, public
from .hash_grid import HashGrid

__all__ = ["coarse_to_fine", "hash_features", "spherical_harmonics"]


def hash_features(
    points: ArrayLike,
    params: Like[Result] | Numbers,
    grid: HashGrid,
    *,
    level_weights: ArrayLike | None = None,
    out: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Result:
    """Returns the features of points in a multiresolution hash grid, as `(..., grid.out_dim)`.

    Column `level * grid.features + f` is feature f of that level.

    Args:
        points: `(..., grid.in_dim)`, meant to lie from 0 to 1. One that is not finite gives NaN,
            and adds nothing to any gradient.
        params: `(grid.size,)`, in tiny-cuda-nn's order. The result has its library, dtype and
            device.
        grid: describes the levels.
        level_weights: `(grid.levels,)`, a factor on each level's columns.
        out: an array of the result's shape and dtype to write into.
        backend: "cpu", "cuda", "portable" or "reference". By default, the call runs where its data
            is.

    >>> grid = fastpe.HashGrid(in_dim=1, levels=1, features=1, base_resolution=8)
    >>> fastpe.hash_features([[0.5]], np.arange(8.0), grid)
    array([[4.]])
    """
    return dispatcher()(
        _HASH,
        points=points,
        params=params,
        grid=grid,
        level_weights=level_weights,
        out=out,
        backend=backend,
    )


def spherical_harmonics(
    directions: Like[Result] | Numbers,
    levels: int,
    *,
    out: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Result:
    """Returns the real spherical harmonics of directions, as `(..., levels**2)`.

    Column `l * l + l + m` has degree l and order m. The signs are tiny-cuda-nn's.

    Args:
        directions: `(..., 3)` unit vectors, which are not normalised again. The result has their
            library, dtype and device.
        levels: the number of degrees, from 1 to 8.
        out: an array of the result's shape and dtype to write into.
        backend: "cpu", "cuda", "portable" or "reference". By default, the call runs where its data
            is.

    >>> fastpe.spherical_harmonics([0.6, 0.0, 0.8], 2).round(4) + 0
    array([ 0.2821,  0.    ,  0.3909, -0.2932])
    """
    return dispatcher()(_HARMONICS, directions=directions, levels=levels, out=out, backend=backend)


def coarse_to_fine(alpha: Array, levels: int) -> Array:
    """Returns BARF's window, which as `level_weights` opens the levels one after another.

    Args:
        alpha: how many levels are open, from 0 to `levels`. A number gives a NumPy array, and a
            0-d array gives one of its own library.
        levels: the number of weights.

    >>> fastpe.coarse_to_fine(1.5, 4).round(6)
    array([1. , 0.5, 0. , 0. ])
    """
    if tracing.is_proxy(alpha):
        return tracing.defer(coarse_to_fine, alpha=alpha, levels=levels)
    count = values.fixed("levels", levels, 1)

    def window(xp: ModuleType, alpha: Array, **where: object) -> Array:
        return (1 - xp.cos(math.pi * xp.clip(alpha - xp.arange(count, **where), 0, 1))) / 2

    if not arguments.is_array(alpha):
        values.check_finite("alpha", alpha)
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            # NumPy's operations would compile each new number in as a constant.
            return coarse_to_fine(
                torch.ones((), dtype=torch.float64, device="cpu") * alpha, count
            ).numpy()
        return window(np, alpha)
    if alpha.shape != ():
        raise TypeError(
            f"alpha has shape {tuple(alpha.shape)}, but must be a number or a 0-d array"
        )
    if is_tensor(alpha):  # It is passed on directly, so that autograd and compilers can follow.
        return window(sys.modules["torch"], alpha, device=alpha.device)
    return compute(window, alpha)


_HASH = public(hash_features, arguments.hashed)
_HARMONICS = public(spherical_harmonics, arguments.harmonics)
