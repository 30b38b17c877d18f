"""The derivatives of Fourier features, with respect to the points, the weights and the phase."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ..._call.operations import PULLBACK
from ..._call.request import Arrays
from ..._plan.projection import fuses
from .. import tokens
from .site import Rule, Site, is_final, wide

_INPUTS = ("positions", "table", "phase", "factor")


def _slope(site: Site) -> Tensor:
    """The derivative of each column with respect to its own angle."""
    points, order = site.request.arrays.positions, site.request.options.order
    return site.run(site.request.having(positions=points.to(wide(points.dtype)), order=order + 1))


def _unscaled(site: Site) -> Tensor:
    """The features at amplitude 1, which are their derivative with respect to the amplitude."""
    points = site.request.arrays.positions
    return site.run(site.request.having(positions=points.to(wide(points.dtype)), factor=None))


def _pull(site: Site, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    request, problem, found = site.request, site.problem, {}
    points, weights = request.arrays.positions, request.arrays.table
    encoded = gradient.narrow(-1, problem.copied, problem.encoded)
    if "positions" in wanted and fuses(points.shape[-1], points.is_cuda) and is_final():
        found["positions"] = site.run(request.having(operation=PULLBACK, source=encoded))
    if "factor" in wanted:
        found["factor"] = (encoded * _unscaled(site)).sum()
    if missing := set(wanted) - set(found):
        angles = encoded * _slope(site)
        waves = tokens.waves(problem, request, gradient.device)
        flat, rows = angles.reshape(-1, problem.encoded), waves.rows
        if "positions" in missing:
            found["positions"] = waves.pull(angles, points.shape[-1])
        if "table" in missing:
            columns = flat.T @ points.reshape(-1, points.shape[-1]).to(flat.dtype)
            found["table"] = columns.new_zeros(weights.shape).index_add(0, rows, columns)
        if "phase" in missing:
            each = flat.new_zeros(weights.shape[0]).index_add(0, rows, flat.sum(0))
            found["phase"] = each.sum_to_size(site.layouts.phase.shape)
    if "positions" in wanted and problem.copied:
        found["positions"] = found["positions"] + gradient[..., : problem.copied]
    return found


def _push(site: Site, tangents: Arrays, zero: Tensor) -> Iterator[Tensor]:
    problem, dtype = site.problem, wide(zero.dtype)
    waves = tokens.waves(problem, site.request, zero.device)
    points, angles, rows = site.request.arrays.positions.to(dtype), zero.to(dtype), waves.rows
    if tangents.positions is not None:
        angles = angles + waves.angles(tangents.positions.to(dtype))
    if tangents.table is not None:
        angles = angles + points @ tangents.table.to(dtype)[rows].T
    if tangents.phase is not None:
        angles = angles + tangents.phase.to(dtype).expand(site.layouts.table.shape[0])[rows]
    yield torch.nn.functional.pad(_slope(site) * angles, (problem.copied, 0))
    if tangents.factor is not None:
        yield _unscaled(site) * tangents.factor
    if problem.copied:
        yield torch.nn.functional.pad(tangents.positions, (0, problem.encoded))


RULE = Rule(_pull, _push, dict.fromkeys(_INPUTS, _INPUTS))
