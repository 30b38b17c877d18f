"""The reference backend: each operation's formula, written plainly in float64 NumPy.

The formulas share no arithmetic with the kernels or their tables, so that they can check both.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .._spec import Cells, Fourier, Learned, Nerf
from ..encodings import Grid, Rotary, Sinusoidal
from ..hash_grid import HashGrid
from . import rotations, scalings
from .request import Arrays, Problem, Request, Shape
from .shapes import spread
from .views import move_channels_last, normalized


def _columns(angles: np.ndarray, layout: str, cos_first: bool) -> np.ndarray:
    pair = (np.cos(angles), np.sin(angles)) if cos_first else (np.sin(angles), np.cos(angles))
    both = np.stack(pair, axis=-2 if layout == "halves" else -1)
    return both.reshape(*angles.shape[:-1], 2 * angles.shape[-1])


def _sinusoidal(positions: np.ndarray, width: int, encoding: Sinusoidal) -> np.ndarray:
    if encoding.freq_shift is None:
        exponents = 2 * np.arange((width + 1) // 2) / width
    else:
        n = width // 2
        exponents = np.arange(n) / (n - encoding.freq_shift if n > 1 else 1)
    angles = (positions[..., None] + encoding.start) * encoding.base**-exponents
    table = encoding.amplitude * _columns(angles, encoding.layout, encoding.cos_first)
    return np.concatenate([table, np.zeros((*positions.shape, 1))], axis=-1)[..., :width]


def _grid(coordinates: np.ndarray, width: int, grid: Grid) -> np.ndarray:
    assert isinstance(grid.axis, Sinusoidal)
    n = len(grid.shape)
    widths = grid.widths or [2 * int(np.ceil(width / (2 * n)))] * n
    axes = zip(grid.order or range(n), widths, strict=True)
    blocks = [_sinusoidal(coordinates[..., axis], size, grid.axis) for axis, size in axes]
    return np.concatenate(blocks, axis=-1)[..., :width]


def _spread_input(problem: Problem, request: Request, field: str) -> np.ndarray | None:
    """Returns a per-token input in a shape that broadcasts over the tokens, or None if absent."""
    array = getattr(request.arrays, field)
    return None if array is None else spread(problem, field, array)


def _index(problem: Problem) -> np.ndarray:
    """Returns each token's index along the sequence, or in row-major order through a grid."""
    shape = [n if k in problem.counted else 1 for k, n in enumerate(problem.tokens)]
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def _positions(problem: Problem, request: Request) -> np.ndarray:
    positions, offsets = (
        _spread_input(problem, request, "positions"),
        _spread_input(problem, request, "offsets"),
    )
    positions = (_index(problem) if positions is None else positions).astype(np.float64)
    if offsets is not None and problem.coordinates:
        offsets = offsets[..., None]
    return np.asarray(positions + request.offset + (0 if offsets is None else offsets))


def _encoding(problem: Problem, request: Request) -> np.ndarray:
    encoding, mask = request.options.encoding, _spread_input(problem, request, "mask")
    live = np.asarray(True if mask is None else mask != 0)
    if isinstance(encoding, Cells):
        pe = _grid(
            _positions(problem, request) * encoding.grid._steps, problem.encoded, encoding.grid
        )
    elif isinstance(encoding, Grid):
        cell = _index(problem) - encoding.prefix
        live = live & (cell >= 0)
        if request.arrays.positions is None:
            indices = np.unravel_index(np.maximum(cell, 0), encoding._sizes)
            coordinates = np.stack(indices, axis=-1) * np.array(encoding._steps)
        else:
            coordinates = _positions(problem, request)
        pe = _grid(coordinates, problem.encoded, encoding)
    elif isinstance(encoding, Learned):
        rows = np.where(live, _positions(problem, request), 0).astype(np.int64)
        pe = request.arrays.table[rows].astype(np.float64)
    else:
        assert isinstance(encoding, Sinusoidal)
        pe = _sinusoidal(_positions(problem, request), problem.encoded, encoding)
    return np.broadcast_to(np.where(live[..., None], pe, 0.0), (*problem.tokens, problem.encoded))


