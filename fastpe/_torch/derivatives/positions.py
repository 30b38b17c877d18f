"""The chain rule from the columns' angles to real positions, for encodings and rotations alike."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._call.shapes import follows_length, spread
from ..._run.indices import at_its_length
from .. import tokens
from .site import Site

#: The inputs that say where a token is.
WHERE = ("positions", "mask", "offsets")


def rates(site: Site, device: torch.device) -> Tensor:
    """Radians per coordinate, `(coordinates, columns)`."""
    request = site.request
    if follows_length(request.options.encoding):
        request = at_its_length(site.problem, request)
    return tokens.waves(site.problem, request, device).rates


def pull(site: Site, gradient: Tensor, slope: Tensor, rates: Tensor) -> Tensor:
    """`slope` is the derivative of each column of the result with respect to its own angle."""
    each = (gradient.sum_to_size(slope.shape) * slope) @ rates.T.to(slope.dtype)
    given = spread(site.problem, "positions", site.request.arrays.positions)
    each = each if site.problem.coordinates else each.squeeze(-1)
    return each.sum_to_size(given.shape).reshape(site.layouts.positions.shape)


def moved(site: Site, tangent: Tensor, dtype: torch.dtype) -> Tensor:
    """The positions' tangent, with every token axis and a last one of coordinates."""
    each: Tensor = spread(site.problem, "positions", tangent).to(dtype)
    return each if site.problem.coordinates else each[..., None]
