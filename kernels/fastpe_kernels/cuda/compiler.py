"""Compiles kernels to machine code without using the driver.

Numba makes PTX of a kernel, and nvJitLink makes a cubin of that. Both are kept in the disk cache,
and a hit there imports no compiler.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import loading, store
from ..errors import BackendError
from ..plan import Variant, unflatten
from .arguments import Arguments, Both, KernelConfig

INSTALL = 'install fastpe with its "cuda13" or "cuda12" extra, to match the NVIDIA driver'
#: The pip packages that turn our source into a cubin. Their versions are part of the cache's key.
_TOOLS = (
    "numba", "numba-cuda", "cuda-core", "cuda-bindings", "nvidia-nvvm", "nvidia-nvjitlink",
    "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12", "llvmlite",
)  # fmt: skip


class Image(NamedTuple):
    ptx: str
    cubin: bytes

    @property
    def entry(self) -> str:
        return re.findall(r"\.entry (\S+?)\(", self.ptx)[0]

    @property
    def words(self) -> tuple[int, ...]:
        """The indices of the words of `Arguments`, or of `Both`, that the kernel takes."""
        return tuple(map(int, re.findall(r"\.param \.u64 \w+_param_(\d+)", self.ptx)))


def installed() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


@contextlib.contextmanager
def _row_stack() -> Iterator[None]:
    """Supplies `np.row_stack`, which numba-cuda refers to as it starts and NumPy 2.5 dropped."""
    missing = "row_stack" not in vars(np)
    if missing:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        yield
    finally:
        if missing:
            del vars(np)["row_stack"]


def _without_unread_parameters(ptx: str) -> str:
    """Returns the PTX without the declarations of parameters that it never reads.

    Most kernels read about a fifth of their words, and a small launch waits for each cache line of
    its parameters.
    """
    read = sorted(set(re.findall(r"\[(\w+_param_(\d+))\b", ptx)), key=lambda found: int(found[1]))
    declared = ",\n".join(f"\t.param .u64 {name}" for name, _ in read)
    return re.sub(r"(\.entry \w+\()[^)]*", lambda found: f"{found[1]}\n{declared}\n", ptx)


def _require_tools() -> None:
    if not installed():
        raise BackendError(f"compiling a CUDA kernel needs numba-cuda: {INSTALL}")
    # Without nvJitLink, cuda.core turns to the driver's linker. That needs a current context, and
    # the thread that compiles has none.
    try:
        from cuda.bindings import nvjitlink

        nvjitlink.version()
    except Exception as error:
        raise BackendError(
            f"compiling a CUDA kernel needs nvJitLink 12.3 or later: {INSTALL}"
        ) from error


def _compile(variant: Variant, config: KernelConfig, architecture: int) -> bytes:
    _require_tools()
    try:
        with _row_stack():
            import numba
            from cuda.core import Program, ProgramOptions
            from numba import cuda

            from . import kernel, lengthwise, norm, permuted, points, primitives, pullback

            gpu = primitives.Gpu(architecture, aligned=config.align != 1)
            module = pullback if variant.combine.reduces else norm if variant.norm else kernel
            module = permuted if config.transposed else lengthwise if config.tokens else module
            module = points if variant.by_points else module
            function = module.build(variant, config, gpu)
            signature = (numba.typeof(unflatten(Both if config.joined else Arguments, np.int64)),)
            ptx, _ = cuda.compile_ptx(function, signature, cc=divmod(architecture, 10))
        # Numba's name for the kernel spells out every argument, in 600 characters that profilers
        # would show.
        ptx = ptx.rstrip("\0").replace(Image(ptx, b"").entry, function.__name__)
        ptx = _without_unread_parameters(ptx)
        program = Program(ptx, "ptx", ProgramOptions(arch=f"sm_{architecture}"))
        return bytes(ptx.encode() + b"\0" + program.compile("cubin").code)
    except Exception as error:
        raise BackendError(
            f"the CUDA compiler failed for sm_{architecture} ({type(error).__name__}: {error}). "
            f"If a library is missing or too old, {INSTALL}."
        ) from error


@loading.once
def toolkit() -> tuple[object, ...]:
    """Returns a key that identifies the installed compiler, without loading it.

    The compiler may be pip's, conda's or the system's.
    """
    from importlib import metadata

    found: list[object] = [
        (name, each.version) for name in _TOOLS for each in metadata.distributions(name=name)
    ]
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    for home in filter(None, [*homes, sys.prefix, "/usr/local/cuda"]):
        for library in sorted(Path(home).glob("nvvm/*/*nvvm*")):
            with contextlib.suppress(OSError):  # The library may be a broken link.
                found.append((str(library.resolve()), library.stat().st_size))
    return tuple(found)


@loading.once
def image(variant: Variant, config: KernelConfig, architecture: int) -> Image:
    """Returns the compiled kernel, from the disk cache if it is there.

    The driver has no part in making a cubin, and so none in the key. A machine with no GPU can
    therefore fill the cache for one that has.
    """
    key = (variant, config, architecture, toolkit())
    stored = store.fetch("cuda", key, lambda: _compile(variant, config, architecture))
    ptx, _, cubin = stored.partition(b"\0")
    return Image(ptx.decode(), cubin)
