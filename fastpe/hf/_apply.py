"""The function that a patched attention layer calls instead of the model's own apply function.

It takes the same arguments. When its cos and sin are proxies, and the call has a form that the
probe has checked, it rotates with fastpe's kernel. Otherwise it turns the proxies into tensors and
calls the model's own function, so an unexpected call still gets the model's own result.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._call.shapes import follows_length
from ..rotary import apply_rotary, apply_rotary_qk
from . import _functions, _probe
from ._functions import ApplySignature, Function
from ._proxies import Replacement, TableProxy, materialize


def _fits(x: Tensor, replacement: Replacement, order: str, where: Tensor) -> bool:
    """Returns whether x has one token for each position, and a width that the probe has checked.

    `order` names the axes of x before its channels, such as "bhs". `where` holds the coordinates of
    each token on its last axis.
    """
    shape, tokens, dim = x.shape, where.shape, replacement.match.rotary.dim or 0
    if len(shape) != len(order) + 1 or shape[order.index("s")] != tokens[-2]:
        return False
    if len(tokens) > 2 and (
        len(tokens) != len(order) or (tokens[0] != 1 and tokens[0] != shape[0])
    ):
        return False
    return shape[-1] == dim or (replacement.match.partial and shape[-1] > dim)


def _angle_arguments(
    replacement: Replacement, order: str, tables: list[TableProxy], signature: ApplySignature
) -> dict[str, Any] | None:
    """Returns the keyword arguments that give `apply_rotary` its angles, or None if it cannot.

    They are the positions or the coordinates, unless the probe could only match the model's own cos
    and sin. A negated sin reverses the rotation, which negated positions do too. That does not work
    for a negated cos, nor for a scaling that depends on the largest position.
    """
    match, where = replacement.match, tables[0]._coordinates
    if match.columns:
        cos, sin = _probe.cos_and_sin(signature.tables, materialize(tables))
        return {
            "cos": _probe.per_token(cos, match, order),
            "sin": _probe.per_token(sin, match, order),
        }
    for name, table in zip(signature.tables, tables):  # noqa: B905 (dynamo)
        if table._negated and (name != "sin" or follows_length(match.rotary)):
            return None
        where = -where if table._negated else where
    if where.shape[-1] == 1:
        return {"positions": where[..., 0]}
    return {"coordinates": where} if match.rotary.axes else None


def _fused(key: str, signature: ApplySignature, given: dict[str, Any]) -> Any:
    """Rotates with fastpe's kernel, or returns None if the probe has not checked such a call.

    `key` identifies the model's apply function, and `given` holds its arguments by name.
    """
    tables: list[Any] = [given.get(name) for name in signature.tables]
    first = tables[0]
    if not isinstance(first, TableProxy):
        return None
    if (replacement := first._call.replacements.by_function.get(key)) is None:
        return None
    # The tables must come from one call of the rotary module, in the order that it returned them,
    # and have been moved or indexed equally often.
    for index, each in enumerate(tables):
        if (
            not isinstance(each, TableProxy)
            or each._call is not first._call
            or each._index != index
        ):
            return None
        if len(each._steps) != len(first._steps):
            return None
    order, rotary = replacement.match.arrangement.inputs, replacement.match.rotary
    if given.get("unsqueeze_dim", order.index("h")) != order.index("h"):
        if not (replacement.match.movable_heads and given["unsqueeze_dim"] == 2):
            return None
        order = "bsh"
    inputs = [given[name] for name in signature.inputs if given.get(name) is not None]
    if len(inputs) < len(signature.inputs) or not all(
        _fits(x, replacement, order, first._coordinates) for x in inputs
    ):
        return None
    if (angles := _angle_arguments(replacement, order, tables, signature)) is None:
        return None

    # Return float32 wherever the model's own function would, so that the key-value cache keeps its
    # dtype.
    if replacement.always_widens or (replacement.widens and first._call.x.dtype != inputs[0].dtype):
        wide = torch.float32 if replacement.always_widens else first._call.x.dtype
        inputs = [x.to(torch.promote_types(x.dtype, wide)) for x in inputs]
    function: Function = apply_rotary_qk if len(inputs) == 2 else apply_rotary
    found = function(*inputs, rotary, seq_axis=order.index("s"), **angles)
    if not replacement.match.deinterleaves:
        return found
    if len(inputs) == 2:
        return _deinterleaved(found[0]), _deinterleaved(found[1])
    return _deinterleaved(found)


def _deinterleaved(x: Tensor) -> Tensor:
    """Reorders the channels from `a0 b0 a1 b1 ...` to `a0 a1 ... b0 b1 ...`."""
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


def in_place_of(name: str, original: Function) -> Function:
    """Returns our substitute for `original`, which the model calls by the global name `name`."""
    key, signature = _functions.key(name, original), _functions.signature_of(original)
    order = (*signature.inputs, *signature.tables, *signature.others)

    def apply(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(order, args)), **kwargs}  # noqa: B905 (dynamo)
        found = _fused(key, signature, given) if signature.tables else None
        if found is not None:
            return found
        return original(
            *materialize(args), **{name: materialize(each) for name, each in kwargs.items()}
        )

    return apply
