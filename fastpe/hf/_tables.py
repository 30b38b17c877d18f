"""Giving a rotary module's cos and sin exact angles, in each call in which that is all it changes.

A model multiplies its positions by its frequencies in float32, and a cast to 16 bits rounds the
frequencies too. The patched module still runs its own code. A forward hook then checks that the
results are those roundings of the expected `Rotary`, and if so returns exact ones in their place:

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
from ..rotary import apply_rotary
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
    #: Whether a token's coordinates lie along the first axis of the positions, and not the last.
    coordinates_first: bool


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


def _is_dynamic(rotary: Rotary) -> bool:
    return rotary.scaling is not None and rotary.scaling["rope_type"] == "dynamic"


def expected_now(angles: Angles, module: nn.Module, layer_type: str | None) -> Sequence[Expected]:
    """Returns the rotations that the module may have used in the call that it has just made."""
    if _is_dynamic(angles.rotary):
        # Dynamic NTK scaling keeps the frequencies of the longest input so far.
        usual = getattr(module, "max_seq_len_cached", 0)
        length = int(getattr(module, f"{layer_type}_max_seq_len_cached", usual))
        if length > (scalings.trained_length(angles.rotary.scaling) or 0):
            return [expected_of(angles.rotary.at_length(length))]
    return angles.expected


class _Constants(NamedTuple):
    #: The expected rates by column, with the shape `(rows, 1, 1, columns)`.
    rates: Tensor
    #: What to subtract from an angle for its cosine to give each of the two tables.
    shifts: Tensor
    #: The coordinate and the pair of each column.
    axes: Tensor
    columns: Tensor
    #: The channels that a rotation turns into the cos of each pair, and then the sin of each.
    unit: Tensor


def _made(
    expected: Expected, columns: tuple[int, ...], sin_first: bool, device: torch.device
) -> _Constants:
    pairs, axes = len(expected.rates[0]), expected.rotary.axes
    rates = [[[[row[pair] for pair in columns]]] for row in expected.rates]
    shifts = [[math.pi / 2], [0.0]] if sin_first else [[0.0], [math.pi / 2]]
    return _Constants(
        torch.tensor(rates, dtype=torch.float32, device=device),
        torch.tensor(shifts, dtype=torch.float32, device=device),
        torch.tensor([axes[pair] if axes else 0 for pair in columns], device=device),
        torch.tensor(columns, device=device),
        torch.tensor([1.0] * pairs + [0.0] * pairs, dtype=torch.float32, device=device),
    )


_cached = functools.lru_cache(maxsize=64)(_made)


def _constants(angles: Angles, expected: Expected, device: torch.device) -> _Constants:
    # A tracer's tensors must not outlive it.
    return (_made if watched() else _cached)(expected, angles.columns, angles.sin_first, device)


def coordinates(angles: Angles, positions: Tensor, tables: Sequence[Any]) -> Tensor | None:
    """Returns the positions as `(tokens, coordinates)`, or None if they do not fit the tables."""
    if len(tables) != 2:
        return None
    for each in (positions, *tables):
        if not isinstance(each, Tensor) or each.ndim == 0 or needs_gradient(each):
            return None
        if not (torch.compiler.is_compiling() or type(each) in PLAIN_TYPES):
            return None
    cos, sin = tables
    if cos.shape != sin.shape or cos.dtype != sin.dtype or not cos.is_floating_point():
        return None
    if cos.shape[-1] != len(angles.columns):
        return None
    tokens, count = cos.numel() // cos.shape[-1], max(angles.rotary.axes or [0]) + 1
    if positions.numel() == tokens:
        count = 1
    elif positions.numel() != tokens * count:
        return None
    elif angles.coordinates_first:
        positions = positions.movedim(0, -1)
    return positions.reshape(tokens, count).to(cos.device)


def explains(angles: Angles, expected: Expected, where: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """Returns a 0-d tensor that says whether the tables are a rounding of the expected ones."""
    constants, size = _constants(angles, expected, where.device), abs(expected.amplitude)
    where = where if where.shape[1] == 1 else where[:, constants.axes]
    phases = where[:, None].float() * constants.rates
    own = torch.stack(list(tables), -2).reshape(where.shape[0], 2, len(angles.columns))
    errors = torch.add(own, (phases - constants.shifts).cos_(), alpha=-expected.amplitude)
    rounding = size * (torch.finfo(own.dtype).eps + _PRECISION)
    excess = torch.add(errors.abs_().amin(0), phases[0].abs(), alpha=-size * _PRECISION)
    return (excess <= rounding).all()


def _exact(angles: Angles, expected: Expected, where: Tensor, like: Tensor) -> Sequence[Tensor]:
    """Returns the two exact tables, in the module's order and with the form of `like`."""
    constants = _constants(angles, expected, where.device)
    unit = constants.unit.to(torch.promote_types(like.dtype, torch.float32))
    unit = unit.expand(where.shape[0], -1)
    if where.is_floating_point():
        where = where.to(torch.promote_types(where.dtype, torch.float32))
    if where.shape[1] == 1:
        turned = apply_rotary(unit, expected.rotary, positions=where[:, 0])
    else:
        turned = apply_rotary(unit, expected.rotary, coordinates=where)
    both = turned.to(like.dtype).unflatten(1, (2, -1)).index_select(2, constants.columns)
    cos, sin = both.view(*like.shape[:-1], 2, like.shape[-1]).unbind(-2)
    return (sin, cos) if angles.sin_first else (cos, sin)


def tables_in(output: object) -> Sequence[Any]:
    """Returns the two tables in a rotary module's output, which is a pair or one complex tensor."""
    return unpacked([output])[1]


def _replaced(
    angles: Angles, module: nn.Module, layer_type: str | None, positions: Tensor, output: Any
) -> Any:
    tables = own = tables_in(output)
    if (where := coordinates(angles, positions, own)) is None:
        return output
    for expected in expected_now(angles, module, layer_type):
        holds, exact = (
            explains(angles, expected, where, own),
            _exact(angles, expected, where, own[0]),
        )
        tables = [torch.where(holds, exact[k], tables[k]) for k in range(2)]
    return torch.complex(*tables) if isinstance(output, Tensor) else type(output)(tables)


def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """The forward hook of a patched rotary module. Pickled models refer to it by name."""
    positions, layer_type = None, None
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            positions = each
        elif isinstance(each, str):
            layer_type = each
    positions = kwargs.get("position_ids", positions)
    angles = module._fastpe_angles.get(layer_type)  # type: ignore[operator, union-attr]
    if angles is None or positions is None:
        return output
    if torch.compiler.is_compiling() and _is_dynamic(angles.rotary):
        # Each length has frequencies of its own, and would be compiled anew.
        return torch.compiler.disable(_replaced)(angles, module, layer_type, positions, output)
    return _replaced(angles, module, layer_type, positions, output)
