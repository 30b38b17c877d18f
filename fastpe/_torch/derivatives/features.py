"""The derivatives of Fourier features, with respect to the points, the weights and the phase."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ..._call.operations import PULLBACK
from ..._call.request import Arrays
from ..._plan.projection import fuses
from .. import tokens
from .saved import Rule, SavedCall, is_final, wide

_INPUTS = ("positions", "fourier_weights", "phase", "factor")


def _slope(saved: SavedCall) -> Tensor:
    """Return the derivative of each column with respect to its own angle."""
    points, order = saved.request.arrays.positions, saved.request.options.order
    return saved.run(saved.request.having(positions=points.to(wide(points.dtype)), order=order + 1))


def _unscaled(saved: SavedCall) -> Tensor:
    """Return the features at amplitude 1, which are their derivative by the amplitude."""
    points = saved.request.arrays.positions
    return saved.run(saved.request.having(positions=points.to(wide(points.dtype)), factor=None))


def _vjp(saved: SavedCall, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    request, problem, found = saved.request, saved.problem, {}
    points, weights = request.arrays.positions, request.arrays.fourier_weights
    encoded = gradient.narrow(-1, problem.copied, problem.encoded)
    # The fused kernel for the points' gradient has no derivative of its own, so it is used only if
    # this gradient will not be differentiated again.
    if "positions" in wanted and fuses(points.shape[-1], points.is_cuda) and is_final():
        found["positions"] = saved.run(request.having(operation=PULLBACK, source=encoded))
    if "factor" in wanted:
        found["factor"] = (encoded * _unscaled(saved)).sum()
    if missing := set(wanted) - set(found):
        angles = encoded * _slope(saved)
        waves = tokens.waves(problem, request, gradient.device)
        flat, rows = angles.reshape(-1, problem.encoded), waves.rows
        if "positions" in missing:
            found["positions"] = waves.vjp(angles, points.shape[-1])
        if "fourier_weights" in missing:
            columns = flat.T @ points.reshape(-1, points.shape[-1]).to(flat.dtype)
            found["fourier_weights"] = columns.new_zeros(weights.shape).index_add(0, rows, columns)
        if "phase" in missing:
            each = flat.new_zeros(weights.shape[0]).index_add(0, rows, flat.sum(0))
            found["phase"] = each.sum_to_size(saved.layouts.phase.shape)
    if "positions" in wanted and problem.copied:
        found["positions"] = found["positions"] + gradient[..., : problem.copied]
    return found


def _jvp(saved: SavedCall, tangents: Arrays, zero: Tensor) -> Iterator[Tensor]:
    problem, dtype = saved.problem, wide(zero.dtype)
    waves = tokens.waves(problem, saved.request, zero.device)
    points, angles, rows = saved.request.arrays.positions.to(dtype), zero.to(dtype), waves.rows
    if tangents.positions is not None:
        angles = angles + waves.angles(tangents.positions.to(dtype))
    if tangents.fourier_weights is not None:
        angles = angles + points @ tangents.fourier_weights.to(dtype)[rows].T
    if tangents.phase is not None:
        angles = (
            angles + tangents.phase.to(dtype).expand(saved.layouts.fourier_weights.shape[0])[rows]
        )
    yield torch.nn.functional.pad(_slope(saved) * angles, (problem.copied, 0))
    if tangents.factor is not None:
        yield _unscaled(saved) * tangents.factor
    if problem.copied:
        yield torch.nn.functional.pad(tangents.positions, (0, problem.encoded))


RULE = Rule(_vjp, _jvp, dict.fromkeys(_INPUTS, _INPUTS))
