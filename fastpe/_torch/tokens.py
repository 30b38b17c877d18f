"""A request's positions and waves as tensors, for the derivative, `vmap` and DTensor rules.

Those rules are written in PyTorch operations, so they need as tensors what a kernel works out as it
runs. The checks and conversions of inputs that the PyTorch paths share are here too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays.registry import library_of
from .._arrays.torch import as_tensor, on_device
from .._call import views
from .._call.names import Array
from .._call.request import Arrays, Layout, Problem, Request
from .._plan import lowering
from .._plan.projection import fuses
from .._plan.waves import waves as waves_of
from .._portable.encoding import Tokens
from .._portable.operations import problem_of
from .._portable.space import Space
from .._run import indices
from .._spec import parse
from .state import holds_values, traced


def adopt(array: object) -> Tensor:
    """Return any array, list or number as a tensor. Python floats keep all their digits."""
    if isinstance(array, Tensor):
        return array
    if torch.compiler.is_compiling():
        return torch.as_tensor(np.asarray(array), device="cpu")
    library = library_of(array)
    array = library.readable(array)
    ordinal = library.layout(array).device
    return as_tensor(array, None if ordinal is None else torch.device("cuda", ordinal))


def refuse_meta(request: Request) -> None:
    """Raise an error if an input is on the meta device, but the result is not.

    PyTorch would choose the meta kernel, and its result would be memory that nothing wrote.
    """
    options, like = request.options, request.like()
    place = like.device.type if isinstance(like, Tensor) else "the host"
    for field, each in zip(Arrays._fields, request.arrays):  # noqa: B905 (dynamo)
        if isinstance(each, Tensor) and each.device.type == "meta" and place != "meta":
            raise ValueError(
                f"{options.name(field)} is on the meta device and has no values, but "
                f"{options.like_name(request.arrays)} is on {place}: give it values, "
                "as with to_empty() and then load_state_dict() or reset_parameters()"
            )


def check_indices(problem: Problem, request: Request) -> None:
    """Refuse the indices that can be known to lie outside a table, without waiting for a device.

    A size or an offset that is being traced is not known, since the program may get others.
    """
    tensors = [(name, each) for name, each in request.arrays.given() if isinstance(each, Tensor)]
    sizes = (request.offset, *problem.shape, *(n for _, each in tensors for n in each.shape))
    if all(type(n) is int for n in sizes) and 0 not in problem.shape:
        hidden = [name for name, each in tensors if not (holds_values(each) and each.is_cpu)]
        indices.check(problem, request, hidden)


def check_together(queries: Tensor, keys: Tensor) -> None:
    if queries.device != keys.device:
        meta = ": one is on the meta device and has no values" * (queries.is_meta or keys.is_meta)
        raise ValueError(f"q is on {queries.device}, but k is on {keys.device}{meta}")


def empty(request: Request) -> Array:
    """Check a request and return empty results of the right shapes and dtypes, for tracers."""
    refuse_meta(request)
    problem = problem_of(request)
    like: Tensor = request.like()
    first, *others = (
        like.new_empty(each.shape, dtype=getattr(torch, each.dtype))
        for each in (Layout(problem.shape, problem.dtype), *dict(problem.extra).values())
    )
    return (first, *others) if others else first


def with_channels_last(request: Request, run: Callable[[Request], Tensor]) -> Tensor:
    """Call `run` on the request as `views.normalized` normalises it, and move the channels back."""
    problem = problem_of(request)
    result = run(views.normalized(problem, request))
    return (
        result
        if problem.channel_axis == -1
        else views.move_channels_back(result, problem.channel_axis).contiguous()
    )


def of(problem: Problem, request: Request, device: torch.device) -> Tokens:
    """Return the `Tokens` of a request whose arrays are on that device already."""
    space = Space(torch, lambda array: array, lambda n: torch.arange(n, device=device))
    return Tokens(space, problem, request)


def positions(problem: Problem, request: Request, device: torch.device) -> Tensor:
    """Return each token's position with the offsets added, as int64 or float64."""
    given = request.arrays.positions
    dtype = "float64" if given is not None and given.is_floating_point() else "int64"
    found: Tensor = of(problem, request, device).by_row(dtype) + request.offset
    return found if problem.coordinates else found[..., 0]


class WaveTensors(NamedTuple):
    """The rate and the shift of each column of an encoding, in radians."""

    #: The shape is `(coordinates, columns)`. For NeRF points with many coordinates it is
    #: `(columns,)`, since each column depends on one coordinate and the rest of the matrix would be
    #: zeros.
    rates: Tensor
    shifts: Tensor
    #: For each column, this has its row of the Fourier weights, or the coordinate that it reads.
    rows: Tensor

    def angles(self, coordinates: Tensor) -> Tensor:
        """Return each column's angle at these coordinates, without its shift."""
        rates = self.rates.to(coordinates.dtype)
        return coordinates @ rates if rates.ndim == 2 else coordinates[..., self.rows] * rates

    def vjp(self, angles: Tensor, count: int) -> Tensor:
        """Return the gradient of `count` coordinates, given that of the columns' angles."""
        rates = self.rates.to(angles.dtype)
        if rates.ndim == 2:
            return angles @ rates.T
        return angles.new_zeros((*angles.shape[:-1], count)).index_add(
            -1, self.rows, angles * rates
        )


def constant(values: np.ndarray, device: torch.device) -> Tensor:
    """Return a NumPy array as a tensor on the device, in a way that a tracer can record."""
    if not traced():
        return on_device(as_tensor(values), device)
    return torch.tensor(values.tolist(), dtype=getattr(torch, values.dtype.name), device=device)


def waves(
    problem: Problem,
    request: Request,
    device: torch.device,
    constant: Callable[[np.ndarray, torch.device], Tensor] = constant,
) -> WaveTensors:
    options = request.options._replace(encoding=parse(request.options.encoding._text))
    fourier = options.encoding._weighted
    select = fourier or not fuses(problem.coordinates or 1, on_gpu=False)
    found = waves_of(
        lowering.recipe(options, problem, request.arrays, "select" if select else "real")
    )
    assert found.rates is not None and found.rows is not None
    rows = constant(found.rows.astype(np.int64), device)
    shifts = constant(found.shifts * math.tau, device)
    if fourier:
        return WaveTensors(request.arrays.fourier_weights.double()[rows].T, shifts, rows)
    return WaveTensors(constant(found.rates * math.tau, device), shifts, rows)
