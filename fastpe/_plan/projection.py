"""Computes the angles of Fourier features for points with too many coordinates to fuse.

The kernel multiplies narrow points by the weights itself. For wide points a matrix product is
faster, so the array library computes `points @ weights.T + phase` first, and the kernel takes only
the sines and cosines of those angles.
"""

from __future__ import annotations

import math
from types import ModuleType

import numpy as np

from .._call.names import Array
from .._call.request import Options, Problem

#: The most coordinates for which the kernel does the projection itself, on the host and on a GPU.
#: bench/results/README.md has the measurements.
FUSED_INPUTS = {"cpu": 64, "cuda": 8}
#: On the host, points are converted to float64 this many values at a time, so that the converted
#: values stay in the cache.
_SLAB_VALUES = 1 << 17


def fuses(inputs: int, on_gpu: bool) -> bool:
    return inputs <= FUSED_INPUTS["cuda" if on_gpu else "cpu"]


def is_needed(options: Options, problem: Problem, on_gpu: bool) -> bool:
    return options.encoding._weighted and not fuses(problem.coordinates or 1, on_gpu)


def project(xp: ModuleType, points: Array, weights: Array, phase: Array) -> Array:
    """Returns the points' angles, in float64 so as to keep the fused kernel's accuracy.

    `xp` is the arrays' library: NumPy, CuPy or torch.
    """

    def double(array: Array) -> Array:
        return array.double() if hasattr(array, "double") else array.astype(xp.float64, copy=False)

    matrix = double(weights).T
    on_host = xp is np or getattr(points, "is_cpu", False)
    if on_host and math.prod(points.shape) > _SLAB_VALUES:
        rows, count = points.reshape(-1, len(matrix)), max(1, _SLAB_VALUES // len(matrix))
        # NumPy allocates the angles even for tensors, because it asks for huge pages.
        angles: Array = np.empty((len(rows), len(weights)))
        angles = angles if xp is np else xp.from_numpy(angles)
        for first in range(0, len(rows), count):
            slab = slice(first, first + count)
            xp.matmul(double(rows[slab]), matrix, out=angles[slab])
        angles = angles.reshape(*points.shape[:-1], len(weights))
    else:
        angles = double(points) @ matrix
    if phase is not None:
        angles += double(phase)
    return angles
