"""The chain rule from the columns' angles to real positions, for encodings and rotations alike."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._call.shapes import spread
from ..._run.lengths import at_its_length
from .. import tokens
from .saved import SavedCall

#: These inputs say where each token is, and whether it gets an encoding.
WHERE = ("positions", "mask", "offsets")


def rates(saved: SavedCall, device: torch.device) -> Tensor:
    """Return each column's radians per unit of each coordinate, as `(coordinates, columns)`."""
    request = saved.request
    if request.options.encoding._follows_length:
        request = at_its_length(saved.problem, request)
    return tokens.waves(saved.problem, request, device).rates


def vjp(saved: SavedCall, gradient: Tensor, slope: Tensor, rates: Tensor) -> Tensor:
    """Return the gradient of the positions, given that of the result.

    `slope` is the derivative of each column of the result with respect to its own angle.
    """
    each = (gradient.sum_to_size(slope.shape) * slope) @ rates.T.to(slope.dtype)
    given = spread(saved.problem, "positions", saved.arrays.positions)
    each = each if saved.problem.coordinates else each.squeeze(-1)
    return each.sum_to_size(given.shape).reshape(saved.layouts.positions.shape)


def spread_tangent(saved: SavedCall, tangent: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the positions' tangent, with every token axis and a last axis of coordinates."""
    each: Tensor = spread(saved.problem, "positions", tangent).to(dtype)
    return each if saved.problem.coordinates else each[..., None]
