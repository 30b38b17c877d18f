"""The derivatives of a rotation. The gradient of x is the same kernel rotating the other way."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ..._call import shapes
from ..._call.request import Arrays
from ..._portable import channels
from ...encodings import Rotary
from .. import tokens
from . import lookups, positions
from .saved import Rule, SavedCall, backward, wide


def _rotary(saved: SavedCall) -> Rotary:
    rotary = saved.options.encoding
    assert isinstance(rotary, Rotary)
    return rotary


def _pairs(saved: SavedCall, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first and the second channel of each rotated pair of x, in at least float32."""
    return channels.split(torch, x.to(wide(x.dtype)), _rotary(saved), saved.problem)


def _slopes(saved: SavedCall) -> Tensor:
    """Return the derivative of each rotated channel with respect to its pair's angle.

    The first channels of all pairs come before the second channels.
    """
    x = saved.arrays.source
    first, second = _pairs(saved, saved.run(saved.request.having(source=x.to(wide(x.dtype)))))
    return torch.cat([-second, first], dim=-1)


def _factors(saved: SavedCall) -> tuple[float, float]:
    """Return the factors by which the rotation multiplies the caller's cos and sin."""
    amplitude = _rotary(saved).amplitude
    return amplitude, -amplitude if saved.options.backwards else amplitude


def _to_rows(saved: SavedCall, first: Tensor, second: Tensor) -> Tensor:
    """Return the gradient of cos or sin, given each token's for the two channels of its pairs."""
    shape, problem = saved.layouts.cos.shape, saved.problem
    if shape[-1] == problem.encoded:
        each_token = channels.join(
            torch, first, second, first, _rotary(saved), problem._replace(first=0)
        )
    else:
        each_token = first + second
    if problem.axes.cos is not None:
        sizes = dict(zip(problem.axes.cos, shape, strict=False))
        spread = [sizes.get(k, 1) for k in range(len(problem.tokens))]
        return each_token.sum_to_size(*spread, shape[-1]).reshape(shape)
    rows = tokens.positions(problem, saved.request, each_token.device)
    return lookups.sum_rows(each_token.sum_to_size(*rows.shape, shape[-1]), rows, saved.layouts.cos)


def _for_sines(saved: SavedCall, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Exchange the channels of a pair if the rotation is the transpose, as it does their sines."""
    return (second, first) if saved.options.backwards else (first, second)


def _vjp(saved: SavedCall, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    found = {}
    if "source" in wanted:
        found["source"] = saved.derived(backward, gradient)
    if "positions" in wanted:
        rates, paired = positions.rates(saved, gradient.device), _pairs(saved, gradient)
        found["positions"] = positions.vjp(saved, torch.cat(paired, dim=-1), _slopes(saved), rates)
    if "cos" in wanted or "sin" in wanted:
        (a, b), (by_a, by_b) = _pairs(saved, saved.arrays.source), _pairs(saved, gradient)
        on_cos, on_sin = _factors(saved)
        if "cos" in wanted:
            found["cos"] = _to_rows(saved, by_a * a, by_b * b) * on_cos
        if "sin" in wanted:
            found["sin"] = _to_rows(saved, *_for_sines(saved, -by_a * b, by_b * a)) * on_sin
    return found


def _jvp(saved: SavedCall, tangents: Arrays, zero: Tensor) -> Iterator[Tensor]:
    def joined(first: Tensor, second: Tensor) -> Tensor:
        rest = first.new_zeros(()).expand(saved.problem.shape)
        return channels.join(torch, first, second, rest, _rotary(saved), saved.problem)

    if tangents.source is not None:
        yield saved.run(saved.request.having(source=tangents.source))
    if tangents.positions is not None:
        moved = positions.spread_tangent(saved, tangents.positions, wide(zero.dtype))
        angles = moved @ positions.rates(saved, zero.device).to(moved.dtype)
        yield joined(*(_slopes(saved) * angles).chunk(2, dim=-1))
    for field, factor in zip(("cos", "sin"), _factors(saved), strict=True):
        if (tangent := getattr(tangents, field)) is not None:
            a, b = _pairs(saved, saved.arrays.source)
            if saved.problem.axes.cos is None:
                rows = tokens.positions(saved.problem, saved.request, tangent.device)
                tangent = lookups.rows(tangent, rows)
            else:
                tangent = shapes.spread(saved.problem, field, tangent)
            change = tangent.to(a.dtype) * factor
            of_a, of_b = channels.split_table(torch, change, _rotary(saved), saved.problem)
            if field == "sin":
                (a, b), (of_a, of_b) = (-b, a), _for_sines(saved, of_a, of_b)
            yield joined(a * of_a, b * of_b)


_WITH_X = ("source", *positions.WHERE)
RULE = Rule(
    _vjp,
    _jvp,
    {"source": ("cos", "sin", *positions.WHERE)}
    | dict.fromkeys(("positions", "cos", "sin"), _WITH_X),
)
