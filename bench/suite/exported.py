"""Benchmark cases for files that were exported to ONNX, and run in onnxruntime.

The peer, "onnxruntime", is the hand-written code, exported in the same way. The length is dynamic.
It has a declared maximum, except in the "unbounded" case, and the peer's table has that many rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

import fastpe
from fastpe._benchmark.contest import CHECKED_TOKENS, Contest, Setting, installed, pytorch
from fastpe._call.names import Array

from . import onnx_peers, peers
from .features import gaussian_inputs
from .inputs import random

_Function = Callable[[Array], Array]


def _longest(setting: Setting) -> int:
    """Returns the maximum length, which is the tutorial's unless the shape needs more."""
    return max(5000, setting.shape[-2])


def _case(
    setting: Setting, x: Array, ours: _Function, by_hand: _Function, longest: int | None
) -> Contest:
    if not (installed("onnxruntime") and installed("onnxscript")):
        raise ModuleNotFoundError("this benchmark needs ONNX: pip install onnxruntime onnxscript")
    if (setting.device, setting.dtype, setting.out) != ("cpu", "float32", False):
        raise ValueError(f"{setting.operation} runs only on the CPU, in float32 and without out=")
    calls = {
        "fastpe": onnx_peers.exported(ours, x, longest),
        "onnxruntime": onnx_peers.exported(by_hand, x, longest),
    }
    checked, exact = (..., slice(-CHECKED_TOKENS, None), slice(None)), ours(x.double())
    return Contest(calls, x.nbytes + exact.nbytes // 2, exact[checked].numpy().copy(), checked)


def _add(setting: Setting, longest: int | None) -> Contest:
    x = random(setting, *setting.shape)
    pe = peers.table(_longest(setting), x.shape[-1], x)
    return _case(setting, x, fastpe.add_positional, lambda x: x + pe[: x.shape[-2]], longest)


def add(setting: Setting) -> Contest:
    return _add(setting, _longest(setting))


def add_unbounded(setting: Setting) -> Contest:
    return _add(setting, None)


def rotary(setting: Setting) -> Contest:
    x = random(setting, *setting.shape)
    cos, sin = peers.cos_and_sin(_longest(setting), x.shape[-1], x)

    def by_hand(x: Array) -> Array:
        return peers.rotate_half(x, cos[: x.shape[-2]], sin[: x.shape[-2]])

    return _case(setting, x, fastpe.apply_rotary, by_hand, _longest(setting))


def gaussian(setting: Setting) -> Contest:
    points, weights, ours, _, by_hand, _ = gaussian_inputs(setting)
    weights = weights.float()
    return _case(setting, points, lambda x: ours(x, weights), lambda x: by_hand(x, weights), None)


def nerf(setting: Setting) -> Contest:
    count, in_dim, levels = setting.shape
    rates = pytorch().tensor(math.pi * 2.0 ** np.arange(levels)).float()
    functions = lambda x: fastpe.nerf_features(x, levels), lambda x: peers.nerf(x, rates)
    return _case(setting, random(setting, count, in_dim), *functions, None)
