"""Benchmark cases with a few tokens, which measure the overhead of a call and not its kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

import fastpe
from fastpe._benchmark.contest import Calls, Contest, Setting, pytorch
from fastpe._call.names import Array

from . import peers
from .features import gaussian_inputs
from .inputs import array_copy, compiled, random
from .sequences import embedding_inputs, square_grid

# The offset changes at every call, as in decoding. It counts down from this value.
_FIRST_OFFSET = 4095
# The number of rows in a peer's table, which leaves room for a sequence after any offset.
_TABLE_ROWS = 8192
_LENGTHS = 512

_Item = TypeVar("_Item")


class _Cycle(Generic[_Item]):
    """An endless cycle over items. `next` is a native method, so it adds little to a timing."""

    next: Callable[[], _Item]

    def __init__(self, items: Sequence[_Item]) -> None:
        self.items = items
        self.restart()

    def restart(self) -> None:
        self.next = itertools.cycle(self.items).__next__


def _offsets() -> _Cycle[int]:
    return _Cycle(range(_FIRST_OFFSET, -1, -1))


def _case(calls: Calls, x: Array, exact: np.ndarray, steps: _Cycle[int] | None = None) -> Contest:
    return Contest(calls, 2 * x.nbytes, exact, restart=(steps or _offsets()).restart, method="host")


def _adds(add: Callable[..., Array], x: Array, pe: Array, out: Array, steps: _Cycle[int]) -> Calls:
    """Returns our add as "ours", and as "theirs" the add of the library that `add` belongs to."""
    add_positional, length = fastpe.add_positional, x.shape[-2]
    if out is None:
        return {
            "ours": lambda: add_positional(x, offset=steps.next()),
            "theirs": lambda: x + pe[(t := steps.next()) : t + length],
        }
    return {
        "ours": lambda: add_positional(x, offset=steps.next(), out=out),
        "theirs": lambda: add(x, pe[(t := steps.next()) : t + length], out=out),
    }


def add(setting: Setting) -> Contest:
    torch, x, steps, width = (
        pytorch(),
        random(setting, *setting.shape),
        _offsets(),
        setting.shape[-1],
    )
    libraries = [("fastpe", "torch", torch, x, peers.table(_TABLE_ROWS, width, x))]
    if found := array_copy(setting, x):
        name, xp, array = found
        table = peers.array_table(xp, _TABLE_ROWS, width, array.dtype)
        libraries.append((f"fastpe ({name})", name, xp, array, table))
    calls: Calls = {}
    for ours, theirs, xp, array, table in libraries:
        pair = _adds(xp.add, array, table, xp.empty_like(array) if setting.out else None, steps)
        calls |= {ours: pair["ours"], theirs: pair["theirs"]}
    return _case(calls, x, fastpe.reference.add_positional(x, offset=_FIRST_OFFSET), steps)


def with_gradient(setting: Setting) -> Contest:
    """Builds a case whose input requires a gradient. Only the forward pass is timed."""
    x, steps = random(setting, *setting.shape).requires_grad_(), _offsets()
    pair = _adds(pytorch().add, x, peers.table(_TABLE_ROWS, x.shape[-1], x), None, steps)
    exact = fastpe.reference.add_positional(x, offset=_FIRST_OFFSET)
    return _case({"fastpe": pair["ours"], "torch": pair["theirs"]}, x, exact, steps)


def learned(setting: Setting) -> Contest:
    x, steps, (length, width) = random(setting, *setting.shape), _offsets(), setting.shape[-2:]
    table, add_positional = random(setting, _TABLE_ROWS, width), fastpe.add_positional
    calls = {
        "fastpe": lambda: add_positional(x, table, offset=steps.next()),
        "torch": lambda: x + table[(t := steps.next()) : t + length],
    }
    return _case(calls, x, fastpe.reference.add_positional(x, table, offset=_FIRST_OFFSET), steps)


def learned_module(setting: Setting) -> Contest:
    """Both modules are frozen, as in serving."""
    x, steps = random(setting, *setting.shape), _offsets()
    ours = (
        fastpe.nn.LearnedPositionalEncoding(_TABLE_ROWS, x.shape[-1])
        .to(x)
        .eval()
        .requires_grad_(False)
    )
    theirs = peers.learned_module(ours.weight)
    calls = {
        "fastpe": lambda: ours(x, offset=steps.next()),
        "torch": lambda: theirs(x, offset=steps.next()),
    }
    return _case(
        calls, x, fastpe.reference.add_positional(x, ours.weight, offset=_FIRST_OFFSET), steps
    )


def module(setting: Setting) -> Contest:
    x = random(setting, *setting.shape)
    ours = fastpe.nn.PositionalEncoding(dropout=0.1).eval()
    theirs = peers.tutorial_module(peers.table(_TABLE_ROWS, x.shape[-1], x), dropout=0.1).eval()
    calls = {"fastpe": lambda: ours(x), "torch": lambda: theirs(x)}
    return _case(calls, x, fastpe.reference.add_positional(x))


def offsets(setting: Setting) -> Contest:
    """Builds a case with an offset for each batch row. The peer is given each token's position."""
    torch, x, (batch, length, width) = pytorch(), random(setting, *setting.shape), setting.shape
    each_row, pe = (
        torch.randint(_FIRST_OFFSET, (batch,), device=x.device),
        peers.table(_TABLE_ROWS, width, x),
    )
    positions = each_row[:, None] + torch.arange(length, device=x.device)
    add_positional, rows_of = fastpe.add_positional, torch.embedding
    calls = {
        "fastpe": lambda: add_positional(x, offset=each_row),
        "torch": lambda: x + rows_of(pe, positions),
    }
    return _case(calls, x, fastpe.reference.add_positional(x, offset=each_row))


