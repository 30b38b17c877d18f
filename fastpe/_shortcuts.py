"""Repeating a call on an array like one seen before, with a new offset and nothing to check.

Decoding makes such a call for every token, and its time is all overhead.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Any

from numpy import ndarray

from fastpe_kernels import memo
from fastpe_kernels.plan import Launch

from ._arrays import LIBRARIES, library_of
from ._request import Array

_known = memo.cache()


def _signature(x: Array) -> Hashable:
    if type(x) is ndarray:
        return x.shape, x.strides, x.dtype
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_compiling():
        return None
    library = LIBRARIES.get(type(x))
    return library and library.signature(x)


def repeat(x: Array, offset: Any, settings: tuple[Any, ...]) -> Array | None:
    """The result, if a call with these settings has been learnt for arrays like x."""
    # NumPy's signature again, as a call would add a tenth to the whole time.
    signature = (x.shape, x.strides, x.dtype) if type(x) is ndarray else _signature(x)
    if signature is None or type(offset) is not int or not -(2**40) <= offset <= 2**40:
        return None
    try:
        run = _known.get((signature, settings))
    except TypeError:  # a learned table, or a bad argument
        return None
    return run and run(x, offset)


def _signatures(arrays: tuple[Array, ...]) -> tuple[Hashable, ...] | None:
    signatures = tuple([0 if each is None else _signature(each) for each in arrays])
    return None if None in signatures else signatures


def repeat_with(arrays: tuple[Array, ...], offset: Any, settings: tuple[Any, ...]) -> Array | None:
    """As `repeat`, for the first few of `Arrays`' fields, all on one device."""
    signatures = _signatures(arrays)
    if signatures is None or type(offset) is not int or not -(2**40) <= offset <= 2**40:
        return None
    try:
        run = _known.get((signatures, settings))
    except TypeError:
        return None
    return run and run(arrays, offset)


def learn_with(
    arrays: tuple[Array, ...], settings: tuple[Any, ...], run: Callable[..., Array]
) -> None:
    if (signatures := _signatures(arrays)) is not None:
        memo.remember(_known, (signatures, settings), run)


def learn(x: Array, settings: tuple[Any, ...], launch: Launch, start: int) -> None:
    if (signature := _signature(x)) is not None:
        memo.remember(_known, (signature, settings), library_of(x).shortcut(x, launch, start))
