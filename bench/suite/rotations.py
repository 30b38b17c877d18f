"""Benchmark cases for large rotations. A shape is (batch, heads, length, width)."""

from __future__ import annotations

import numpy as np

import fastpe
from fastpe._benchmark.contest import Contest, Setting, pytorch
from fastpe._call.names import Array

from . import peers
from .inputs import compiled, last_tokens, random
from .sequences import onnxruntime


def _rotation(setting: Setting, x: Array) -> Contest:
    (checked, first), spare = last_tokens(x.shape), pytorch().empty_like(x)
    cos, sin = peers.cos_and_sin(x.shape[-2], x.shape[-1], x)
    out = x.new_empty(x.shape) if setting.out else None
    # The copy keeps x's strides, so it moves one run of memory whatever they are.
    calls = {"fastpe": lambda: fastpe.apply_rotary(x, out=out), "copy": lambda: spare.copy_(x)}
    if not setting.out:
        calls["clone"] = x.clone
        calls["torch"] = lambda: peers.rotate_half(x, cos, sin)
        calls["torch.compile"] = compiled(peers.rotate_half, x, cos, sin)
    if x.is_contiguous():
        halves = (each[:, : x.shape[-1] // 2].expand(len(x), -1, -1) for each in (cos, sin))
        calls |= onnxruntime(setting, "RotaryEmbedding", x, *halves)
    exact = fastpe.reference.apply_rotary(x[checked], offset=first)
    return Contest(calls, 2 * x.nbytes, exact, checked)


def rotary(setting: Setting) -> Contest:
    return _rotation(setting, random(setting, *setting.shape))


def rotary_transposed(setting: Setting) -> Contest:
    """The shape is (batch, length, heads, width), as a projection leaves it."""
    return _rotation(setting, random(setting, *setting.shape).transpose(1, 2))


def _against_plain_rotary(setting: Setting, rotary: fastpe.Rotary, **where: Array) -> Contest:
    x, (checked, first) = random(setting, *setting.shape), last_tokens(setting.shape)
    out = x.new_empty(x.shape) if setting.out else None
    calls = {
        "fastpe": lambda: fastpe.apply_rotary(x, rotary, **where, out=out),
        "plain rotary": lambda: fastpe.apply_rotary(x, out=out),
    }
    last = {name: each[first:] for name, each in where.items()}
    exact = fastpe.reference.apply_rotary(x[checked], rotary, **last)
    return Contest(calls, 2 * x.nbytes, exact, checked, ("plain rotary",))


def rotary_axes(setting: Setting) -> Contest:
    """Builds a case for interleaved M-RoPE, on video frames of 24 by 40 patches."""
    *_, length, width = setting.shape
    cells = np.stack(np.unravel_index(np.arange(length), (length, 24, 40)), axis=-1)
    rotary = fastpe.Rotary(axes=[k % 3 for k in range(width // 2)])
    coordinates = pytorch().from_numpy(cells).to(setting.device)
    return _against_plain_rotary(setting, rotary, coordinates=coordinates)


def rotary_given(setting: Setting) -> Contest:
    """Builds a case in which the caller supplies cos and sin."""
    *_, length, width = setting.shape
    cos, sin = (random(setting, length, width // 2) for _ in range(2))
    return _against_plain_rotary(setting, fastpe.Rotary(dim=width), cos=cos, sin=sin)


def rotary_channels(setting: Setting) -> Contest:
    """Builds a case whose cos and sin have a column for each channel, as a model's do."""
    cos, sin = (random(setting, *setting.shape[-2:]) for _ in range(2))
    return _against_plain_rotary(setting, fastpe.Rotary(), cos=cos, sin=sin)


def rotary_strided(setting: Setting) -> Contest:
    """Builds a case whose cos and sin alternate in memory, as the parts of a complex table do."""
    both = random(setting, *setting.shape[-2:])
    rotary = fastpe.Rotary(dim=setting.shape[-1])
    return _against_plain_rotary(setting, rotary, cos=both[:, ::2], sin=both[:, 1::2])
