"""The probe of a rotary module: a search for the `Rotary` whose angles it computes.

Each candidate comes from the module's config or attributes. The module runs on a few near and far
positions, and its results meet the check that a patched model's own tables have to meet:

    derive(llama.rotary_emb, llama.config, layer_type=None)[0]  # Rotary(base=10000.0, dim=64, ...)
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._call import scalings
from .._config import reading
from ..encodings import Rotary
from . import _tables
from ._functions import innermost_forward
from ._tables import Angles

_BATCH, _TOKENS = 2, 7
#: Positions are tested up to both limits. An error in a low frequency shows only at far positions,
#: and one in a high frequency only at near ones, where float32 angles are still accurate.
_NEAR, _FARTHEST = 64, 2**17


def _parameters(cls: type) -> list[str]:
    if (forward := innermost_forward(cls)) is None:
        return []
    return list(forward.__code__.co_varnames[1 : forward.__code__.co_argcount])


def takes_positions(cls: type) -> bool:
    names = _parameters(cls)
    return names == ["ids"] or names[1:] in (["position_ids"], ["position_ids", "layer_type"])


def frequencies(module: nn.Module) -> dict[str, Tensor]:
    """Returns the module's `inv_freq` buffers by layer type, or under "" if it has no types."""
    found = {
        name.removesuffix("inv_freq").rstrip("_"): each
        for name, each in module.named_buffers(recurse=False)
        if name.endswith("inv_freq")
    }
    return {name: each for name, each in found.items() if not name.endswith(("original", "long"))}


def layer_types(module: nn.Module) -> Sequence[str | None]:
    return list(frequencies(module)) if "layer_type" in _parameters(type(module)) else [None]


def _on_host(value: object) -> object:
    if isinstance(value, dict):
        return {key: _on_host(each) for key, each in value.items()}
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def arguments(count: int, x: Tensor, positions: Tensor, layer_type: str | None) -> tuple[Any, ...]:
    """Returns the arguments of a rotary module's `forward` that has this many parameters."""
    return (positions,) if count == 1 else (x, positions, layer_type)[: 3 if layer_type else 2]


def run(module: nn.Module, positions: Tensor, layer_type: str | None) -> tuple[nn.Module, Any]:
    """Calls a copy of the module on the CPU, and returns that copy and its output.

    The module itself must not run, because dynamic scaling modifies it.
    """
    copy: nn.Module = object.__new__(type(module))
    vars(copy).update({name: _on_host(each) for name, each in vars(module).items()})
    vars(copy).pop("_fastpe", None)  # A patched module is probed without its patch.
    # A stored table has the model's dtype, which the results must have too to show its rounding.
    stored = [each.dtype for each in module.buffers() if each.ndim == 2]
    x = torch.zeros(1, dtype=stored[0] if stored else torch.float32, device="cpu")
    count = len(_parameters(type(module)))
    with torch.random.fork_rng(devices=[]):
        # The call with zeros resets dynamic scaling, which may remember an earlier, longer input.
        for each in (positions * 0, positions):
            output = type(module).forward(copy, *arguments(count, x, each, layer_type))
    return copy, output


def coordinates(count: int, limit: int) -> np.ndarray:
    """Returns test coordinates of shape `(B, S, count)`, from 1 to `limit - 1`.

    They are random along each axis, so that confusing two axes changes the result.
    """
    spread = np.geomspace(1, limit - 1, _TOKENS)[:, None]
    shares = np.random.default_rng(0).uniform(0.3, 1, (_BATCH, _TOKENS, count))
    found = np.ceil(spread * shares).astype(np.int64)
    found[:, -1, 0] = limit - 1
    return found


def position_limits(module: nn.Module, rotary: Rotary) -> list[int]:
    """Returns the limits below which positions are tested.

    A scaling that depends on the length is tested both within the trained length and beyond it.
    """
    if trained := scalings.trained_length(rotary.scaling):
        return [trained, 3 * trained]
    # A module that stores its table can only be asked for the rows that it has.
    rows = [len(each) for each in module.buffers() if each.ndim == 2]
    return [min([limit, *rows]) for limit in (_NEAR, _FARTHEST)]


def arranged(where: np.ndarray, order: str) -> Tensor:
    """Returns `(B, S, N)` coordinates with the axes that `order` names by those letters."""
    orders = {"bs": where[..., 0], "nbs": np.moveaxis(where, 2, 0), "bsn": where, "sn": where[0]}
    return torch.from_numpy(orders[order].copy())


