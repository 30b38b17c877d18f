"""Helpers for building the inputs and the contenders of a benchmark case."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fastpe._arrays.dtypes import numpy_dtype
from fastpe._benchmark.contest import CHECKED_TOKENS, Calls, Setting, installed, pytorch
from fastpe._call.names import Array


def random(setting: Setting, *shape: int) -> Array:
    torch = pytorch()
    tensor = torch.empty(shape, dtype=getattr(torch, setting.dtype), device=setting.device)
    return tensor.uniform_(-1, 1)


def compiled(function: Callable[..., Array], *arguments: object) -> Callable[[], Array]:
    fast = pytorch().compile(function, dynamic=False)
    return lambda: fast(*arguments)


def last_tokens(shape: tuple[int, ...]) -> tuple[object, int]:
    """Returns the index of the last few tokens of the last batch row, and their first position.

    Those have the angles with the largest errors.
    """
    first = max(shape[-2] - CHECKED_TOKENS, 0)
    return (*[-1] * (len(shape) - 2), slice(first, None)), first


class ArrayCopy(NamedTuple):
    """An input as a NumPy or CuPy array, with that library's name and module."""

    name: str
    module: ModuleType
    array: Array


def array_copy(setting: Setting, tensor: Array) -> ArrayCopy | None:
    """Returns a copy of the tensor in NumPy or, on a GPU, in CuPy.

    If `tensor` is None, the array holds random values. The result is None if the library is not
    installed, or if the tensor is bfloat16, which cannot be converted.
    """
    name = "NumPy" if setting.device == "cpu" else "CuPy"
    if not installed(name.lower()) or (setting.dtype == "bfloat16" and tensor is not None):
        return None
    xp = importlib.import_module(name.lower())
    if tensor is not None:
        return ArrayCopy(name, xp, xp.array(tensor.numpy() if name == "NumPy" else tensor))
    host = np.random.default_rng(0).random(setting.shape, np.float32) * 2 - 1
    return ArrayCopy(name, xp, xp.asarray(host.astype(numpy_dtype(setting.dtype))))


def with_baseline(
    baseline: str, setting: Setting, like: Array, ours: Callable[..., Array]
) -> Calls:
    """Returns two contenders: `ours(out)`, and a baseline that writes as many bytes.

    The baseline is a "copy" or a "fill". It shows the speed that memory allows.
    """
    out, source = ours(None), like.new_empty(0)
    if baseline == "copy":
        source = like if like.shape == out.shape else random(setting, *out.shape)
    target = out if setting.out else None
    measure = (lambda: out.copy_(source)) if baseline == "copy" else lambda: out.fill_(1)
    return {"fastpe": lambda: ours(target), baseline: measure}


def with_backward(leaf: Array, gradient: Array, **forwards: Callable[[], Array]) -> Calls:
    """Returns a contender for each forward pass, which runs it and returns the leaf's gradient."""
    leaf.requires_grad_()
    grad = pytorch().autograd.grad

    def both(forward: Callable[[], Array]) -> Callable[[], Array]:
        return lambda: grad(forward(), leaf, gradient)[0]

    return {name: both(forward) for name, forward in forwards.items()}
