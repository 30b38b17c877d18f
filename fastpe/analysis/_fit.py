"""Estimates of a table's base, start and amplitude, given the order of its columns.

Read as cosine + i sine, pair k of row p is `amplitude * exp(i * (p + start) * exp(-k * decay))`.
Its modulus gives the amplitude, and its phase gives the start. The angle by which it rotates from
row to row gives the decay, and so the base.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from ..encodings import Sinusoidal
from ._pairs import exponent_divisor, pair_columns
from ._stored import StoredTable

MAX_START = 2**16
_STARTS_TRIED = 8
# The number of Gauss-Newton steps. Each doubles the number of correct digits.
_STEPS = 3
# A base must fit in float32, whose largest value is about exp(88).
_MAX_LOG_BASE = 80


def _wrap(angle: np.ndarray) -> np.ndarray:
    return np.asarray((angle + np.pi) % (2 * np.pi) - np.pi)


def _pairs(table: StoredTable, order: Sinusoidal, rows: np.ndarray) -> np.ndarray:
    """Returns the given rows with each pair of columns as one number, cosine + i sine."""
    sines, cosines = pair_columns(order, table.dim)
    values = table.values[rows]
    return np.asarray(values[:, cosines] + 1j * values[:, sines])


def _fit_phases(pairs: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fits a line to each pair's phase, and returns its frequency and its phase at the mean row."""
    gaps = np.diff(rows)
    steps = (pairs[1:] * pairs[:-1].conj())[gaps == gaps.min()].sum(axis=0)
    # With a base below 1, frequencies rise past pi radians a row, so they must be unwrapped.
    rough = np.unwrap(np.angle(steps)) / gaps.min()
    centred = rows - rows.mean()
    rest = np.unwrap(np.angle(pairs * np.exp(-1j * np.outer(centred, rough))), axis=0)
    return rough + centred @ rest / (centred @ centred), rest.mean(axis=0)


def _decay(frequencies: np.ndarray) -> float:
    """Returns the slope of -log(frequency). Fast pairs weigh more, as they are measured best."""
    k = np.flatnonzero(frequencies > 0)
    weights = k * frequencies[k] ** 2
    return float(-(weights @ np.log(frequencies[k])) / (weights @ k))


def _starts(
    table: StoredTable, frequencies: np.ndarray, phases: np.ndarray
) -> list[tuple[int, int, float]]:
    """Returns the likeliest (start, sign of the amplitude, decay), smallest start first."""
    middle, k = table.head.mean(), np.arange(len(phases))
    # The first frequency is 1 for every base, so its phase rules out all but a few hundred starts.
    starts = np.arange(-MAX_START, MAX_START + 1)
    half_turns = (phases[0] - middle - starts) / np.pi
    close = np.abs(half_turns - half_turns.round()) * np.pi < 2 * table.rounding + 1e-5
    starts, flipped = starts[close], half_turns[close].round() % 2

    position, wanted = (starts + middle)[:, None], phases - np.pi * flipped[:, None]
    decay, spread = np.full(len(starts), _decay(frequencies)), table.head.var()
    for _ in range(_STEPS + 1):
        predicted = np.exp(-np.outer(decay, k))
        phase_error, rate_error = _wrap(wanted - position * predicted), frequencies - predicted
        gradient = (k * predicted * (position * phase_error + spread * rate_error)).sum(axis=1)
        decay -= gradient / ((k * predicted) ** 2 * (position**2 + spread)).sum(axis=1)
    misfit = (phase_error**2 + spread * rate_error**2).sum(axis=1)
    # A short, narrow table fits many starts, and then the smallest is the one to believe.
    chosen = {*np.argsort(misfit)[:_STARTS_TRIED], *np.argsort(np.abs(starts))[:1]}
    return [
        (int(starts[i]), -1 if flipped[i] else 1, float(decay[i]))
        for i in sorted(chosen, key=lambda i: (abs(starts[i]), misfit[i]))
    ]


def _refine(table: StoredTable, guess: Sinusoidal) -> Sinusoidal | None:
    """Refines the base and the amplitude by least squares, or returns None if the fit diverges.

    The less that rounding can have moved a value, the more weight it has.
    """
    sines, cosines = pair_columns(guess, table.dim)
    divisor, k = exponent_divisor(guess, table.dim), np.arange(table.dim // 2)
    log_base, amplitude = np.log(guess.base), guess.amplitude
    for rows in (table.head, np.union1d(table.head, table.sample)):
        pairs, tolerance = _pairs(table, guess, rows), table.tolerance(guess, rows)
        weights = 1 / np.stack([tolerance[:, cosines], tolerance[:, sines]])
        for _ in range(_STEPS):
            angle = np.outer(rows + guess.start, np.exp(-k * log_base / divisor))
            wave = np.exp(1j * angle)
            terms = (-1j * amplitude * wave * angle * k / divisor, wave, pairs - amplitude * wave)
            system = np.stack([(np.stack([z.real, z.imag]) * weights).ravel() for z in terms])
            if not np.isfinite(system).all():
                return None
            step = np.linalg.lstsq(system[:2].T, system[2], rcond=None)[0]
            log_base, amplitude = log_base + step[0], amplitude + step[1]
    if not abs(log_base) < _MAX_LOG_BASE:
        return None
    return dataclasses.replace(guess, base=np.exp(log_base), amplitude=amplitude)


def estimates(table: StoredTable, order: Sinusoidal) -> Iterator[Sinusoidal]:
    """Yields unverified encodings that have the layout, cos_first and freq_shift of `order`."""
    pairs = _pairs(table, order, table.head)
    size = np.abs(pairs).mean()
    if not np.abs(np.abs(pairs) - size).max() < 0.1 * size:
        return
    frequencies, phases = _fit_phases(pairs, table.head)
    if abs(frequencies[0] - 1) > 0.1:
        return
    for start, sign, decay in _starts(table, frequencies, phases):
        log_base = decay * exponent_divisor(order, table.dim)
        if abs(log_base) < _MAX_LOG_BASE:
            rough = {"base": np.exp(log_base), "amplitude": sign * size, "start": start}
            refined = _refine(table, dataclasses.replace(order, **rough))
            if refined is not None:
                yield refined