def _columns(rotary: Rotary) -> Iterator[tuple[int, ...]]:
    """Yields the usual ways to lay the pairs out along a table's columns."""
    pairs = tuple(range((rotary.dim or 0) // 2))
    yield from (pairs * 2, pairs, tuple(sorted(pairs * 2)))
    if rotary.blocks:
        ends = itertools.accumulate((width // 2 for width in rotary.blocks), initial=0)
        yield tuple(k for start, stop in itertools.pairwise(ends) for k in pairs[start:stop] * 2)


def matching(module: nn.Module, rotary: Rotary, layer_type: str | None) -> Angles | None:
    """Returns how the module's tables follow from `rotary`, or None if they do not."""
    # Which channels pair, and in which direction they turn, is the apply function's business.
    rates = rotary.frequencies and [abs(each) for each in rotary.frequencies]
    plain = dataclasses.replace(rotary, layout="halves", first=0, blocks=None, frequencies=rates)
    limits, count = position_limits(module, rotary), max(rotary.axes or [0]) + 1
    fixed = dict.fromkeys(plain.at_length(limit) for limit in limits)
    expected = tuple(map(_tables.expected_of, fixed))
    if _tables.is_dynamic(rotary):
        expected = expected[:1]  # The others are made for the length of each call.

    def holds(angles: Angles, positions: Tensor, copy: nn.Module, output: object) -> bool:
        expected = _tables.expected_now(angles, copy, layer_type)
        return bool(_tables.fitting(angles, expected, positions, output))

    for order in ("nbs", "bsn", "sn") if count > 1 else ("bs",):
        given = [arranged(coordinates(count, limit), order) for limit in limits]
        try:
            calls = [(each, *run(module, each, layer_type)) for each in given]
        except Exception:  # Whatever the model's code raises, it cannot be called in this way.
            continue
        for columns, sin_first in itertools.product(_columns(rotary), (False, True)):
            angles = Angles(plain, expected, columns, sin_first, order, count)
            if all(holds(angles, *each) for each in calls):
                return angles
    return None


def _takes_several_axes(module: nn.Module, layer_type: str | None) -> bool:
    """Returns whether the module takes M-RoPE's positions, which have a first axis for that."""
    for count in (3, 4, 2):
        with contextlib.suppress(Exception):
            _, output = run(module, arranged(coordinates(count, _NEAR), "nbs"), layer_type)
            if _tables.tables_in(output)[0].shape[:-1] == (_BATCH, _TOKENS):
                return True
    return False


def _guesses(module: Any, layer_type: str | None) -> Iterator[Rotary]:
    """Yields the rotations that the module's own attributes suggest."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        yield Rotary.axial(module.axes_dim, base=module.theta)
    kind = getattr(module, "rope_type", "default")
    if (kind.get(layer_type) if isinstance(kind, dict) else kind) == "default":
        with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError, RuntimeError):
            rates = frequencies(module)[layer_type or ""]
            base = float(rates[-1]) ** (-len(rates) / (len(rates) - 1))
            # A base is a round number, of which rounded frequencies show only the first digits.
            for digits in (1, 2, 5):
                yield Rotary(float(f"{base:.{digits}g}"), dim=2 * len(rates))


def _described(config: object, layer_type: str | None) -> tuple[list[Rotary], bool]:
    """Returns the config's rotation, if it has one, and whether it was read with no guess."""
    doubts: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        return [Rotary(**reading.fields(config, layer_type, None, doubts))], not doubts
    return [], False


def derive(module: nn.Module, config: object, layer_type: str | None) -> tuple[Any, Any, bool]:
    """Returns the `Rotary` and the `Angles`, or Nones, and whether `inv_freq` defies the config."""
    described, is_certain = _described(config, layer_type)
    contradicts = is_certain and bool(frequencies(module))
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        several = _takes_several_axes(module, layer_type)
        for rotary in itertools.chain(described, _guesses(module, layer_type)):
            # A one-axis rotation would match an M-RoPE module on text, but not on images.
            if (rotary.axes or not several) and (angles := matching(module, rotary, layer_type)):
                return rotary, angles, contradicts and rotary not in described
    return None, None, contradicts
