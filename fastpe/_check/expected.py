"""The right answers to a call, which come from `fastpe.reference` alone, and their bounds."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import reference
from .calls import Prepared

#: The largest relative error of one rounding to each dtype.
_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-53}
#: Central differences with this step are right to well within `_DIFFERENCE_ERROR` of their size.
_STEP = 2.0**-20
_DIFFERENCE_ERROR = 1e-8


class Gradient(NamedTuple):
    exact: np.ndarray
    #: The most terms that add up to one element, and the largest sum of their absolute values.
    terms: int
    size: float


def _rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """Returns nearby float64 values that `dtype` holds exactly. Integers and bools are kept."""
    if values.dtype.kind != "f":
        return values
    if dtype == "bfloat16":  # NumPy lacks this dtype, which is the upper half of a float32.
        return (values.astype("f4").view("u4") >> 16 << 16).view("f4").astype("f8")
    return values.astype(dtype).astype("f8")


class Expected:
    """The inputs of a call in one dtype, and all that the reference says about them."""

    def __init__(self, call: Prepared, dtype: str) -> None:
        self.call, self.dtype = call, dtype
        self.arrays = {name: _rounded(array, dtype) for name, array in call.arrays.items()}
        self.results = call.run(reference, **self.arrays)
        rng = np.random.default_rng(1)
        #: The gradients of the results, with which the backward pass starts.
        self.upstream = [_rounded(rng.uniform(-1, 1, r.shape), dtype) for r in self.results]

    @functools.cached_property
    def gradients(self) -> dict[str, Gradient]:
        return {
            name: _differences(self.call, self.arrays, name, self.upstream)
            for name, array in self.arrays.items()
            if array.dtype.kind == "f"
        }

    def error(self, portable: bool) -> float:
        """Returns the bound of docs/accuracy.md on a result, before its rounding to the dtype."""
        # The second term is the reference's own error, as it rounds each angle to float64.
        error = (2e-15 if self.dtype == "float64" else 3e-7) + 4e-16 * self.call.how.reach
        if portable and "weights" in self.arrays:  # This backend sums Fourier angles in float32.
            points, weights, phase = (abs(self.arrays[k]) for k in ("points", "weights", "phase"))
            error += (points.shape[-1] + 3) * 6e-8 * (points @ weights.T + phase).max()
        return self.call.how.products * error

    def gradient_error(self, name: str, portable: bool) -> float:
        """Each term of a gradient may be as wrong as a result, and each addition rounds."""
        _, terms, size = self.gradients[name]
        adding = terms * _ROUNDING["float64" if self.dtype == "float64" else "float32"]
        return size * (self.error(portable) + adding + _DIFFERENCE_ERROR)


def _differences(
    call: Prepared, arrays: Mapping[str, np.ndarray], name: str, upstream: Sequence[np.ndarray]
) -> Gradient:
    """Returns every element of one array's gradient, by central differences of the reference."""
    array = arrays[name]
    # If the array has a row for each token of a result, no token affects another. A channel can
    # then be moved in all tokens at once. Any other array is moved one element at a time.
    by_token = any(each.shape[:-1] == array.shape[:-1] for each in upstream)
    tokens = array.shape[:-1] if by_token else ()
    exact, count, size = np.empty(array.shape), 0, 0.0
    for index in np.ndindex(array.shape[len(tokens) :]):
        step = np.zeros(array.shape)
        step[..., *index] = _STEP
        above, below = (call.run(reference, **{**arrays, name: array + s}) for s in (step, -step))
        changes = [
            (gradient * (high - low) / (2 * _STEP)).reshape(*tokens, -1)
            for gradient, high, low in zip(upstream, above, below, strict=True)
            if gradient.shape[: len(tokens)] == tokens
        ]
        terms = np.concatenate(changes, axis=-1)
        exact[..., *index] = terms.sum(-1)
        count = max(count, (terms != 0).sum(-1).max())
        size = max(size, abs(terms).sum(-1).max())
    return Gradient(exact, count, size)


def mismatch(got: np.ndarray, exact: np.ndarray, error: float, dtype: str) -> str | None:
    """Says how `got` differs from `exact`, if by more than `error` and one rounding to `dtype`."""
    if got.shape != exact.shape:
        return f"has shape {got.shape}, not {exact.shape}"
    subnormal = 2.0**-25 if dtype == "float16" else 0.0
    allowed = error + _ROUNDING[dtype] * (abs(exact) + error) + subnormal
    excess = abs(got - exact) / allowed
    wrong = np.count_nonzero(~(excess <= 1))  # Written this way, a NaN counts as wrong.
    if not wrong:
        return None
    worst = tuple(map(int, np.unravel_index(excess.argmax(), exact.shape)))
    return (
        f"is wrong in {wrong} of {exact.size} values: {list(worst)} is {got[worst]}, "
        f"not {exact[worst]} within {allowed[worst]:.2g}"
    )
