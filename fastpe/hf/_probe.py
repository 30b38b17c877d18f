"""The probe: a numerical check that a `Rotary` does what a model's own code does.

A config does not say how a model pairs its channels or orders its axes, and remote code may do
anything. So before a rotation is replaced, the model's rotary module and apply function run on a
few random tokens, and the result is compared with `fastpe.reference`. Each usual order of axes is
tried until one agrees:

    probed = ProbedModule(llama.rotary_emb)
    match = find(probed, apply_rotary_pos_emb, Rotary(10000.0, dim=64))
    match.arrangement  # Arrangement(positions="bs", inputs="bhs"), or `match` is None.

The `Match` records what was checked. A patched model uses our kernel only for such calls.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import reference
from .._call import scalings
from .._call.names import LAYOUTS
from .._call.shapes import follows_length
from ..encodings import Rotary
from ._functions import Function, original_class, signature_of

#: The sizes of the test inputs. They all differ, so a wrong order of axes cannot broadcast.
_BATCH, _HEADS, _TOKENS, _SPARE_CHANNELS = 2, 11, 7, 6
#: Positions are tested up to both limits. An error in a low frequency shows only at far positions,
#: and one in a high frequency only at near ones, where float32 angles are still accurate.
_NEAR, _FARTHEST = 64, 2**17


def _on_host(value: object) -> object:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


class ProbedModule(NamedTuple):
    """A rotary module, with the layer type to call it for and the config that describes it."""

    module: nn.Module
    layer_type: str | None = None
    config: object = None

    def tables(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
        """Returns the module's results for these positions, such as cos and sin.

        It runs a copy of the module on the CPU, because dynamic scaling modifies the module.
        """
        module: Any = object.__new__(original_class(type(self.module)))
        for name, value in vars(self.module).items():
            vars(module)[name] = (
                _on_host(value)
                if not isinstance(value, dict)
                else {k: _on_host(v) for k, v in value.items()}
            )
        more = () if self.layer_type is None else (self.layer_type,)
        x = torch.zeros(1, dtype=dtype, device="cpu")
        # The call with zeros resets dynamic scaling, which may remember an earlier, longer input.
        for each in (positions * 0, positions):
            found = type(module).forward(module, x, each, *more)
        return found if isinstance(found, tuple) else (found,)

    def axes(self) -> int:
        """Returns how many coordinates it takes on the first axis of M-RoPE positions, or 1."""
        for count in (3, 4, 2):
            with contextlib.suppress(Exception):
                if self.tables(position_ids_for(coordinates(count, _NEAR), "nbs"))[0].shape[
                    :-1
                ] == (
                    _BATCH,
                    _TOKENS,
                ):
                    return count
        return 1

    @property
    def precision(self) -> float:
        """The relative error of its angles, which grows if a cast has rounded its frequencies."""
        rounded = (torch.finfo(b.dtype).eps for b in self.module.buffers() if b.is_floating_point())
        return max([2.0**-20, *rounded])


class Arrangement(NamedTuple):
    """The order of the axes of the positions, and of the tensors to rotate.

    Each letter is an axis: b is the batch, h the heads, s the sequence, and n the coordinates of a
    token. The tensors have a last axis of channels too, so "bhs" means `(B, H, S, D)`.
    """

    positions: str
    inputs: str


_ONE_AXIS = [Arrangement("bs", each) for each in ("bhs", "bsh")]
_SEVERAL_AXES = [Arrangement(*each) for each in itertools.product(("nbs", "bsn"), ("bhs", "bsh"))]
_SEVERAL_AXES += [Arrangement("sn", each) for each in ("sh", "bhs", "bsh")]


class Match(NamedTuple):
    """A way of calling a model's apply function under which it agrees with `rotary`.

    Pickled models hold this tuple and `Arrangement`, so both must stay in this module, and their
    fields must keep their order.
    """

    arrangement: Arrangement
    rotary: Rotary
    #: Whether the result has the first channels of all pairs, and then the second, as in DeepSeek.
    deinterleaves: bool
    #: Whether the function accepts heads with more channels than it rotates.
    partial: bool = False
    #: Whether `unsqueeze_dim=2` means `(B, S, H, D)`.
    movable_heads: bool = False
    #: If the rotation uses the model's own cos and sin, this entry of `COLUMNS` says which of their
    #: columns give one value for each pair. It is None if fastpe computes the angles.
    columns: str | None = None


COLUMNS = ("all", "first half", "even")


def per_token(table: Tensor, match: Match, order: str) -> Tensor:
    """Returns a model's cos or sin with one column a pair, broadcastable to axes in `order`."""
    if match.columns != "all":
        table = table[..., ::2] if match.columns == "even" else table[..., : table.shape[-1] // 2]
    return (table if table.ndim == len(order) else table[None]).unsqueeze(order.index("h"))


def cos_and_sin(names: tuple[str, ...], tables: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns cos and sin, from one complex table or from two tables with the given names."""
    if len(tables) == 1:
        return torch.view_as_real(tables[0]).unbind(-1)
    return tables if names[0] == "cos" else tables[::-1]


def _arranged(array: np.ndarray, has: str, wanted: str) -> np.ndarray:
    """Reorders the leading axes of the array from `has` to `wanted`, which name them by letter.

    If `wanted` has no batch axis, only the first batch row is kept. Further axes stay last.
    """
    if "b" not in wanted:
        array, has = array[0], has[1:]
    return np.moveaxis(array, [has.index(k) for k in wanted], range(len(wanted)))


def coordinates(count: int, limit: int, rows: int = _BATCH) -> np.ndarray:
    """Returns test coordinates of shape `(B, S, count)`, from 1 to `limit - 1`.

    They are random along each axis, so that confusing two axes changes the result. With `rows=1`,
    all batch rows are the same.
    """
    spread = np.geomspace(1, limit - 1, _TOKENS)[:, None]
    shares = np.random.default_rng(0).uniform(0.3, 1, (rows, _TOKENS, count))
    found = np.ceil(spread * shares).astype(np.int64)
    found[:, -1, 0] = limit - 1
    return np.broadcast_to(found, (_BATCH, _TOKENS, count))


def inputs(width: int) -> np.ndarray:
    return np.random.default_rng(1).uniform(-1, 1, (_BATCH, _HEADS, _TOKENS, width)).astype("f4")


def position_ids_for(where: np.ndarray, form: str) -> Tensor:
    """Returns `(B, S, N)` coordinates as a tensor with the axes that `form` names."""
    arranged = _arranged(where, "bsn", form)
    return torch.from_numpy((arranged if "n" in form else arranged[..., 0]).copy())


def run(
    function: Function, x: np.ndarray, order: str, tables: tuple[Tensor, ...], **more: Any
) -> np.ndarray:
    """Returns what the model's apply function makes of x. Both have the shape `(B, H, S, D)`.

    The function gets x with its axes in `order`, as each of its inputs. This raises `ValueError` if
    the results differ from each other or change shape, since one `Rotary` could not replace it.
    """
    names, given = signature_of(function), torch.from_numpy(_arranged(x, "bhs", order).copy())
    more = {
        name: each
        for name, each in more.items()
        if name in names.required or name == "unsqueeze_dim"
    }
    results = function(*[given.clone() for _ in names.inputs], *tables, **more)
    first, *others = results if isinstance(results, tuple) else (results,)
    if first.shape != given.shape or not all(torch.equal(first, each) for each in others):
        raise ValueError("it treats its inputs differently, or not as a rotation does")
    return _as_bhs(first.detach().double().numpy(), order)


def _as_bhs(array: np.ndarray, order: str) -> np.ndarray:
    return _arranged(array, order, "bhs") if "b" in order else array.swapaxes(0, 1)[None]


def deinterleave(x: np.ndarray) -> np.ndarray:
    return np.concatenate([x[..., ::2], x[..., 1::2]], axis=-1)


def _rotated_by_own_tables(
    function: Function, match: Match, x: np.ndarray, tables: tuple[Tensor, ...]
) -> np.ndarray:
    """Returns the reference rotation of x by the model's own cos and sin."""
    order = match.arrangement.inputs
    cos, sin = (
        per_token(each, match, order) for each in cos_and_sin(signature_of(function).tables, tables)
    )
    rotated = reference.apply_rotary(_arranged(x, "bhs", order), match.rotary, cos=cos, sin=sin)
    return _as_bhs(rotated, order)


def _agrees(
    probed: ProbedModule, function: Function, match: Match, count: int, limit: int, **more: Any
) -> bool:
    """Returns whether the model's rotation equals the reference when it is called as `match` says.

    Each token has `count` coordinates, which are below `limit`.
    """
    (form, order), rotary = match.arrangement, match.rotary
    assert rotary.dim is not None
    where = coordinates(count, limit, _BATCH if "b" in form else 1)
    x, positions = (
        inputs(rotary.dim + _SPARE_CHANNELS * match.partial),
        position_ids_for(where, form),
    )
    try:
        tables = probed.tables(positions)
        theirs = run(function, x, order, tables, position_ids=positions, **more)
        own = _rotated_by_own_tables(function, match, x, tables) if match.columns else None
    except Exception:  # Whatever the model's code raises, it cannot be called in this way.
        return False
    if own is None:
        name, at = ("coordinates", where) if rotary.axes else ("positions", where[..., 0])
        ours, nearby = (
            reference.apply_rotary(x, rotary.at_length(limit), **{name: at * factor})
            for factor in (1, 1 + probed.precision)
        )
    else:
        ours = nearby = own
    # The model's angles are rounded, so allow for what an error of that size does to the result.
    allowed = 2e-5 + probed.precision + 2 * abs(nearby - ours).max(axis=1, keepdims=True)
    if match.deinterleaves:
        ours, allowed = deinterleave(ours), deinterleave(allowed)
    return bool((abs(theirs - ours[: len(theirs)]) <= allowed[: len(theirs)]).all())


def _position_limits(probed: ProbedModule, rotary: Rotary) -> Iterator[int]:
    """Yields the limits below which positions are tested.

    A scaling that depends on the length is tested both within the trained length and beyond it.
    """
    if follows_length(rotary):
        trained = scalings.trained_length(rotary.scaling) or 0
        yield from (trained, 3 * trained)
        return
    # A module that stores its table can only be asked for the rows that it has.
    rows = [len(each) for each in probed.module.buffers() if each.ndim == 2]
    yield from (min([limit, *rows]) for limit in (_NEAR, _FARTHEST))


def _axis_count(rotary: Rotary) -> int:
    return max(rotary.axes or [0]) + 1


def find(probed: ProbedModule, function: Function, rotary: Rotary) -> Match | None:
    """Returns a `Match` under which the module and the function compute `rotary`, or None."""
    return _search(probed, function, rotary, _axis_count(rotary), None)


def find_pairing(probed: ProbedModule, function: Function) -> Match | None:
    """Returns a `Match` for rotating by the module's own cos and sin, or None.

    This is the fallback when the frequencies are unknown. It only has to find which channels form a
    pair, and which columns of the tables belong to each pair.
    """
    shapes = [probed.axes()] if probed.axes() > 1 else [1, 2, 3]
    for count, layout, columns in itertools.product(shapes, LAYOUTS, COLUMNS):
        forms = dict.fromkeys(
            each.positions for each in (_SEVERAL_AXES if count > 1 else _ONE_AXIS)
        )
        for form in forms:
            with contextlib.suppress(Exception):
                width = probed.tables(position_ids_for(coordinates(count, _NEAR), form))[0].shape[
                    -1
                ]
                rotary = Rotary(layout=layout, dim=width * (1 + (columns == "all")))
                if match := _search(probed, function, rotary, count, columns):
                    return match
                break
    return None


def promotes(probed: ProbedModule, function: Function, match: Match) -> tuple[bool, bool]:
    """Returns whether the function gives float32 for a bfloat16 q, in two situations.

    The first answer is for float32 hidden states, and the second for bfloat16 ones.
    """
    count, (form, order) = (
        probed.axes() if match.columns else _axis_count(match.rotary),
        match.arrangement,
    )
    positions = position_ids_for(coordinates(max(count, 1 + ("n" in form)), _NEAR), form)
    names, x = signature_of(function), _arranged(inputs(match.rotary.dim or 0), "bhs", order)
    more = dict.fromkeys(names.required, positions)
    narrow = [torch.from_numpy(x.copy()).bfloat16()] * len(names.inputs)
    results = (
        function(*narrow, *probed.tables(positions, each), **more)
        for each in (torch.float32, torch.bfloat16)
    )
    wide, thin = ((r[0] if isinstance(r, tuple) else r).dtype == torch.float32 for r in results)
    return wide, thin


def _search(
    probed: ProbedModule, function: Function, rotary: Rotary, count: int, columns: str | None
) -> Match | None:
    """Returns a `Match` for the first order of axes that agrees with the model, or None.

    It also records whether the function accepts `unsqueeze_dim=2`, and heads that are wider than
    the rotation.
    """

    def holds(match: Match, **more: Any) -> bool:
        limits = _position_limits(probed, rotary)
        return all(_agrees(probed, function, match, count, limit, **more) for limit in limits)

    arrangements = _SEVERAL_AXES if count > 1 else _ONE_AXIS
    choices = (False, True) if rotary.layout == "interleaved" else (False,)
    tries = (
        Match(each, rotary, deinterleaves, columns=columns)
        for each in arrangements
        for deinterleaves in choices
    )
    if (match := next(filter(holds, tries), None)) is None:
        return None
    if match.arrangement.inputs == "bhs" and "unsqueeze_dim" in signature_of(function).others:
        moved = match._replace(arrangement=match.arrangement._replace(inputs="bsh"))
        match = match._replace(movable_heads=holds(moved, unsqueeze_dim=2))
    assert rotary.dim is not None
    wider = (
        match._replace(rotary=dataclasses.replace(rotary, first=first), partial=True)
        for first in (0, -rotary.dim)
    )
    return next(filter(holds, wider), match)
