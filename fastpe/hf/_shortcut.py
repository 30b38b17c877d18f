"""Knowing what a rotary module's `forward` would return, so that it need not run.

While all that `forward` reads keeps its value, the tables follow from the positions:

    take(memo, angles, None, rotary_emb, x, position_ids)  # This returns the exact cos and sin.
    rotary_emb.inv_freq.data /= 4
    take(memo, angles, None, rotary_emb, x, position_ids)  # This returns None: `forward` must run.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _angles, _tables
from ._reads import Memo
from ._tables import Angles, Expected

#: A few positions cannot show all that unknown code may do, so only code of these is ever skipped.
LIBRARIES = ("transformers.", "diffusers.")


class _Output(NamedTuple):
    """What `forward` returns for one kind of call."""

    expected: Expected
    dtype: torch.dtype
    #: The axis of the positions that each axis of a table's tokens follows, or None for size 1.
    axes: tuple[int | None, ...]
    #: The type of the output, which is that of a pair, or `Tensor` for one complex table.
    packing: type


def _probe(
    forward: FunctionType, module: Any, angles: Angles, kind: tuple[Any, ...]
) -> _Output | None:
    layer_type, of_x, of_positions, _ = kind

    def run(positions: Tensor, of_x: torch.dtype, autocast: bool = False) -> Any:
        x, count = torch.zeros((), dtype=of_x), forward.__code__.co_argcount - 1
        with torch.autocast("cpu", enabled=autocast):
            return forward(module, *_angles.arguments(count, x, positions, layer_type))

    near, far = (
        _angles.arranged(_angles.coordinates(angles.axis_count, limit), angles.order)
        for limit in (64, 2**30)
    )
    fitting = angles.expected
    for positions, autocast in ((near, False), (far, True), (near / -4, False)):
        output = run(positions, torch.float32, autocast)
        fitting = _tables.fitting(angles, fitting, positions, output)
        # If the tables are narrow, autocast or a cast has decided their dtype, where x should.
        if not fitting or _tables.tables_in(output)[0].dtype.itemsize < 4:
            return None
    table = _tables.tables_in(run(near.to(of_positions), of_x))[0]
    # The sizes of the test positions' axes of tokens differ, so a size tells its axis.
    sizes = {size: k for k, size in enumerate(near.shape) if angles.order[k] != "n"}
    axes = tuple(None if size == 1 else sizes[size] for size in table.shape[:-1])
    return _Output(fitting[0], table.dtype, axes, type(output))


def find(memo: Memo, angles: Angles, module: nn.Module, *kind: object) -> _Output | None:
    """Returns what `forward` gives for a layer type and for the dtypes of x and the positions."""
    kind = (*kind, torch.get_default_dtype())
    return memo.get(module, kind, _probe, angles, kind)


def take(
    memo: Memo, angles: Angles, layer_type: str | None, module: nn.Module, x: Any, positions: Any
) -> Any:
    """Returns the module's output with exact angles, or None if `forward` has to run.

    If `forward` takes only positions, as Flux's does, they also stand for x.
    """
    is_usual = _tables.is_ordinary(positions) and isinstance(x, Tensor)
    if not is_usual or positions.ndim != len(angles.order) or positions.device != x.device:
        return None
    if angles.axis_count > 1 and positions.shape[angles.order.index("n")] != angles.axis_count:
        return None
    if (found := find(memo, angles, module, layer_type, x.dtype, positions.dtype)) is None:
        return None
    shape = [1 if axis is None else positions.shape[axis] for axis in found.axes]
    where = _tables.by_token(angles, positions, angles.axis_count)
    tables = _tables.exact(angles, found.expected, where, shape, found.dtype)
    return _tables.packed(found.packing, tables)
