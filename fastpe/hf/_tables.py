"""Exact cos and sin in the form of a rotary module's, and the check that they may replace its own.

A model multiplies its positions by its frequencies in float32, and a cast to 16 bits rounds the
frequencies too. `checked` finds out if a module's results are those roundings of the expected
`Rotary`, and if so returns exact ones in their place:

    cos, sin = rotary_emb(x, position_ids)  # These are ordinary tensors, with exact values.
    rotary_emb.inv_freq /= 4
    cos, sin = rotary_emb(x, position_ids)  # The check fails, so these are the module's own.

The check reads only the positions and the results, so it notices every change, however it was
made. It runs on the device, and the host does not wait for it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._call import scalings
from .._plan.frequencies import radians
from .._torch.state import PLAIN_TYPES, needs_gradient, watched
from ..encodings import Rotary
from ..rotation import apply_rotary
from ._forms import unpacked

#: The relative error that float32 arithmetic may give a model's angles.
_PRECISION = 2.0**-19


class Expected(NamedTuple):
    """A rotation of a fixed length, and the numbers with which a model may compute it."""

    rotary: Rotary
    #: Each row has the frequency of each pair: in float32, or after a cast to a 16-bit type.
    rates: tuple[tuple[float, ...], ...]
    amplitude: float


class Angles(NamedTuple):
    """How a rotary module's tables follow from its positions.

    Pickled models hold this tuple and `Expected`, so their fields must keep their order.
    """

    #: It has the layout "halves" and no `first` or `blocks`, whatever the model does with pairs.
    rotary: Rotary
    #: There is one for most scalings, and one each for longrope's short and long inputs.
    expected: tuple[Expected, ...]
    #: The pair whose angle each column of a table has.
    columns: tuple[int, ...]
    sin_first: bool
    #: The axes of the positions, where b is the batch, s the sequence and n a token's coordinates.
    order: str
    #: The number of coordinates that a token has.
    axis_count: int


def expected_of(rotary: Rotary) -> Expected:
    assert rotary.dim is not None
    exact = rotary.frequencies or radians(rotary.base, rotary.scaling, rotary.dim)
    rates = torch.tensor(exact, dtype=torch.float32, device="cpu")
    # The model's float32 value may lie on the other side of a 16-bit rounding boundary from ours.
    rows = [rates] + [
        (rates * (1 + error)).to(dtype)
        for dtype in (torch.bfloat16, torch.float16)
        for error in (-_PRECISION / 2, _PRECISION / 2)
    ]
    amplitude = rotary.amplitude * scalings.amplitude(rotary.scaling)
    return Expected(rotary, tuple(dict.fromkeys(tuple(row.tolist()) for row in rows)), amplitude)


def is_dynamic(rotary: Rotary) -> bool:
    return rotary.scaling is not None and rotary.scaling["rope_type"] == "dynamic"


def expected_now(angles: Angles, module: nn.Module, layer_type: str | None) -> Sequence[Expected]:
    """Returns the rotations that the module may have used in the call that it has just made."""
    if is_dynamic(angles.rotary):
        # Dynamic NTK scaling keeps the frequencies of the longest input so far.
        usual = getattr(module, "max_seq_len_cached", 0)
        length = int(getattr(module, f"{layer_type}_max_seq_len_cached", usual))
        if length > (scalings.trained_length(angles.rotary.scaling) or 0):
            return [expected_of(angles.rotary.at_length(length))]
    return angles.expected


def _constants(
    angles: Angles, expected: Expected, dtype: torch.dtype, device: torch.device
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Returns the tensors that `explains` needs, and those that `exact` needs.

    The first are each column's rates and coordinate, and each table's shift of the cosine. The
    others are a row that a rotation turns into cosines and sines, and where each table is in it.
    """
    columns, pairs = angles.columns, len(expected.rates[0])
    rates = [[[[row[pair] for pair in columns]]] for row in expected.rates]
    axes = [expected.rotary.axes[pair] if expected.rotary.axes else 0 for pair in columns]
    shifts, places = [[0.0], [math.pi / 2]], [columns, [pair + pairs for pair in columns]]
    step, new = -1 if angles.sin_first else 1, functools.partial(torch.tensor, device=device)
    return (
        (new(rates, dtype=torch.float32), new(axes), new(shifts[::step], dtype=torch.float32)),
        (new([1.0] * pairs + [0.0] * pairs, dtype=dtype), *map(new, places[::step])),
    )


#: A tracer's tensors must not outlive it, so they are never kept here.
_remembered = functools.lru_cache(maxsize=64)(_constants)


