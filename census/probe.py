"""A numerical check that a `Rotary` does what a rotary module and an apply function do together.

A config does not say how a model pairs its channels or orders its axes. So the model's code runs on
a few random tokens, and the result is compared with `fastpe.reference`. Each usual order of axes is
tried until one agrees:

    find(llama.rotary_emb, None, apply_rotary_pos_emb, Rotary(10000.0, dim=64))  # A Rotary or None.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fastpe import Rotary, reference
from fastpe.hf import _angles
from fastpe.hf._functions import Function, signature_of

_HEADS, _SPARE_CHANNELS = 11, 6
#: The relative error of a model's angles.
_PRECISION = 2.0**-20


class _Call(NamedTuple):
    """A way of calling the model's code.

    Each letter of an order is an axis: b is the batch, h the heads, s the sequence, and n the
    coordinates of a token. The inputs have a last axis of channels too.
    """

    positions: str
    inputs: str
    #: Whether the result has the first channels of all pairs, and then the second, as in DeepSeek.
    deinterleaves: bool
    #: The number of channels that the inputs have beyond the rotated ones.
    spare: int = 0


_ONE_AXIS = [("bs", "bhs"), ("bs", "bsh")]
_SEVERAL_AXES = [*itertools.product(("nbs", "bsn"), ("bhs", "bsh"))]
_SEVERAL_AXES += [("sn", each) for each in ("sh", "bhs", "bsh")]


def _arranged(array: np.ndarray, order: str) -> np.ndarray:
    """Reorders a `(B, H, S, D)` array. If `order` has no batch, only the first row is kept."""
    return {"bhs": array, "bsh": array.swapaxes(1, 2), "sh": array[0].swapaxes(0, 1)}[order]


def _deinterleaved(x: np.ndarray) -> np.ndarray:
    return np.concatenate([x[..., ::2], x[..., 1::2]], axis=-1)


def _agrees(
    module: nn.Module,
    layer_type: str | None,
    function: Function,
    rotary: Rotary,
    call: _Call,
    limit: int,
) -> bool:
    """Returns whether the model's rotation equals the reference at positions below `limit`."""
    where = _angles.coordinates(max(rotary.axes or [0]) + 1, limit)
    if "b" not in call.positions:
        where[:] = where[0]
    batch, tokens, _ = where.shape
    shape = (batch, _HEADS, tokens, rotary.dim + call.spare)
    x = np.random.default_rng(1).uniform(-1, 1, shape).astype("f4")
    positions, names = _angles.arranged(where, call.positions), signature_of(function)
    given = torch.from_numpy(_arranged(x, call.inputs).copy())
    more = {each.name: positions for each in names.others if each.default is each.empty}
    try:
        _, tables = _angles.run(module, positions, layer_type)
        tables = tables if isinstance(tables, tuple) else (tables,)
        results = function(*[given.clone() for _ in names.inputs], *tables, **more)
    except Exception:  # Whatever the model's code raises, it cannot be called in this way.
        return False
    name, at = ("coordinates", where) if rotary.axes else ("positions", where[..., 0])
    ours, nearby = (
        reference.apply_rotary(x, rotary.at_length(limit), **{name: at * factor})
        for factor in (1, 1 + _PRECISION)
    )
    # The model's angles are rounded, so allow for what an error of that size does to the result.
    allowed = 2e-5 + _PRECISION + 2 * abs(nearby - ours).max(axis=1, keepdims=True)
    if call.deinterleaves:
        ours, allowed = _deinterleaved(ours), _deinterleaved(allowed)
    ours, allowed = _arranged(ours, call.inputs), _arranged(allowed, call.inputs)
    return all(
        each.shape == given.shape and (abs(each.detach().numpy() - ours) <= allowed).all()
        for each in (results if isinstance(results, tuple) else (results,))
    )


def find(
    module: nn.Module, layer_type: str | None, function: Function, rotary: Rotary
) -> Rotary | None:
    """Returns `rotary` if the module and the function compute it, and otherwise None.

    If the function accepts heads that are wider than the rotation, the result's `first` says where
    in them the rotation lies.
    """

    def holds(rotary: Rotary, call: _Call) -> bool:
        limits = _angles.position_limits(module, rotary)
        return all(_agrees(module, layer_type, function, rotary, call, each) for each in limits)

    orders = _SEVERAL_AXES if max(rotary.axes or [0]) else _ONE_AXIS
    choices = (False, True) if rotary.layout == "interleaved" else (False,)
    for order, deinterleaves in itertools.product(orders, choices):
        if holds(rotary, call := _Call(*order, deinterleaves)):
            placed = (dataclasses.replace(rotary, first=first) for first in (0, -rotary.dim))
            wider = call._replace(spare=_SPARE_CHANNELS)
            return next((each for each in placed if holds(each, wider)), rotary)
    return None
