"""Runs a call on a side stream or through a CUDA graph, so that a stray launch gives wrong values.

On a side stream, the inputs are zeros until that stream has finished some slow work, so a kernel on
any other stream reads zeros. With a graph, the results are overwritten with NaN after the capture,
so only a kernel that was captured restores them.

Each function takes the library first. It also calls once beforehand, since a first call compiles.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from types import ModuleType

import numpy as np

from .._call.names import Array

Results = tuple[Array, ...]
Function = Callable[..., Results]
Arrays = Mapping[str, Array]


def torch_stream(torch: ModuleType, function: Function, arrays: Arrays) -> Results:
    function(**arrays)
    late = {name: torch.zeros_like(array) for name, array in arrays.items()}
    ballast, stream = torch.zeros(1 << 24, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(200):  # This takes several milliseconds, even on the fastest cards.
            ballast.sin_()
        for name, array in arrays.items():
            late[name].copy_(array)
        results = function(**late)
    stream.synchronize()
    return results


def torch_graph(torch: ModuleType, function: Function, arrays: Arrays) -> Results:
    function(**arrays)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(**arrays)
    for result in results:
        result.fill_(np.nan)
    graph.replay()
    torch.cuda.synchronize()
    return results


def cupy_stream(cupy: ModuleType, function: Function, arrays: Arrays) -> Results:
    function(**arrays)
    late = {name: cupy.zeros_like(array) for name, array in arrays.items()}
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.launch_host_func(time.sleep, 0.02)
        for name, array in arrays.items():
            late[name][...] = array
        results = function(**late)
        stream.synchronize()
    return results


def cupy_graph(cupy: ModuleType, function: Function, arrays: Arrays) -> Results:
    results = function(**arrays)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            # The first results are used again, since CuPy's pool may not grow during a capture.
            function(**arrays, out=results if len(results) > 1 else results[0])
        finally:
            graph = stream.end_capture()
        for result in results:
            result.fill(np.nan)
        graph.launch()
        stream.synchronize()
    return results
