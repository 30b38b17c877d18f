"""Finds the places where a call can run here. A place is an array library on a backend or device.

A library is imported only by the function that lists its places.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._call.names import Array
from .._run import backends
from . import streams
from .streams import Arrays, Function, Results

_NO_BFLOAT16 = {"bfloat16": "float16"}
_NO_FLOAT64 = {"float64": "float32"}


def _directly(function: Function, arrays: Arrays) -> Results:
    return function(**arrays)


class Place(NamedTuple):
    """One column of the table."""

    name: str
    library: str
    #: Moves a host array here, as the named dtype.
    put: Callable[[np.ndarray, str], Array]
    #: Returns an array's values on the host.
    get: Callable[[Array], np.ndarray]
    #: What runs here in place of each dtype that may be missing.
    substitutes: Mapping[str, str]
    backend: str | None = None
    portable: bool = False
    forward: Callable[[Function, Arrays], Results] = _directly
    #: Returns the gradients of the arrays, given those of the results. It is None without autograd.
    backward: Callable[[Function, Arrays, Sequence[Array]], Arrays] | None = None


def _with_streams(gpus: list[Place], library: object, *ways: Callable[..., Results]) -> list[Place]:
    """Adds a side stream and a graph on the first GPU, which run only the forward pass."""
    return gpus + [
        gpu._replace(name=name, forward=functools.partial(way, library), backward=None)
        for gpu in gpus[:1]
        for name, way in zip(("stream", "graph"), ways, strict=True)
    ]


def _of_numpy(backend: str) -> Place:
    portable = backend == "portable"
    return Place(backend, "numpy", np.array, np.asarray, _NO_BFLOAT16, backend, portable)


def _torch() -> list[Place]:
    import torch

    def backward(function: Function, arrays: Arrays, upstream: Sequence[Array]) -> Arrays:
        leaves = {name: array.detach().requires_grad_() for name, array in arrays.items()}
        gradients = torch.autograd.grad(function(**leaves), list(leaves.values()), upstream)
        return dict(zip(leaves, gradients, strict=True))

    def on(device: str) -> Place:
        def put(array: np.ndarray, dtype: str) -> Array:
            return torch.tensor(array, dtype=getattr(torch, dtype)).to(device)

        return Place(
            device, "torch", put, lambda a: a.cpu().double().numpy(), {}, backward=backward
        )

    places = [on("cpu"), on("cpu")._replace(name="portable", backend="portable", portable=True)]
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        return places
    devices = [on(f"{accelerator.type}:{n}") for n in range(torch.accelerator.device_count())]
    if accelerator.type != "cuda" or torch.version.hip:  # PyTorch also calls ROCm "cuda".
        return places + [each._replace(portable=True, substitutes=_NO_FLOAT64) for each in devices]
    if backends.why_no_cuda():
        return places
    return places + _with_streams(devices, torch, streams.torch_stream, streams.torch_graph)


def _cupy() -> list[Place]:
    if backends.why_no_cuda():
        return []
    import cupy

    def on(device: int) -> Place:
        def put(array: np.ndarray, dtype: str) -> Array:
            with cupy.cuda.Device(device):
                return cupy.asarray(array.astype(dtype))

        return Place(f"cuda:{device}", "cupy", put, lambda array: array.get(), _NO_BFLOAT16)

    devices = [on(n) for n in range(cupy.cuda.runtime.getDeviceCount())]
    return _with_streams(devices, cupy, streams.cupy_stream, streams.cupy_graph)


def _jax() -> list[Place]:
    # Otherwise JAX takes three quarters of a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    def put(array: np.ndarray, dtype: str) -> Array:
        return jax.device_put(array.astype(jax.numpy.dtype(dtype)))

    def backward(function: Function, arrays: Arrays, upstream: Sequence[Array]) -> Arrays:
        def pull_back(at: Arrays, gradients: Results) -> Arrays:
            return jax.vjp(lambda given: function(**given), at)[1](gradients)[0]

        return jax.jit(pull_back)(arrays, tuple(upstream))

    name = jax.default_backend()
    return [Place(name, "jax", put, np.asarray, _NO_FLOAT64, portable=True, backward=backward)]


def find() -> tuple[list[Place], dict[str, Exception]]:
    """Returns the places, and the error of each library that is installed but does not start."""
    places, broken = [_of_numpy("cpu"), _of_numpy("portable")], {}
    for library, listing in (("torch", _torch), ("cupy", _cupy), ("jax", _jax)):
        try:
            places += listing()
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == library):
                broken[library] = error
    # Where no library has arrays on the GPU, host arrays go there and back.
    has_arrays = any(each.name == "cuda:0" and not each.portable for each in places)
    if not has_arrays and not backends.why_no_cuda():
        places.insert(2, _of_numpy("cuda"))
    return places, broken
