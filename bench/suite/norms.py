"""Benchmark cases that norm and rotate q and k, as Qwen3 does.

A shape is q's (batch, length, heads, width), and k has half as many heads. Both are rotated as the
transposed views that an attention layer makes.
"""

from __future__ import annotations

import fastpe
from fastpe._benchmark.contest import Calls, Contest, Setting, pytorch, values
from fastpe._call.names import Array

from . import peers
from .inputs import random

_NORM = fastpe.RMSNorm()


def _by_hand(q: Array, k: Array, of_q: Array, of_k: Array, cos: Array, sin: Array) -> list[Array]:
    def normed(x: Array, weight: Array) -> Array:
        wide = x.float()
        return weight * (wide * (wide.square().mean(-1, keepdim=True) + _NORM.eps).rsqrt()).to(
            x.dtype
        )

    return [peers.rotate_half(normed(*each), cos, sin) for each in ((q, of_q), (k, of_k))]


def _inputs_and_calls(setting: Setting, trains: bool = False) -> tuple[list[Array], Calls]:
    """Returns q, k and their weights, and contenders that return the pair of results."""
    batch, length, heads, width = setting.shape
    q, k = (
        random(setting, batch, length, n, width).transpose(1, 2) for n in (heads, -(-heads // 2))
    )
    inputs = [q, k, random(setting, width), random(setting, width)]
    for each in inputs:
        each.requires_grad_(trains)
    weights, everything = tuple(inputs[2:]), [*inputs, *peers.cos_and_sin(length, width, q)]
    fast = pytorch().compile(_by_hand, dynamic=False)
    return inputs, {
        "fastpe": lambda: fastpe.apply_rotary_qk(q, k, norm=_NORM, norm_weight=weights),
        "plain rotary": lambda: fastpe.apply_rotary_qk(q, k),
        "torch": lambda: _by_hand(*everything),
        "torch.compile": lambda: fast(*everything),
    }


def forward(setting: Setting) -> Contest:
    (q, k, _, of_k), calls = _inputs_and_calls(setting)
    if setting.device == "cuda":
        spare = random(setting, q.numel() + k.numel())
        calls["copy"] = spare.clone
    exact = fastpe.reference.apply_rotary(k, norm=_NORM, norm_weight=of_k)
    method = "host" if q.shape[2] == 1 else None
    return Contest(
        calls, 2 * (q.nbytes + k.nbytes), exact, 1, ("plain rotary", "copy"), method=method
    )


def training(setting: Setting) -> Contest:
    inputs, forwards = _inputs_and_calls(setting, trains=True)
    del forwards["plain rotary"]
    gradients, grad = [random(setting, *each.shape) for each in inputs[:2]], pytorch().autograd.grad
    calls: Calls = {
        name: lambda call=call: grad(call(), inputs, gradients)  # type: ignore[misc]
        for name, call in forwards.items()
    }
    bytes_moved = 5 * (inputs[0].nbytes + inputs[1].nbytes)
    return Contest(calls, bytes_moved, values(calls["torch"]()[1]), 1, method="events")
