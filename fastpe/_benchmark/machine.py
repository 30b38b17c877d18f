"""What fastpe finds on this machine, for `fastpe info` and for benchmark reports."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import re
from pathlib import Path

from .. import __version__
from .._run import backends

_PACKAGES = ["numpy", "numba", "numba-cuda", "torch", "jax", "cupy-cuda12x", "cupy-cuda13x"]
_PACKAGES += ["positional-encodings", "scikit-learn", "onnxruntime", "transformers", "diffusers"]
_FEATURES = ("sse4.2", "avx2", "fma", "f16c", "avx512f", "avx512bf16", "neon", "sve")


def _processor() -> dict[str, str]:
    from fastpe_kernels.cpu import memory, target

    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    family, features = target.host()
    found = [each for each in _FEATURES if f"+{each}" in features.split(",")]
    return {
        "cpu": f"{name} ({family}), {memory.cache_bytes() >> 20} MiB cache",
        "cpu features": " ".join(found) or "none beyond the baseline",
    }


def _gpu() -> str:
    if reason := backends.why_no_cuda():
        return f"unavailable: {reason}"
    from fastpe_kernels.cuda import driver

    gpu = driver.describe(driver.current_device())
    version = f"{gpu.driver_version // 1000}.{gpu.driver_version % 1000 // 10}"
    return f"{gpu.name} (sm_{gpu.architecture}), driver for CUDA {version}"


def describe() -> dict[str, str]:
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return {
        "fastpe": __version__,
        "backends": ", ".join(backends.available_backends()),
        **_processor(),
        "threads": str(backends.get_num_threads()),
        "cuda": _gpu(),
        "versions": ", ".join(versions),
    }