def is_ordinary(value: Any) -> bool:
    """Returns whether the value is a tensor that has axes, needs no gradient and is no subclass."""
    if not isinstance(value, Tensor) or value.ndim == 0 or value.is_nested or needs_gradient(value):
        return False
    return torch.compiler.is_compiling() or type(value) in PLAIN_TYPES


def by_token(angles: Angles, positions: Tensor, count: int) -> Tensor:
    """Returns the positions as `(tokens, count)`."""
    if count > 1 and angles.order[0] == "n":
        positions = positions.movedim(0, -1)
    return positions.reshape(-1, count)


def coordinates(angles: Angles, positions: Tensor, tables: Sequence[Any]) -> Tensor | None:
    """Returns the positions as `(tokens, coordinates)`, or None if they do not fit the tables."""
    if len(tables) != 2 or not all(map(is_ordinary, (positions, *tables))):
        return None
    cos, sin = tables
    if cos.shape != sin.shape or cos.dtype != sin.dtype or not cos.is_floating_point():
        return None
    if cos.shape[-1] != len(angles.columns):
        return None
    tokens = cos.numel() // cos.shape[-1]
    count = 1 if positions.numel() == tokens else angles.axis_count
    if positions.numel() != tokens * count:
        return None
    return by_token(angles, positions, count).to(cos.device)


def explains(angles: Angles, expected: Expected, where: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """Returns a 0-d tensor that says whether the tables are a rounding of the expected ones."""
    constants = _constants if watched() else _remembered
    rates, axes, shifts = constants(angles, expected, tables[0].dtype, where.device)[0]
    phases = (where if where.shape[1] == 1 else where[:, axes])[:, None].float() * rates
    # Under autocast, `stack` refuses tables of the other 16-bit type.
    own = torch.stack([each.float() for each in tables], -2).reshape(-1, 2, len(angles.columns))
    errors = torch.add(own, (phases - shifts).cos_(), alpha=-expected.amplitude)
    size = abs(expected.amplitude)
    rounding = size * (torch.finfo(tables[0].dtype).eps + _PRECISION)
    excess = torch.add(errors.abs_().amin(0), phases[0].abs(), alpha=-size * _PRECISION)
    return (excess <= rounding).all()


def fitting(
    angles: Angles, candidates: Sequence[Expected], positions: Tensor, output: object
) -> tuple[Expected, ...]:
    """Returns the candidates of whose tables a rotary module's output is a rounding."""
    where = coordinates(angles, positions, tables := tables_in(output))
    return tuple(e for e in candidates if where is not None and explains(angles, e, where, tables))


def exact(
    angles: Angles, expected: Expected, where: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> list[Tensor]:
    """Returns the two exact tables in the module's order, with this shape of the tokens."""
    constants = _constants if watched() else _remembered
    unit, *indices = constants(angles, expected, dtype, where.device)[1]
    unit = unit.expand(where.shape[0], -1)
    if where.is_floating_point():
        where = where.to(torch.promote_types(where.dtype, torch.float32))
    if where.shape[1] == 1:
        turned = apply_rotary(unit, expected.rotary, positions=where.view(-1))
    else:
        turned = apply_rotary(unit, expected.rotary, coordinates=where)
    turned = turned.view(*shape, unit.shape[1])
    return [turned.gather(-1, each.expand(*shape, -1)) for each in indices]


def tables_in(output: object) -> Sequence[Any]:
    """Returns the two tables in a rotary module's output, which is a pair or one complex tensor."""
    return unpacked([output])[1]


def packed(packing: Any, tables: Sequence[Tensor]) -> Any:
    """Returns the two tables as a rotary module's output of this type."""
    return torch.complex(*tables) if issubclass(packing, Tensor) else packing(tables)


def checked(
    angles: Angles, module: nn.Module, layer_type: str | None, positions: Tensor, output: Any
) -> Any:
    """Returns the module's output, with exact values if its own are a rounding of those."""
    if torch.compiler.is_dynamo_compiling() and is_dynamic(angles.rotary):
        # Each length has frequencies of its own, and would be compiled anew.
        return torch.compiler.disable(checked)(angles, module, layer_type, positions, output)
    tables = own = tables_in(output)
    if (where := coordinates(angles, positions, own)) is None:
        return output
    for expected in expected_now(angles, module, layer_type):
        holds = explains(angles, expected, where, own)
        ours = exact(angles, expected, where, own[0].shape[:-1], own[0].dtype)
        tables = [torch.where(holds, ours[k], tables[k]) for k in range(2)]
    return packed(type(output), tables)
