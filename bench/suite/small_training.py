"""Benchmark cases for both passes of a call on a few tokens, whose cost is nearly all Python's."""

from __future__ import annotations

from collections.abc import Callable

import fastpe
from fastpe._benchmark.contest import Calls, Contest, Setting, pytorch, values
from fastpe._call.names import Array

from . import peers
from .inputs import random

_ROWS, _SCALE, _RATE = 100, 8.0, 0.1


def _case(
    setting: Setting,
    leaves: list[Array],
    ours: Callable[[], Array],
    theirs: Callable[[], Array],
    exact: Array = None,
) -> Contest:
    """Checks the last leaf's gradient against torch's, or against `exact(gradient)` for dropout."""
    torch, inputs = pytorch(), tuple(each.requires_grad_() for each in leaves)
    result, grad = theirs(), torch.autograd.grad
    results = result if isinstance(result, tuple) else (result,)
    gradients = tuple(random(setting, *each.shape) for each in results)
    calls: Calls = {
        "fastpe": lambda: grad(ours(), inputs, gradients),
        "torch": lambda: grad(theirs(), inputs, gradients),
    }
    torch.manual_seed(0)
    return Contest(
        calls,
        4 * sum(each.nbytes for each in gradients),
        values(exact(*gradients) if exact else calls["torch"]()[-1]),  # type: ignore[index]
        -1,
        unchecked=("torch",) if exact else (),
        restart=lambda: torch.manual_seed(0),
        method="host",
    )


def _dropped(gradient: Array) -> Array:
    """Returns the gradient times the scale and the mask that fastpe would draw next."""
    unencoded = pytorch().zeros(gradient.shape[-2], dtype=bool)
    found = fastpe.reference.add_positional(gradient, mask=unencoded, scale=_SCALE, dropout=_RATE)
    return pytorch().tensor(found)


def _sequence(setting: Setting) -> tuple[Array, Array, int]:
    x = random(setting, *setting.shape)
    return x, peers.table(_ROWS + x.shape[-2], x.shape[-1], x), x.shape[-2]


def scale(setting: Setting) -> Contest:
    x, pe, length = _sequence(setting)
    return _case(
        setting,
        [x],
        lambda: fastpe.add_positional(x, scale=_SCALE),
        lambda: x * _SCALE + pe[:length],
    )


def dropout(setting: Setting) -> Contest:
    (x, pe, length), drop = _sequence(setting), pytorch().nn.functional.dropout
    return _case(
        setting,
        [x],
        lambda: fastpe.add_positional(x, scale=_SCALE, dropout=_RATE),
        lambda: drop(x * _SCALE + pe[:length], _RATE),
        _dropped,
    )


def learned(setting: Setting) -> Contest:
    x, table, length = _sequence(setting)
    return _case(
        setting, [x, table], lambda: fastpe.add_positional(x, table), lambda: x + table[:length]
    )


def embed(setting: Setting) -> Contest:
    torch, (x, pe, length) = pytorch(), _sequence(setting)
    ids, weight = (
        torch.randint(_ROWS, x.shape[:-1], device=x.device),
        random(setting, _ROWS, x.shape[-1]),
    )
    drop, look_up = torch.nn.functional.dropout, torch.nn.functional.embedding
    return _case(
        setting,
        [weight],
        lambda: fastpe.embed(ids, weight, scale=_SCALE, dropout=_RATE),
        lambda: drop(look_up(ids, weight) * _SCALE + pe[:length], _RATE),
        lambda gradient: (
            torch.eye(_ROWS).double()[ids.cpu()].flatten(0, -2).T
            @ _dropped(gradient).flatten(0, -2)
        ),
    )


def _heads(setting: Setting) -> tuple[Array, Array, Array, Array]:
    """Returns q of the setting's shape, k with half as many heads, and their cos and sin."""
    batch, heads, length, width = setting.shape
    q, k = (random(setting, batch, n, length, width) for n in (heads, -(-heads // 2)))
    return q, k, *peers.cos_and_sin(length, width, q)


def rotary(setting: Setting) -> Contest:
    (q, k, cos, sin), rotate = _heads(setting), peers.rotate_half
    return _case(
        setting,
        [q, k],
        lambda: fastpe.apply_rotary_qk(q, k),
        lambda: (rotate(q, cos, sin), rotate(k, cos, sin)),
    )


def rotary_norm(setting: Setting) -> Contest:
    (q, k, cos, sin), rotate, norm = _heads(setting), peers.rotate_half, fastpe.RMSNorm()
    width, rms_norm = q.shape[-1:], pytorch().nn.functional.rms_norm
    of_q, of_k = weights = random(setting, *width), random(setting, *width)
    return _case(
        setting,
        [*weights, q, k],
        lambda: fastpe.apply_rotary_qk(q, k, norm=norm, norm_weight=weights),
        lambda: (
            rotate(rms_norm(q, width, of_q, norm.eps), cos, sin),
            rotate(rms_norm(k, width, of_k, norm.eps), cos, sin),
        ),
    )
