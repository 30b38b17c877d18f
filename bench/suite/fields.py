"""Benchmark cases for neural fields.

A hash grid's shape is (points, in_dim, log2 of the table's size), and it has the default levels.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import fastpe
from fastpe._benchmark.contest import CHECKED_TOKENS, Calls, Contest, Setting, pytorch, values
from fastpe._call.names import Array

from . import peers
from .inputs import compiled, random, with_baseline

_LAST = slice(-CHECKED_TOKENS, None)
_SAMPLES_PER_RAY = 64


class _Way(NamedTuple):
    """One contender's function of `(points, tables)`, and the tables as it keeps them."""

    encode: Callable[[Array, Sequence[Array]], Array]
    tables: list[Array]


def _points(setting: Setting, along_rays: bool) -> Array:
    (count, in_dim, _), wide = setting.shape, setting._replace(dtype="float32")
    if not along_rays:
        return random(wide, count, in_dim) / 2 + 0.5
    start, end = random(wide, 2, -(-count // _SAMPLES_PER_RAY), 1, in_dim) / 2 + 0.5
    steps = pytorch().linspace(0, 1, _SAMPLES_PER_RAY, device=setting.device)[:, None]
    return start.lerp(end, steps).flatten(0, 1)[:count]


def _ways(setting: Setting, compiles: bool = True) -> dict[str, _Way]:
    grid = fastpe.HashGrid(setting.shape[1], table_size=2 ** setting.shape[2])
    levels = [(k.scale, k.rows, k.hashed, grid._multipliers(k)) for k in grid._levels]
    params = random(setting, grid.size)
    pieces = params.view(-1, grid.features).split([each.rows for each in grid._levels])
    fastest = _Way(functools.partial(peers.hash_grid, levels), [p.T.contiguous() for p in pieces])
    ways = {
        "fastpe": _Way(lambda points, own: fastpe.hash_features(points, own[0], grid), [params]),
        "index_select": _Way(functools.partial(peers.flat_hash_grid, levels), [params]),
        "torch": fastest,
    }
    fast = fastest._replace(encode=pytorch().compile(fastest.encode, dynamic=False))
    return ways | ({"torch.compile": fast} if compiles else {})


def forward(setting: Setting) -> Contest:
    points, ways = _points(setting, along_rays=False), _ways(setting)
    calls: Calls = {
        name: functools.partial(way.encode, points, way.tables) for name, way in ways.items()
    }
    result = calls["index_select"]()
    return Contest(calls, result.nbytes, values(result[_LAST]), _LAST, method="events")


def training(setting: Setting, along_rays: bool = False) -> Contest:
    """Times both passes. The gradient of the first feature of the finest level is checked."""
    points, ways = _points(setting, along_rays), _ways(setting)
    gradient, finest = random(setting, len(points), 32), ways["torch"].tables[-1]

    def both(way: _Way) -> Array:
        tables = [each.requires_grad_() for each in way.tables]
        found = pytorch().autograd.grad(way.encode(points, tables), tables, gradient)[-1]
        return found[0] if found.ndim == 2 else found[-finest.numel() :: len(finest)]

    calls: Calls = {name: functools.partial(both, way) for name, way in ways.items()}
    return Contest(calls, 2 * gradient.nbytes, values(calls["index_select"]()), method="events")


def step(setting: Setting, eikonal: bool = False) -> Contest:
    """Times a step of fused Adam on a signed distance field, with a 32-64-64-1 MLP.

    `torch.compile` has no second derivatives, so it cannot take the eikonal loss. The contender
    "no encoding" shows the time of the MLP and of Adam, which no encoding can go below.
    """
    given, ways, torch = _points(setting, False), _ways(setting, not eikonal), pytorch()
    nn, like = torch.nn, ways["fastpe"].tables[0]
    layers = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    first = nn.Sequential(*layers).to(like)
    distances = ((given - 0.5).norm(dim=-1, keepdim=True) - 0.3).to(like)

    def trainer(way: _Way, is_idle: bool = False) -> Callable[[], Array]:
        network, tables = copy.deepcopy(first), [(1e-4 * t).requires_grad_() for t in way.tables]
        trained = [*tables, *network.parameters()]
        optimizer = torch.optim.Adam(trained, 1e-5, fused=True)
        features: Array = way.encode(given, tables).detach() if is_idle else None
        if is_idle:
            tables[0].grad = torch.ones_like(like)

        def run() -> Array:
            (network if is_idle else optimizer).zero_grad()
            start = features.requires_grad_() if is_idle else given.detach().requires_grad_(eikonal)
            found = network(start if is_idle else way.encode(start, tables))
            loss = (found - distances).square().mean()
            if eikonal:
                (slope,) = torch.autograd.grad(found.sum(), start, create_graph=True)
                loss = loss + 0.1 * (slope.norm(dim=-1) - 1).square().mean()
            loss.backward(inputs=trained)
            optimizer.step()
            return loss.detach()[None]

        return run

    calls = {name: trainer(way) for name, way in ways.items()}
    calls["no encoding"] = trainer(ways["fastpe"], is_idle=True)
    exact = values(trainer(ways["index_select"])())
    return Contest(calls, like.nbytes, exact, unchecked=("no encoding",), method="events")


def harmonics(setting: Setting) -> Contest:
    """Times harmonics. The shape is (directions, levels), and four levels have peers."""
    (count, levels), normalize = setting.shape, pytorch().nn.functional.normalize
    directions = normalize(random(setting, count, 3), dim=-1)
    ours = functools.partial(fastpe.spherical_harmonics, directions, levels)
    calls = with_baseline("fill", setting, directions, lambda out: ours(out=out))
    if levels == 4 and not setting.out:
        calls["torch"] = lambda: peers.harmonics(directions)
        calls["torch.compile"] = compiled(peers.harmonics, directions)
    exact = fastpe.reference.spherical_harmonics(directions[_LAST], levels)
    return Contest(calls, directions.nbytes + ours().nbytes, exact, _LAST)
