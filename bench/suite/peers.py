"""How people write these operations by hand. Nothing here is slowed down or uses fastpe."""

from __future__ import annotations

import math
from types import ModuleType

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