def _rotary_frequencies(rotary: Rotary, dim: int) -> np.ndarray:
    k, base, scaling = np.arange(dim // 2), rotary.base, rotary.scaling or {}
    kind, factor = scaling.get("rope_type"), scaling.get("factor", 1.0)
    if kind == "dynamic" and dim > 2:
        ratio = max(scaling["length"] / scaling["max_position_embeddings"], 1)
        base *= (factor * ratio - (factor - 1)) ** (dim / (dim - 2))
    if kind == "ntk_alpha" and dim > 2:
        base *= scaling["alpha"] ** (dim / (dim - 2))
    plain = base ** (-2 * k / dim) if rotary.frequencies is None else np.array(rotary.frequencies)
    length = scaling.get("original_max_position_embeddings", 0)
    if kind == "longrope":
        return plain / scaling["long_factor" if scaling["length"] > length else "short_factor"]
    if kind == "proportional":
        return plain / factor * (k < scaling["partial_rotary_factor"] * dim // 2)
    kept: np.ndarray
    if kind == "llama3":
        band = [scaling["low_freq_factor"], scaling["high_freq_factor"]]
        kept = np.interp(length * plain / (2 * np.pi), band, [0, 1])
    elif kind == "yarn":
        betas = np.array([scaling["beta_fast"], scaling["beta_slow"]])
        low, high = dim * np.log(length / (2 * np.pi * betas)) / (2 * np.log(base))
        if scaling["truncate"]:
            low, high = np.floor(low), np.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        kept = 1 - np.clip((k - low) / (high - low or 1e-3), 0, 1)
    else:
        return plain / factor if kind == "linear" else plain
    return kept * plain + (1 - kept) * plain / factor


def _cos_and_sin(problem: Problem, request: Request, rotary: Rotary) -> list[np.ndarray]:
    arrays, where = request.arrays, _positions(problem, request)
    if arrays.cos is not None:
        tables = [each.astype(np.float64) for each in (arrays.cos, arrays.sin)]
        if problem.axes.cos:
            return [spread(problem, "cos", each) for each in tables]
        return [each[where.astype(np.int64)] for each in tables]
    where = where[..., None] if rotary.axes is None else where[..., list(rotary.axes)]
    angles = where * _rotary_frequencies(rotary, problem.encoded)
    return [scalings.amplitude(rotary.scaling) * wave(angles) for wave in (np.cos, np.sin)]


def _nerf(arrays: Arrays, nerf: Nerf) -> np.ndarray:
    factor, order = {
        "paper": (np.pi, "akt"),
        "nerf-code": (1, "kta"),
        "shap-e": (1, "tka"),
        "mip-nerf": (1, "tka"),
        "nerfstudio": (2 * np.pi, "tak"),
    }[nerf.convention]
    points, frequencies = arrays.positions.astype(np.float64), factor * 2.0 ** np.array(nerf.levels)
    angles = points[..., None] * frequencies
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=-1)
    if arrays.level_weights is not None:
        waves *= arrays.level_weights.astype(np.float64)[:, None]
    if arrays.variance is not None:
        waves *= np.exp(-(frequencies**2) * arrays.variance.astype(np.float64)[..., None] / 2)[
            ..., None
        ]
    waves = np.einsum(f"...akt->...{order}", waves)
    waves = waves.reshape(*points.shape[:-1], 2 * points.shape[-1] * len(nerf.levels))
    both = [waves, points] if nerf.convention == "nerfstudio" else [points, waves]
    return np.concatenate(both, axis=-1) if nerf._keeps_input else waves


def _factor(request: Request, number: float) -> float:
    """Returns the scale or the amplitude: the `factor` array if there is one, else `number`."""
    return number if request.arrays.factor is None else float(request.arrays.factor)


def philox(counter: Sequence[ArrayLike], key: Sequence[int]) -> np.ndarray:
    """Returns Philox4x32-10 of a counter of four 32-bit words, with the result's on a last axis."""
    a, b, c, d = np.broadcast_arrays(*(np.array(word, np.uint64, ndmin=1) for word in counter))
    for n in range(10):
        high_a, low_a = divmod(a * 0xD2511F53, 2**32)
        high_c, low_c = divmod(c * 0xCD9E8D57, 2**32)
        first, second = (key[0] + n * 0x9E3779B9) % 2**32, (key[1] + n * 0xBB67AE85) % 2**32
        a, b, c, d = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
    return np.stack([a, b, c, d], axis=-1).astype("<u4")


def _draws(seed: int, shape: Shape) -> np.ndarray:
    """Returns dropout's random 16-bit number for each element of a result."""
    size = math.prod(shape)
    high, low = divmod(np.arange(-(-size // 8)), 2**32)
    words = philox((low, high, 0, 0), divmod(seed % 2**64, 2**32)[::-1])
    return words.view("<u2").reshape(-1)[:size].reshape(shape).astype(np.int64)


def add(problem: Problem, request: Request) -> np.ndarray:
    source, ids = request.arrays.source, request.arrays.ids
    x = (source if ids is None else source[ids]).astype(np.float64)
    total = np.asarray(_factor(request, request.options.scale) * x + _encoding(problem, request))
    if not (drop_below := request.options.drop_below):
        return total
    kept = _draws(int(request.arrays.seed), problem.shape) >= drop_below
    kept = move_channels_last(kept, problem.channel_axis)
    return np.where(kept, total * request.options.gain, 0.0)


def concat(problem: Problem, request: Request) -> np.ndarray:
    x = request.arrays.source.astype(np.float64)
    return np.concatenate([x, _encoding(problem, request)], axis=-1)


def encode(problem: Problem, request: Request) -> np.ndarray:
    return _encoding(problem, request).copy()


def rotate(problem: Problem, request: Request) -> np.ndarray:
    x, rotary = request.arrays.source.astype(np.float64), request.options.encoding
    assert isinstance(rotary, Rotary)
    if (norm := request.options.norm) is not None:
        axes = rotations.mean_axes(request.options, problem)
        x = x / np.sqrt(np.mean(x**2, axes, keepdims=True) + norm.eps)
        if (weight := request.arrays.norm_weight) is not None:
            x = x * (
                rotations.spread_weight(problem, weight).astype(np.float64) + norm.weight_offset
            )
    cos, sin = (rotary.amplitude * each for each in _cos_and_sin(problem, request, rotary))
    channels = problem.first + np.arange(problem.encoded)
    first, second = channels[::2], channels[1::2]
    if rotary.layout == "halves":
        blocks = np.split(channels, np.cumsum(rotary.blocks or [], dtype=int)[:-1])
        first, second = np.concatenate([each.reshape(2, -1) for each in blocks], axis=1)
    result = x.copy()
    for own, other, sign in ((first, second, -1), (second, first, 1)):
        k = own - problem.first if cos.shape[-1] == problem.encoded else slice(None)
        result[..., own] = x[..., own] * cos[..., k] + sign * x[..., other] * sin[..., k]
    return result


def features(problem: Problem, request: Request) -> np.ndarray:
    encoding, arrays = request.options.encoding, request.arrays
    if isinstance(encoding, Nerf):
        return _nerf(arrays, encoding)
    assert isinstance(encoding, Fourier)
    angles = arrays.positions.astype(np.float64) @ arrays.fourier_weights.astype(np.float64).T
    angles += 0 if arrays.phase is None else arrays.phase.astype(np.float64)
    waves = _columns(angles, encoding.layout, encoding.cos_first)
    return _factor(request, request.options.amplitude) * waves[..., : problem.encoded]


def harmonics(problem: Problem, request: Request) -> np.ndarray:
    x, y, z = np.moveaxis(request.arrays.positions.astype(np.float64), -1, 0)
    result = np.empty(problem.shape)
    for n in range(math.isqrt(problem.encoded)):
        for m in range(n + 1):
            norm = (2 * n + 1) / (4 * np.pi) * math.factorial(n - m) / math.factorial(n + m)
            legendre = np.polynomial.Legendre.basis(n).deriv(m)
            polar = math.sqrt(norm) * (-1) ** m * (legendre(z) if m < n else legendre.coef[0])
            around = math.sqrt(2) * (x + 1j * y) ** m if m else 1 + 0j
            result[..., n * n + n - m] = polar * around.imag
            result[..., n * n + n + m] = polar * around.real
    return result


def hash_features(problem: Problem, request: Request) -> np.ndarray:
    grid, arrays = request.options.encoding, request.arrays
    assert isinstance(grid, HashGrid) and arrays.direction is None
    points, table = (
        arrays.positions.reshape(-1, grid.in_dim),
        arrays.params.reshape(-1, grid.features),
    )
    result = np.zeros((len(points), grid.levels, grid.features))
    for k, level in enumerate(grid._levels):
        # The formula rounds the place and its fraction to float32, unless the points are float64.
        place = level.scale * points.astype(np.float64) + 0.5
        place = place if points.dtype == np.float64 else place.astype(np.float32)
        t, place = (each.astype(np.float64) for each in (place - np.floor(place), place))
        t = t * t * (3 - 2 * t) if grid.interpolation == "smoothstep" else t
        lowest = np.nan_to_num(np.floor(place)).clip(-(2**31), 2**31 - 1).astype(np.int64)
        for corner in itertools.product((0, 1), repeat=grid.in_dim):
            v = (lowest + corner).astype(np.uint32)
            if level.hashed:
                primes = np.array([1, 2654435761, 805459861, 3674653429][: grid.in_dim], np.uint32)
                index = np.bitwise_xor.reduce(v * primes, axis=-1)
            else:
                strides = np.uint32(level.resolution) ** np.arange(grid.in_dim, dtype=np.uint32)
                index = (v * strides).sum(-1, dtype=np.uint32)
            row = table[level.first + index.astype(np.int64) % level.rows].astype(np.float64)
            result[:, k] += np.where(corner, t, 1 - t).prod(-1)[:, None] * row
    if arrays.level_weights is not None:
        result *= arrays.level_weights.astype(np.float64)[:, None]
    return result.reshape(problem.shape)


@np.errstate(invalid="ignore", over="ignore")
def evaluate(problem: Problem, request: Request) -> np.ndarray:
    """Returns the float64 result of a checked request whose arrays are NumPy arrays."""
    formula = request.options.operation.formula
    assert formula is not None, "a gradient runs where its data is, whatever backend was asked for"
    return np.moveaxis(formula(problem, normalized(problem, request)), -1, problem.channel_axis)
