"""A request's tokens and waves as tensors, for the rules that are written in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays.dtypes import short_name
from .._arrays.registry import library_of
from .._arrays.torch import as_tensor, on_device
from .._call import shapes, views
from .._call.names import Array
from .._call.request import Arrays, Layout, Problem, Request
from .._plan import lowering
from .._plan.projection import fuses
from .._plan.waves import waves as waves_of
from .._spec import Fourier, parse
from ..encodings import Grid
from .state import traced


def adopt(array: Array) -> Tensor:
    """Anything as a tensor. Python floats keep all their digits."""
    if isinstance(array, Tensor):
        return array
    if torch.compiler.is_compiling():
        return torch.as_tensor(np.asarray(array), device="cpu")
    library = library_of(array)
    array = library.readable(array)
    ordinal = library.layout(array).device
    return as_tensor(array, None if ordinal is None else torch.device("cuda", ordinal))


def refuse_meta(request: Request) -> None:
    """PyTorch would choose the meta kernel, and its result would be memory that nothing wrote."""
    options, like = request.options, request.leading_array()
    place = like.device.type if isinstance(like, Tensor) else "the host"
    for field, each in zip(Arrays._fields, request.arrays):  # noqa: B905 (dynamo)
        if isinstance(each, Tensor) and each.device.type == "meta" and place != "meta":
            raise ValueError(
                f"{options.name(field)} is on the meta device and has no values, but "
                f"{options.name(options.leader(request.arrays))} is on {place}: give it values, "
                "as with to_empty() and then load_state_dict() or reset_parameters()"
            )


def check_together(queries: Tensor, keys: Tensor) -> None:
    if queries.device != keys.device:
        meta = ": one is on the meta device and has no values" * (queries.is_meta or keys.is_meta)
        raise ValueError(f"q is on {queries.device}, but k is on {keys.device}{meta}")


def layouts(arrays: Arrays) -> Arrays:
    return Arrays(
        *(a if a is None else Layout(tuple(a.shape), short_name(a.dtype)) for a in arrays)
    )


def problem_of(request: Request) -> Problem:
    return shapes.check(request.options, layouts(request.arrays))


def plainly(request: Request, run: Callable[[Request], Tensor]) -> Tensor:
    """`run` of the request as `views.plain` has it, with the channels put back."""
    problem = problem_of(request)
    result = run(views.plain(problem, request))
    return (
        result
        if problem.channel_axis == -1
        else views.back(result, problem.channel_axis).contiguous()
    )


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
    strides = [math.prod(grid._sizes[k + 1 :]) for k in range(len(grid.shape))]
    return torch.stack([cell // s % n for s, n in zip(strides, grid._sizes, strict=True)], dim=-1)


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
    if offsets is None:
        return given
    return given + (offsets[..., None] if problem.coordinates else offsets).long()


def rows(problem: Problem, request: Request, table: Tensor) -> Tensor:
    """Each token's row of a rotation's cos or sin."""
    return table if problem.axes.table else table[positions(problem, request, table.device)]


class Waves(NamedTuple):
    """For each column, in radians."""

    #: `(coordinates, columns)`. For NeRF's wide points `(columns,)`: the rest would be zeros.
    rates: Tensor
    shifts: Tensor
    #: Its row of the Fourier weights, or its coordinate.
    rows: Tensor

    def angles(self, coordinates: Tensor) -> Tensor:
        rates = self.rates.to(coordinates.dtype)
        return coordinates @ rates if rates.ndim == 2 else coordinates[..., self.rows] * rates

    def pull(self, angles: Tensor, count: int) -> Tensor:
        """The gradient of `count` coordinates, from that of their angles."""
        rates = self.rates.to(angles.dtype)
        if rates.ndim == 2:
            return angles @ rates.T
        return angles.new_zeros((*angles.shape[:-1], count)).index_add(
            -1, self.rows, angles * rates
        )


def constant(values: np.ndarray, device: torch.device) -> Tensor:
    if not traced():
        return on_device(as_tensor(values), device)
    return torch.tensor(values.tolist(), dtype=getattr(torch, values.dtype.name), device=device)


def waves(
    problem: Problem,
    request: Request,
    device: torch.device,
    constant: Callable[[np.ndarray, torch.device], Tensor] = constant,
) -> Waves:
    options = request.options._replace(encoding=parse(request.options.encoding._text))
    fourier = isinstance(options.encoding, Fourier)
    select = fourier or not fuses(problem.coordinates or 1, on_gpu=False)
    found = waves_of(
        lowering.recipe(options, problem, request.arrays, "select" if select else "real")
    )
    assert found.rates is not None and found.rows is not None
    rows = constant(found.rows.astype(np.int64), device)
    shifts = constant(found.shifts * math.tau, device)
    if fourier:
        return Waves(request.arrays.table.double()[rows].T, shifts, rows)
    return Waves(constant(found.rates * math.tau, device), shifts, rows)
