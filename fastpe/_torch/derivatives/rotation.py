"""The derivatives of a rotation. That of x is the same kernel turning the other way."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ..._call.request import Arrays
from ...encodings import Rotary
from . import positions
from .site import Rule, Site, wide


def _quarter_turned(site: Site) -> tuple[Tensor, Tensor]:
    """The result's derivative with respect to each channel's angle, and that angle's rate."""
    x, width, options = site.request.arrays.source, site.problem.encoded, site.request.options
    rates = positions.rates(site, x.device)[0, : width // 2] * (-1 if options.backwards else 1)
    turned = site.run(site.request.having(source=x.to(wide(x.dtype))))[..., :width]
    assert isinstance(options.encoding, Rotary)
    if options.encoding.layout == "halves":
        first, second = turned.chunk(2, dim=-1)
        return torch.cat([-second, first], dim=-1), rates.repeat(2)
    pairs = torch.stack([-turned[..., 1::2], turned[..., ::2]], dim=-1)
    return pairs.reshape(turned.shape), rates.repeat_interleave(2)


def _pull(site: Site, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    request, found = site.request, {}
    if "source" in wanted:
        undone = request.having(source=gradient, backwards=not request.options.backwards)
        found["source"] = site.run(undone)
    if "positions" in wanted:
        rotated = gradient.narrow(-1, 0, site.problem.encoded).to(wide(gradient.dtype))
        slope, rates = _quarter_turned(site)
        found["positions"] = positions.pull(site, rotated, slope, rates[None])
    return found


def _push(site: Site, tangents: Arrays, zero: Tensor) -> Iterator[Tensor]:
    if tangents.source is not None:
        yield site.run(site.request.having(source=tangents.source))
    if tangents.positions is not None:
        moved = positions.moved(site, tangents.positions, wide(zero.dtype))
        slope, rates = _quarter_turned(site)
        turned = slope * (moved * rates.to(moved.dtype))
        yield torch.nn.functional.pad(turned, (0, site.problem.copied))


RULE = Rule(_pull, _push, {"source": positions.WHERE, "positions": ("source", *positions.WHERE)})
