"""How people write these operations by hand. Nothing here is slowed down or uses fastpe."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from fastpe._call.names import Array


def array_table(xp: ModuleType, length: int, width: int, dtype: object) -> Array:
    """Returns the Transformer's sinusoidal table, built with NumPy or CuPy."""
    rates = xp.exp(xp.arange(0, width, 2, dtype=xp.float32) * (-math.log(10000.0) / width))
    angles = xp.arange(length, dtype=xp.float32)[:, None] * rates
    table = xp.empty((length, width), dtype)
    table[:, 0::2], table[:, 1::2] = xp.sin(angles), xp.cos(angles[:, : width // 2])
    return table


def table(length: int, width: int, like: Array) -> Array:
    import torch

    steps = torch.arange(0, width, 2, dtype=torch.float32, device=like.device)
    positions = torch.arange(length, dtype=torch.float32, device=like.device)
    angles = positions[:, None] * torch.exp(steps * (-math.log(10000.0) / width))
    result = like.new_empty(length, width)
    result[:, 0::2], result[:, 1::2] = angles.sin(), angles[:, : width // 2].cos()
    return result


def table_for(x: Array) -> Array:
    return table(x.shape[-2], x.shape[-1], x)


def build_then_add(x: Array) -> Array:
    return x + table_for(x)


def embed(ids: Array, weight: Array, pe: Array, scale: float) -> Array:
    import torch

    return torch.nn.functional.embedding(ids, weight) * scale + pe


def cos_and_sin(length: int, width: int, like: Array) -> tuple[Array, Array]:
    """Returns the two tables that `rotate_half` takes."""
    pe = table(length, width, like)
    return pe[:, 1::2].repeat(1, 2), pe[:, 0::2].repeat(1, 2)


def rotate_half(x: Array, cos: Array, sin: Array) -> Array:
    import torch

    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def gaussian(points: Array, weights: Array) -> Array:
    import torch

    angles = points @ weights.T
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def nerf(points: Array, frequencies: Array) -> Array:
    import torch

    angles = points[..., None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-3)


def _corners(
    points: Array, scale: float, rows: int, hashed: bool, multipliers: Sequence[int]
) -> Any:
    """Returns each corner's row and weight in one level. The points lie along the last axis."""
    import torch

    place = points * scale + 0.5
    floor = place.detach().floor()
    fractions, lowest = place - floor, floor.int()
    for axis, multiplier in enumerate(multipliers):
        factor = multiplier - 2**32 * (multiplier >= 2**31)
        low, t = lowest[axis] * factor, fractions[axis]
        terms, shares = torch.stack([low, low + factor]), torch.stack([1 - t, t])
        if axis == 0:
            index, weights = terms, shares
        else:
            index = (terms[:, None] ^ index if hashed else terms[:, None] + index).flatten(0, 1)
            weights = (shares[:, None] * weights).flatten(0, 1)
    return (index % rows if rows & rows - 1 else index & rows - 1).flatten().long(), weights


def hash_grid(levels: Sequence[Any], points: Array, tables: Sequence[Array]) -> Array:
    """The fastest way that we found, which needs a `(features, rows)` parameter for each level."""
    import torch

    columns, points = [], points.T.contiguous()
    for table, level in zip(tables, levels, strict=True):
        index, weights = _corners(points, *level)
        found = table.gather(1, index.expand(len(table), -1)).view(-1, *weights.shape)
        columns.append((found * weights.to(table.dtype)).sum(1))
    return torch.cat(columns).T


def flat_hash_grid(levels: Sequence[Any], points: Array, params: Sequence[Array]) -> Array:
    """The fastest way for one parameter in tiny-cuda-nn's order: an `index_select` a level."""
    import torch

    columns, points, rows = [], points.T.contiguous(), [level[1] for level in levels]
    for table, level in zip(params[0].view(sum(rows), -1).split(rows), levels, strict=True):
        index, weights = _corners(points, *level)
        found = table.index_select(0, index).view(*weights.shape, -1)
        columns.append((found * weights.to(table.dtype)[..., None]).sum(0))
    return torch.cat(columns, 1)


def harmonics(directions: Array) -> Array:
    import torch

    x, y, z = directions.unbind(-1)
    xx, yy, zz = x * x, y * y, z * z
    columns = [torch.full_like(x, 0.28209479), -0.48860251 * y, 0.48860251 * z, -0.48860251 * x]
    columns += [1.09254843 * x * y, -1.09254843 * y * z, 0.9461747 * zz - 0.31539157]
    columns += [-1.09254843 * x * z, 0.54627422 * (xx - yy), 0.59004359 * y * (yy - 3 * xx)]
    columns += [2.89061144 * x * y * z, 0.4570458 * y * (1 - 5 * zz), 0.37317633 * z * (5 * zz - 3)]
    columns += [0.4570458 * x * (1 - 5 * zz), 1.44530572 * z * (xx - yy)]
    return torch.stack([*columns, 0.59004359 * x * (3 * yy - xx)], -1)


def tutorial_module(pe: Array, dropout: float) -> Array:
    import torch

    class Tutorial(torch.nn.Module):
        pe: Array

        def __init__(self) -> None:
            super().__init__()
            self.dropout = torch.nn.Dropout(dropout)
            self.register_buffer("pe", pe)

        def forward(self, x: Array) -> Array:
            return self.dropout(x + self.pe[: x.size(1)])

    return Tutorial()


def learned_module(weight: Array) -> Array:
    import torch

    class Learned(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight = weight

        def forward(self, x: Array, offset: int) -> Array:
            return x + self.weight[offset : offset + x.size(1)]

    return Learned()
