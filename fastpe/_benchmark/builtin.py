"""The contest of any row of `CASES`: fastpe against a copy, and against hand-written code."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import numpy as np

import fastpe

from .._arrays.dtypes import numpy_dtype
from .._call.names import Array
from .._cases import CASES, Arguments
from .by_hand import FORMULAS
from .contest import CHECKED_TOKENS, Calls, Contest, Setting, installed, pytorch, values


def _libraries(setting: Setting) -> dict[str, ModuleType]:
    """Returns the installed libraries that can hold the setting's arrays, by their names."""
    own = "NumPy" if setting.device == "cpu" else "CuPy"
    usable = [own] * (setting.dtype != "bfloat16" or not installed("torch"))
    names = [name for name in ("torch", *usable) if installed(name.lower())]
    return {name: importlib.import_module(name.lower()) for name in names} or {"torch": pytorch()}


def _put(setting: Setting, xp: ModuleType, array: np.ndarray) -> Array:
    """Returns a NumPy array in that library, with any real numbers in the setting's dtype."""
    is_real = array.dtype.kind == "f"
    if xp.__name__ == "torch":
        dtype = getattr(xp, setting.dtype) if is_real else None
        return xp.from_numpy(array).to(setting.device, dtype)
    return xp.asarray(array.astype(numpy_dtype(setting.dtype), copy=False) if is_real else array)


def _in_library(
    setting: Setting, name: str, xp: ModuleType, given: Arguments, ours: str
) -> tuple[Calls, Arguments]:
    """Returns the contenders on one library's arrays, and the arguments as it holds them."""
    put = functools.partial(_put, setting, xp)
    given = {key: put(each) if hasattr(each, "shape") else each for key, each in given.items()}
    function: Callable[..., Array] = getattr(fastpe, CASES[setting.operation].function)
    if function is fastpe.encode:  # Its result's dtype comes from no array.
        function = functools.partial(function, dtype=put(np.zeros(1)).dtype)
    result = function(**given)
    out = xp.empty_like(result) if setting.out else None
    calls: Calls = {ours: lambda: function(**given, out=out)}
    if ours == "fastpe":
        spare = xp.empty_like(result)
        calls["copy"] = lambda: spare.__setitem__(..., result)
    if setting.operation in FORMULAS:
        formula, *arrays = FORMULAS[setting.operation](xp, put, **given, out=out)
        calls[name] = lambda: formula(*arrays)
        if name == "torch" and out is None:
            compiled = xp.compile(formula, dynamic=False)
            calls["torch.compile"] = lambda: compiled(*arrays)
    return calls, given


def contest(setting: Setting) -> Contest:
    case, rng = CASES[setting.operation], np.random.default_rng(0)
    given = case.arguments(lambda *shape: 2 * rng.random(shape, np.float32) - 1, *setting.shape)
    calls: Calls = {}
    for name, xp in _libraries(setting).items():
        found, held = _in_library(
            setting, name, xp, given, f"fastpe ({name})" if calls else "fastpe"
        )
        calls |= found

    # The reference gets only the first few tokens of the first sequence, to save time and memory.
    *batch, length = setting.shape[: -case.token_sizes]
    few = (*[1] * len(batch), min(length, CHECKED_TOKENS), *setting.shape[-case.token_sizes :])
    # A hash grid rounds float32 points otherwise than float64 ones, so they must not be widened.
    dtype = "float64" if setting.dtype == "float64" else "float32"
    small = case.arguments(lambda *shape: np.zeros(shape, dtype), *few)
    for key, each in small.items():
        if hasattr(each, "shape"):
            small[key] = values(held[key][tuple(map(slice, each.shape))]).astype(each.dtype)
    exact = getattr(fastpe.reference, case.function)(**small)
    moved = 2 * calls["fastpe"]().nbytes
    # A graph of torch's could not capture CuPy's calls, so a GPU is always timed by events.
    return Contest(calls, moved, exact, tuple(map(slice, exact.shape)), method="events")
