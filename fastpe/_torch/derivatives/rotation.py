"""The derivatives of a rotation. That of x is the same kernel turning the other way."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ..._call.request import Arrays
from ..._portable import channels
from ...encodings import Rotary
from .. import tokens
from . import positions
from .site import Rule, Site, wide


def _rotary(site: Site) -> Rotary:
    rotary = site.request.options.encoding
    assert isinstance(rotary, Rotary)
    return rotary


def _pairs(site: Site, x: Tensor) -> tuple[Tensor, Tensor]:
    return channels.split(torch, x.to(wide(x.dtype)), _rotary(site), site.problem)


def _slopes(site: Site) -> Tensor:
    """The derivatives, by their angle, of the result's first channels and then of its second."""
    x = site.request.arrays.source
    first, second = _pairs(site, site.run(site.request.having(source=x.to(wide(x.dtype)))))
    return torch.cat([-second, first], dim=-1)


def _factors(site: Site) -> tuple[float, float]:
    """On the caller's cos and sin."""
    amplitude = _rotary(site).amplitude
    return amplitude, -amplitude if site.request.options.backwards else amplitude


def _to_rows(site: Site, each_token: Tensor) -> Tensor:
    """The gradient of cos or sin, from that of each token's copy of them."""
    shape = site.layouts.table.shape
    if site.problem.axes.table is not None:
        return each_token.sum_to_size(shape)
    rows = tokens.positions(site.problem, site.request, each_token.device)
    summed = each_token.sum_to_size(*rows.shape, shape[-1]).reshape(-1, shape[-1])
    return summed.new_zeros(shape).index_add(0, rows.reshape(-1).clamp(0, shape[0] - 1), summed)


def _pull(site: Site, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    request, found = site.request, {}
    if "source" in wanted:
        undone = request.having(source=gradient, backwards=not request.options.backwards)
        found["source"] = site.run(undone)
    if "positions" in wanted:
        rates, paired = positions.rates(site, gradient.device), _pairs(site, gradient)
        found["positions"] = positions.pull(site, torch.cat(paired, dim=-1), _slopes(site), rates)
    if "table" in wanted or "phase" in wanted:
        (a, b), (by_a, by_b) = _pairs(site, request.arrays.source), _pairs(site, gradient)
        on_cos, on_sin = _factors(site)
        if "table" in wanted:
            found["table"] = _to_rows(site, by_a * a + by_b * b) * on_cos
        if "phase" in wanted:
            found["phase"] = _to_rows(site, by_b * a - by_a * b) * on_sin
    return found


def _push(site: Site, tangents: Arrays, zero: Tensor) -> Iterator[Tensor]:
    def joined(first: Tensor, second: Tensor) -> Tensor:
        rest = first.new_zeros(()).expand(site.problem.shape)
        return channels.join(torch, first, second, rest, _rotary(site), site.problem)

    if tangents.source is not None:
        yield site.run(site.request.having(source=tangents.source))
    if tangents.positions is not None:
        moved = positions.moved(site, tangents.positions, wide(zero.dtype))
        angles = moved @ positions.rates(site, zero.device).to(moved.dtype)
        yield joined(*(_slopes(site) * angles).chunk(2, dim=-1))
    for field, factor in zip(("table", "phase"), _factors(site), strict=True):
        if (tangent := getattr(tangents, field)) is not None:
            a, b = _pairs(site, site.request.arrays.source)
            change = tokens.rows(site.problem, site.request, tangent).to(a.dtype) * factor
            yield (
                joined(a * change, b * change)
                if field == "table"
                else joined(-b * change, a * change)
            )


_WITH_X = ("source", *positions.WHERE)
RULE = Rule(
    _pull,
    _push,
    {"source": ("table", "phase", *positions.WHERE)}
    | dict.fromkeys(("positions", "table", "phase"), _WITH_X),
)
