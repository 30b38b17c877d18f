"""A request's tokens and waves as tensors, for the rules that are written in PyTorch."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays.dtypes import short_name
from .._arrays.registry import library_of
from .._arrays.torch import as_tensor
from .._call import shapes
from .._call.names import Array
from .._call.request import Arrays, Layout, Problem, Request
from .._plan import lowering
from .._plan.waves import waves as waves_of
from .._spec import Fourier
from ..encodings import Grid


def adopt(array: Array) -> Tensor:
    """Anything as a tensor. Python floats keep all their digits."""
    if isinstance(array, Tensor):
        return array
    if torch.compiler.is_compiling():
        return torch.as_tensor(np.asarray(array))
    return as_tensor(library_of(array).readable(array))


def layouts(arrays: Arrays) -> Arrays:
    return Arrays(
        *(a if a is None else Layout(tuple(a.shape), short_name(a.dtype)) for a in arrays)
    )


def problem_of(request: Request) -> Problem:
    return shapes.check(request.options, layouts(request.arrays))


def spread(problem: Problem, request: Request, field: str) -> Tensor | None:
    array = getattr(request.arrays, field)
    return None if array is None else shapes.spread(problem, field, array)


def index(problem: Problem, device: torch.device) -> Tensor:
    """Each token's number along the sequence, or through the grid."""
    shape = [n if k in problem.counted else 1 for k, n in enumerate(problem.tokens)]
    return torch.arange(math.prod(shape), device=device).reshape(shape)


def cells(problem: Problem, request: Request, device: torch.device) -> Tensor:
    """Each token's integer coordinates in a regular grid."""
    grid = request.options.encoding
    assert isinstance(grid, Grid)
    cell = (index(problem, device) - grid.prefix).clamp(min=0)
    strides = [math.prod(grid.shape[k + 1 :]) for k in range(len(grid.shape))]
    return torch.stack([cell // s % n for s, n in zip(strides, grid.shape, strict=True)], dim=-1)


def unmasked(problem: Problem, request: Request, device: torch.device) -> Tensor | None:
    """Which tokens get an encoding, or None for all."""
    mask = spread(problem, request, "mask")
    live = None if mask is None else mask != 0
    if prefix := getattr(request.options.encoding, "prefix", 0):
        inside = index(problem, device) >= prefix
        return inside if live is None else live & inside
    return live


def positions(problem: Problem, request: Request, device: torch.device) -> Tensor:
    """Each token's position with the offset added, as int64 or float64."""
    given, offsets = spread(problem, request, "positions"), spread(problem, request, "offsets")
    given = index(problem, device) if given is None else given
    given = (given.double() if given.is_floating_point() else given.long()) + request.offset
    return given if offsets is None else given + offsets.long()


class Waves(NamedTuple):
    """For each column."""

    rates: Tensor  # in radians, `(coordinates, columns)`
    shifts: Tensor
    rows: Tensor  # of the Fourier weights


def waves(problem: Problem, request: Request, device: torch.device) -> Waves:
    options, fourier = request.options, isinstance(request.options.encoding, Fourier)
    found = waves_of(
        lowering.recipe(options, problem, request.arrays, "select" if fourier else "real")
    )
    assert found.rates is not None and found.rows is not None
    rows = torch.tensor(found.rows.tolist(), device=device)
    shifts = torch.tensor((found.shifts * math.tau).tolist(), dtype=torch.float64, device=device)
    if fourier:
        return Waves(request.arrays.table.double()[rows].T, shifts, rows)
    rates = torch.tensor((found.rates * math.tau).tolist(), dtype=torch.float64, device=device)
    return Waves(rates, shifts, rows)
