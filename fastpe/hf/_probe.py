"""Comparing a `Rotary` with a model's own rotary module and apply function, on a few tokens."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import reference
from .._call import scalings
from .._call.shapes import follows_length
from ..encodings import Rotary
from ._functions import Function, parameters

#: No two of these sizes are alike, so that a wrong arrangement of axes cannot broadcast.
_BATCH, _HEADS, _TOKENS, _SPARE_CHANNELS = 2, 11, 7, 6
#: Far positions show the slow pairs, and near ones the fast.
_FARTHEST = 2**17


class Source(NamedTuple):
    """A rotary module, and what it is told beside x and the positions."""

    module: nn.Module
    layer_type: str | None = None

    def tables(self, positions: Tensor) -> tuple[Tensor, ...]:
        """From a copy on the host, since dynamic scaling changes the module."""
        config = getattr(self.module, "config", None)
        module = copy.deepcopy(self.module, {id(config): config}).cpu()
        more = () if self.layer_type is None else (self.layer_type,)
        found = type(module).forward(module, torch.zeros(1, device="cpu"), positions, *more)
        return found if isinstance(found, tuple) else (found,)

    @property
    def precision(self) -> float:
        """Of its angles. Casting a model rounds its frequencies too."""
        dtypes = {torch.float32, *(b.dtype for b in self.module.buffers() if b.is_floating_point())}
        return max(torch.finfo(each).eps for each in dtypes)


class Arrangement(NamedTuple):
    """Axes by letter: batch, heads, sequence, and the number of a coordinate. Channels follow."""

    positions: str
    inputs: str


_ONE_AXIS = [Arrangement("bs", each) for each in ("bhs", "bsh")]
_SEVERAL_AXES = [Arrangement(*each) for each in itertools.product(("nbs", "bsn"), ("bhs", "bsh"))]
_SEVERAL_AXES += [Arrangement("sn", each) for each in ("sh", "bhs", "bsh")]


class Match(NamedTuple):
    arrangement: Arrangement
    rotary: Rotary
    #: Whether the result has each pair's first channels, and then their second, as DeepSeek's has.
    unzips: bool
    #: Whether the function takes heads with more channels than it turns.
    partial: bool = False
    #: Whether `unsqueeze_dim=2` means `(B, S, H, D)`.
    movable_heads: bool = False


def _arranged(array: np.ndarray, has: str, wanted: str) -> np.ndarray:
    """Without a batch axis, row 0. Any further axes stay last."""
    if "b" not in wanted:
        array, has = array[0], has[1:]
    return np.moveaxis(array, [has.index(k) for k in wanted], range(len(wanted)))


def coordinates(count: int, reach: int, rows: int = _BATCH) -> np.ndarray:
    """`(B, S, count)`, from 1 to below `reach`, and different on every axis."""
    spread = np.geomspace(1, reach - 1, _TOKENS)[:, None]
    shares = np.random.default_rng(0).uniform(0.3, 1, (rows, _TOKENS, count))
    found = np.ceil(spread * shares).astype(np.int64)
    found[:, -1, 0] = reach - 1
    return np.broadcast_to(found, (_BATCH, _TOKENS, count))


def inputs(width: int) -> np.ndarray:
    return np.random.default_rng(1).uniform(-1, 1, (_BATCH, _HEADS, _TOKENS, width)).astype("f4")


def given_positions(where: np.ndarray, form: str) -> Tensor:
    arranged = _arranged(where, "bsn", form)
    return torch.from_numpy((arranged if "n" in form else arranged[..., 0]).copy())


def run(
    function: Function, x: np.ndarray, order: str, tables: tuple[Tensor, ...], **more: Any
) -> np.ndarray:
    """What it makes of x, `(B, H, S, D)`. Each of its inputs must come out the same."""
    names, given = parameters(function), torch.from_numpy(_arranged(x, "bhs", order).copy())
    more = {
        name: each
        for name, each in more.items()
        if name in names.required or name == "unsqueeze_dim"
    }
    results = function(*[given.clone() for _ in names.inputs], *tables, **more)
    first, *others = results if isinstance(results, tuple) else (results,)
    if first.shape != given.shape or not all(torch.equal(first, each) for each in others):
        raise ValueError("it treats its inputs differently, or not as a rotation does")
    found = first.detach().double().numpy()
    return _arranged(found, order, "bhs") if "b" in order else found.swapaxes(0, 1)[None]


def unzip(x: np.ndarray) -> np.ndarray:
    return np.concatenate([x[..., ::2], x[..., 1::2]], axis=-1)


def _agrees(source: Source, function: Function, match: Match, reach: int, **more: Any) -> bool:
    (form, order), rotary = match.arrangement, match.rotary
    assert rotary.dim is not None
    where = coordinates(max(rotary.axes or [0]) + 1, reach, _BATCH if "b" in form else 1)
    x, positions = (
        inputs(rotary.dim + _SPARE_CHANNELS * match.partial),
        given_positions(where, form),
    )
    try:
        theirs = run(function, x, order, source.tables(positions), position_ids=positions, **more)
    except Exception:  # whatever a model's code raises, this is not how to call it
        return False
    fixed = rotary.at_length(reach)
    ours, nearby = (
        reference.apply_rotary(
            x, fixed, **{"coordinates": at} if rotary.axes else {"positions": at[..., 0]}
        )
        for at in (where, where * (1 + 8 * source.precision))
    )
    allowed = 2e-5 + source.precision + 2 * abs(nearby - ours).max(axis=1, keepdims=True)
    if match.unzips:
        ours, allowed = unzip(ours), unzip(allowed)
    return bool((abs(theirs - ours[: len(theirs)]) <= allowed[: len(theirs)]).all())


def _reaches(source: Source, rotary: Rotary) -> Iterator[int]:
    if follows_length(rotary):
        trained = scalings.trained_length(rotary.scaling) or 0
        yield from (trained, 3 * trained)
        return
    with contextlib.suppress(Exception):  # a module that looks up a table has a last row
        for buffer in source.module.buffers():
            if buffer.ndim == 2:
                yield len(buffer)
                return
    yield _FARTHEST


@torch.no_grad()
def find(source: Source, function: Function, rotary: Rotary) -> Match | None:
    """How to call them so that they are that rotation, if there is a way."""

    def holds(match: Match, **more: Any) -> bool:
        return all(_agrees(source, function, match, n, **more) for n in _reaches(source, rotary))

    arrangements = _SEVERAL_AXES if rotary.axes else _ONE_AXIS
    unzipping = (False, True) if rotary.layout == "interleaved" else (False,)
    tries = itertools.starmap(Match, itertools.product(arrangements, [rotary], unzipping))
    if (match := next(filter(holds, tries), None)) is None:
        return None
    if match.arrangement.inputs == "bhs" and "unsqueeze_dim" in parameters(function).others:
        moved = match._replace(arrangement=match.arrangement._replace(inputs="bsh"))
        match = match._replace(movable_heads=holds(moved, unsqueeze_dim=2))
    assert rotary.dim is not None
    wider = (
        match._replace(rotary=dataclasses.replace(rotary, first=first), partial=True)
        for first in (0, -rotary.dim)
    )
    return next(filter(holds, wider), match)
