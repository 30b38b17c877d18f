"""Our apply function, which takes the arguments of the model's own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._call.shapes import follows_length
from ..rotary import apply_rotary, apply_rotary_qk
from . import _functions, _probe
from ._functions import Function, Parameters
from ._stand_ins import Table, Way, real


def _fits(x: Tensor, way: Way, order: str, where: Tensor) -> bool:
    """Whether it has just those tokens, and a width that the probe speaks for."""
    shape, tokens, dim = x.shape, where.shape, way.match.rotary.dim or 0
    if len(shape) != len(order) + 1 or shape[order.index("s")] != tokens[-2]:
        return False
    if len(tokens) > 2 and (
        len(tokens) != len(order) or (tokens[0] != 1 and tokens[0] != shape[0])
    ):
        return False
    return shape[-1] == dim or (way.match.partial and shape[-1] > dim)


def _angles(way: Way, order: str, tables: list[Table], names: Parameters) -> dict[str, Any] | None:
    """As keywords of `apply_rotary`."""
    match, where = way.match, tables[0]._where
    if match.columns:
        cos, sin = _probe.cos_and_sin(names.tables, real(tables))
        return {
            "cos": _probe.per_token(cos, match, order),
            "sin": _probe.per_token(sin, match, order),
        }
    for name, table in zip(names.tables, tables):  # noqa: B905 (dynamo)
        if table._negated and (name != "sin" or follows_length(match.rotary)):
            return None
        where = -where if table._negated else where
    if where.shape[-1] == 1:
        return {"positions": where[..., 0]}
    return {"coordinates": where} if match.rotary.axes else None


def _fused(key: str, names: Parameters, given: dict[str, Any]) -> Any:
    """None if the probe does not speak for this call."""
    tables: list[Any] = [given.get(name) for name in names.tables]
    first = tables[0]
    if not isinstance(first, Table) or (way := first._call.ways.by_function.get(key)) is None:
        return None
    for index, each in enumerate(tables):
        if not isinstance(each, Table) or each._call is not first._call or each._index != index:
            return None
        if len(each._steps) != len(first._steps):
            return None
    order, rotary = way.match.arrangement.inputs, way.match.rotary
    if given.get("unsqueeze_dim", order.index("h")) != order.index("h"):
        if not (way.match.movable_heads and given["unsqueeze_dim"] == 2):
            return None
        order = "bsh"
    inputs = [given[name] for name in names.inputs if given.get(name) is not None]
    if len(inputs) < len(names.inputs) or not all(
        _fits(x, way, order, first._where) for x in inputs
    ):
        return None
    if (angles := _angles(way, order, tables, names)) is None:
        return None

    if way.always_widens or (way.widens and first._call.x.dtype != inputs[0].dtype):
        wide = torch.float32 if way.always_widens else first._call.x.dtype
        inputs = [x.to(torch.promote_types(x.dtype, wide)) for x in inputs]
    function: Function = apply_rotary_qk if len(inputs) == 2 else apply_rotary
    found = function(*inputs, rotary, seq_axis=order.index("s"), **angles)
    if not way.match.unzips:
        return found
    return (_unzipped(found[0]), _unzipped(found[1])) if len(inputs) == 2 else _unzipped(found)


def _unzipped(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


def in_place_of(name: str, original: Function) -> Function:
    key, names = _functions.key(name, original), _functions.parameters(original)
    order = (*names.inputs, *names.tables, *names.others)

    def apply(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(order, args)), **kwargs}  # noqa: B905 (dynamo)
        found = _fused(key, names, given) if names.tables else None
        if found is not None:
            return found
        return original(*real(args), **{name: real(each) for name, each in kwargs.items()})

    return apply
