"""Points with too many coordinates for the kernel, which the array library projects first."""

from __future__ import annotations

from types import ModuleType

from .._call.names import Array
from .._call.request import Options, Problem
from .._spec import Fourier

#: The widest points whose projection is fused, on the host and on a GPU. docs/performance.md has
#: the measurements.
FUSED_INPUTS = {"cpu": 64, "cuda": 8}


def fuses(inputs: int, on_gpu: bool) -> bool:
    return inputs <= FUSED_INPUTS["cuda" if on_gpu else "cpu"]


def is_needed(options: Options, problem: Problem, on_gpu: bool) -> bool:
    return isinstance(options.encoding, Fourier) and not fuses(problem.coordinates or 1, on_gpu)


def project(xp: ModuleType, points: Array, weights: Array, phase: Array) -> Array:
    """Their angles, in float64 so as to keep the fused kernel's accuracy."""

    def double(array: Array) -> Array:
        return array.double() if hasattr(array, "double") else array.astype(xp.float64, copy=False)

    angles = double(points) @ double(weights).T
    if phase is not None:
        angles += double(phase)
    return angles
