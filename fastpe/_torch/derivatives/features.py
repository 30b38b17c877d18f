"""The derivatives of Fourier and NeRF features, with respect to each of their inputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._arrays.dtypes import short_name
from ..._call.operations import PULLBACK
from ..._call.request import Arrays, Request
from ..._plan.projection import fuses
from .. import tokens
from .saved import Rule, SavedCall, is_final, wide

_INPUTS = ("positions", "fourier_weights", "phase", "factor", "level_weights", "variance")


def _slope(saved: SavedCall) -> Tensor:
    """Return the derivative of each column with respect to its own angle."""
    points, order = saved.arrays.positions, saved.options.order
    return saved.run(saved.request.having(positions=points.to(wide(points.dtype)), order=order + 1))


def _parts(saved: SavedCall, columns: Tensor) -> tuple[Tensor, Any]:
    """Split a result's columns into the encoded ones, and the points themselves or None."""
    encoded, copied = saved.problem.encoded, saved.problem.copied
    if not copied:
        return columns, None
    starts = (0, encoded) if saved.options.encoding._input_last else (copied, 0)
    return columns.narrow(-1, starts[0], encoded), columns.narrow(-1, starts[1], copied)


def _encoded(saved: SavedCall, **changes: object) -> Tensor:
    """Return the encoded columns in at least float32, with changes to the request.

    They are linear in the amplitude and the level weights, so leaving one out gives a derivative.
    """
    points = saved.arrays.positions
    request = saved.request.having(positions=points.to(wide(points.dtype)), **changes)
    return _parts(saved, saved.run(request))[0]


def _by_level(saved: SavedCall, like: Tensor) -> list[Tensor]:
    """Return each NeRF column's level, its coordinate, and its `-frequency**2 / 2`."""
    found = tokens.of(saved.problem, saved.request, like.device).waves("select")
    assert found.levels is not None and found.rows is not None
    decays = found.decays_in(short_name(wide(like.dtype)), math.e)
    arrays = found.levels.astype("i8"), found.rows.astype("i8"), decays
    return [tokens.constant(each, like.device) for each in arrays]


def _pullback(request: Request, gradient: Tensor) -> Request:
    return request.having(operation=PULLBACK, source=gradient)


def _vjp(saved: SavedCall, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    problem, points, weights = saved.problem, saved.arrays.positions, saved.arrays.fourier_weights
    encoded, copied = _parts(saved, gradient)
    found = {}
    # The fused kernel for the points' gradient has no derivative of its own, so it is used only if
    # this gradient will not be differentiated again.
    if "positions" in wanted and fuses(points.shape[-1], points.is_cuda) and is_final():
        found["positions"] = saved.derived(_pullback, encoded)
    if "factor" in wanted:
        found["factor"] = (encoded * _encoded(saved, factor=None)).sum()
    if "level_weights" in wanted:
        terms = encoded * _encoded(saved, level_weights=None)
        columns = terms.reshape(-1, problem.encoded).sum(0)
        zeros = columns.new_zeros(saved.layouts.level_weights.shape)
        found["level_weights"] = zeros.index_add(0, _by_level(saved, gradient)[0], columns)
    if "variance" in wanted:
        _, axes, factors = _by_level(saved, gradient)
        columns = encoded * _encoded(saved) * factors
        found["variance"] = columns.new_zeros(points.shape).index_add(-1, axes, columns)
    if missing := set(wanted) - set(found):
        angles = encoded * _slope(saved)
        waves = tokens.waves(problem, saved.request, gradient.device)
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
        found["positions"] = found["positions"] + copied
    return found


def _jvp(saved: SavedCall, tangents: Arrays, zero: Tensor) -> Iterator[Tensor]:
    problem, dtype = saved.problem, wide(zero.dtype)
    waves = tokens.waves(problem, saved.request, zero.device)
    points, angles, rows = saved.arrays.positions.to(dtype), zero.to(dtype), waves.rows
    if tangents.positions is not None:
        angles = angles + waves.angles(tangents.positions.to(dtype))
    if tangents.fourier_weights is not None:
        angles = angles + points @ tangents.fourier_weights.to(dtype)[rows].T
    if tangents.phase is not None:
        phases = tangents.phase.to(dtype).expand(saved.layouts.fourier_weights.shape[0])
        angles = angles + phases[rows]
    total = _slope(saved) * angles
    if tangents.factor is not None:
        total = total + _encoded(saved, factor=None) * tangents.factor
    if tangents.level_weights is not None:
        total = total + _encoded(saved, level_weights=tangents.level_weights)
    if tangents.variance is not None:
        _, axes, factors = _by_level(saved, zero)
        total = total + _encoded(saved) * factors * tangents.variance[..., axes]
    order = -1 if saved.options.encoding._input_last else 1
    yield torch.nn.functional.pad(total, (problem.copied, 0)[::order])
    if problem.copied and tangents.positions is not None:
        yield torch.nn.functional.pad(tangents.positions, (0, problem.encoded)[::order])


RULE = Rule(_vjp, _jvp, dict.fromkeys(_INPUTS, _INPUTS))