def embed(setting: Setting) -> Contest:
    (ids, weight, scale), steps, (length, width) = (
        embedding_inputs(setting),
        _offsets(),
        setting.shape[-2:],
    )
    pe, ours, rows_of = peers.table(_TABLE_ROWS, width, weight), fastpe.embed, pytorch().embedding
    calls = {
        "fastpe": lambda: ours(ids, weight, offset=steps.next(), scale=scale),
        "torch": lambda: rows_of(weight, ids) * scale + pe[(t := steps.next()) : t + length],
    }
    exact = fastpe.reference.add_positional(weight[ids], offset=_FIRST_OFFSET, scale=scale)
    return _case(calls, weight[ids], exact, steps)


def timesteps(setting: Setting) -> Contest:
    """Builds a case for a diffusion model's timestep embedding. The shape is (batch, width)."""
    torch, (batch, width), dtype = pytorch(), setting.shape, random(setting, 1).dtype
    steps = torch.rand(batch, device=setting.device) * 1000
    half, encode, cat = width // 2, fastpe.encode, torch.cat
    rates = torch.exp(torch.arange(half, device=setting.device) * (-math.log(10000.0) / half))

    def by_hand() -> Array:
        angles = torch.outer(steps, rates)
        return cat([angles.cos(), angles.sin()], dim=-1).to(dtype)

    calls = {
        "fastpe": lambda: encode(steps, 2 * half, "stable-diffusion", dtype=dtype),
        "torch": by_hand,
    }
    return _case(calls, by_hand(), fastpe.reference.encode(steps, 2 * half, "stable-diffusion"))


def gaussian(setting: Setting) -> Contest:
    points, weights, ours, oracle, *_ = gaussian_inputs(setting)
    rounded, cat = weights.to(points.dtype).T.contiguous(), pytorch().cat

    def by_hand() -> Array:
        angles = points @ rounded
        return cat([angles.cos(), angles.sin()], dim=-1)

    calls = {"fastpe": lambda: ours(points, weights), "torch": by_hand}
    case = _case(calls, by_hand(), oracle(points, weights))
    # The peer's 16-bit angles are too inexact to check.
    case.unchecked = ("torch",) if points.element_size() == 2 else ()
    return case


def grid(setting: Setting) -> Contest:
    x, add_positional = random(setting, *setting.shape), fastpe.add_positional
    square, pe = square_grid(x)
    calls = {"fastpe": lambda: add_positional(x, square), "torch": lambda: x + pe}
    return _case(calls, x, fastpe.reference.add_positional(x, square))


