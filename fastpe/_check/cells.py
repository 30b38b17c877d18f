"""Runs one operation's calls in one place, which fills one cell of the table."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

import fastpe

from .._call.names import Array
from .calls import Prepared
from .expected import Expected, mismatch
from .places import Place

#: What a pass gives for each array: its name, the array, the right values and the allowed error.
_Found = Iterator[tuple[str, Array, np.ndarray, float]]

_expected = functools.cache(Expected)


def explain(error: Exception) -> str:
    """Returns an exception, and the line that raised it."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    where = "/".join(Path(last.filename).parts[-2:])
    return f"{type(error).__name__}: {str(error).strip()} ({where}:{last.lineno})"


def _inputs(place: Place, expected: Expected) -> dict[str, Array]:
    return {
        name: place.put(array, expected.dtype if array.dtype.kind == "f" else array.dtype.name)
        for name, array in expected.arrays.items()
    }


def _forward(place: Place, expected: Expected) -> _Found:
    function = functools.partial(expected.call.run, fastpe, backend=place.backend)
    results = place.forward(function, _inputs(place, expected))
    names = ["the result"] if len(results) == 1 else ["the first result", "the second result"]
    for name, got, exact in zip(names, results, expected.results, strict=True):
        yield name, got, exact, expected.error(place.portable)


def _backward(place: Place, expected: Expected) -> _Found:
    if place.backward is None or not expected.call.how.backward:
        return
    fixed = _inputs(place, expected)
    varied = {name: fixed.pop(name) for name in expected.gradients}
    function = functools.partial(expected.call.run, fastpe, backend=place.backend, **fixed)
    upstream = [place.put(each, expected.dtype) for each in expected.upstream]
    got = place.backward(function, varied, upstream)
    for name, gradient in expected.gradients.items():
        error = expected.gradient_error(name, place.portable)
        yield f"the gradient of {name}", got[name], gradient.exact, error


def _faults(
    run: Callable[[Place, Expected], _Found], place: Place, call: Prepared, dtype: str
) -> Iterator[str]:
    try:
        for name, got, exact, error in run(place, _expected(call, dtype)):
            if str(got.dtype).removeprefix("torch.") != dtype:
                yield f"{name} has dtype {got.dtype}"
            elif fault := mismatch(place.get(got).astype(np.float64), exact, error, dtype):
                yield f"{name} {fault}"
    except Exception as raised:
        yield explain(raised)


def failures(place: Place, calls: Sequence[Prepared]) -> list[str]:
    """Returns a description of each pass that went wrong."""
    failed = []
    for call in calls:
        dtype = place.substitutes.get(call.how.dtype, call.how.dtype)
        for direction, run in (("forward", _forward), ("backward", _backward)):
            # A kernel's first call is planned in Python, and the next is replayed by native code.
            again = [] if place.portable else [f"{direction}, repeated"]
            for attempt in (direction, *again):
                if faults := list(_faults(run, place, call, dtype)):
                    failed.append("\n    ".join([f"{attempt}: {dtype} {call}", *faults]))
                    break
    return failed