def rotary(setting: Setting) -> Contest:
    x, steps, (length, width) = random(setting, *setting.shape), _offsets(), setting.shape[-2:]
    cos, sin = peers.cos_and_sin(_TABLE_ROWS, width, x)

    def by_hand() -> Array:
        t = steps.next()
        return peers.rotate_half(x, cos[t : t + length], sin[t : t + length])

    calls = {"fastpe": lambda: fastpe.apply_rotary(x, offset=steps.next()), "torch": by_hand}
    return _case(calls, x, fastpe.reference.apply_rotary(x, offset=_FIRST_OFFSET), steps)


def rotary_positions(setting: Setting) -> Contest:
    """The peer is given each token's cosines and sines."""
    x, (batch, _, length, width) = random(setting, *setting.shape), setting.shape
    positions = pytorch().randint(_TABLE_ROWS, (batch, length), device=x.device)
    cos, sin = (each[positions][:, None] for each in peers.cos_and_sin(_TABLE_ROWS, width, x))
    calls = {
        "fastpe": lambda: fastpe.apply_rotary(x, positions=positions),
        "torch": lambda: peers.rotate_half(x, cos, sin),
    }
    return _case(calls, x, fastpe.reference.apply_rotary(x, positions=positions))


def rotary_pair(setting: Setting) -> Contest:
    """Builds a case that rotates q and k in one call or in two. k has a quarter of q's heads."""
    (batch, heads, *rest), steps = setting.shape, _offsets()
    q, k = random(setting, *setting.shape), random(setting, batch, -(-heads // 4), *rest)

    def apart() -> Array:
        t = steps.next()
        return (fastpe.apply_rotary(q, offset=t), fastpe.apply_rotary(k, offset=t))[0]

    calls = {
        "fastpe": lambda: fastpe.apply_rotary_qk(q, k, offset=steps.next())[0],
        "two calls": apart,
    }
    return _case(calls, q, fastpe.reference.apply_rotary(q, offset=_FIRST_OFFSET), steps)


def rotary_dynamic(setting: Setting) -> Contest:
    """Builds a case of dynamic NTK scaling in which every step needs new frequencies."""
    x, steps, width = random(setting, *setting.shape), _offsets(), setting.shape[-1]
    rotary = fastpe.Rotary(scaling={"type": "dynamic", "factor": 2, "max_position_embeddings": 1})
    exponents = pytorch().arange(0, width, 2, device=x.device) / -width

    def by_hand() -> Array:
        t = steps.next()
        angles = t * (10000 * (2 * t + 1) ** (width / (width - 2))) ** exponents
        both = pytorch().cat([angles, angles])
        return peers.rotate_half(x, both.cos().to(x.dtype), both.sin().to(x.dtype))

    calls = {
        "fastpe": lambda: fastpe.apply_rotary(x, rotary, offset=steps.next()),
        "torch": by_hand,
    }
    return _case(calls, x, fastpe.reference.apply_rotary(x, rotary, offset=_FIRST_OFFSET), steps)


def new_length(setting: Setting) -> Contest:
    """Builds a case in which each call is one token longer than the last.

    Samples have at most 8 calls, so a length comes up again only after 58 rounds.
    """
    batch, least, width = setting.shape
    inputs = [random(setting, batch, least + more, width) for more in range(_LENGTHS)]
    pe, add_positional = peers.table(least + _LENGTHS, width, inputs[0]), fastpe.add_positional
    ours, theirs = _Cycle(inputs), _Cycle(inputs)
    calls = {
        "fastpe": lambda: add_positional(ours.next()),
        "torch": lambda: (x := theirs.next()) + pe[: x.shape[1]],
    }
    exact = fastpe.reference.add_positional(inputs[0])
    return Contest(calls, 2 * inputs[0].nbytes, exact, max_calls=8, method="host")


def in_compiled(setting: Setting) -> Contest:
    x = random(setting, *setting.shape)
    calls = {
        "fastpe": compiled(lambda a: fastpe.add_positional(a), x),
        "torch.compile": compiled(lambda a, b: a + b, x, peers.table_for(x)),
    }
    return _case(calls, x, fastpe.reference.add_positional(x))
