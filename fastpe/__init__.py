"""Fused positional encodings: as fast as a copy, exact at any position, with no table."""

from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING

from fastpe_kernels.errors import BackendError

from . import _stored, reference  # noqa: F401 (lets stored files load)
from ._run.backends import available_backends, get_num_threads, set_num_threads
from .additive import add_positional, concat_positional, embed, encode
from .encodings import Grid, RMSNorm, Rotary, Sinusoidal
from .features import fourier_features, nerf_features
from .fields import coarse_to_fine, hash_features, spherical_harmonics
from .hash_grid import HashGrid
from .positions import packed_positions, padded_coordinates, padded_positions
from .rotation import apply_rotary, apply_rotary_qk
from .weights import gaussian_weights, positional_weights, power2_weights

if _TYPE_CHECKING:
    from . import analysis as analysis
    from . import hf as hf
    from . import nn as nn
    from . import tcnn as tcnn

__version__ = "0.2.0"

__all__ = [
    "BackendError",
    "Grid",
    "HashGrid",
    "RMSNorm",
    "Rotary",
    "Sinusoidal",
    "__version__",
    "add_positional",
    "apply_rotary",
    "apply_rotary_qk",
    "available_backends",
    "coarse_to_fine",
    "concat_positional",
    "embed",
    "encode",
    "fourier_features",
    "gaussian_weights",
    "get_num_threads",
    "hash_features",
    "nerf_features",
    "packed_positions",
    "padded_coordinates",
    "padded_positions",
    "positional_weights",
    "power2_weights",
    "reference",
    "set_num_threads",
    "spherical_harmonics",
]


#: These are imported on first use, because all but the first import torch.
_SUBMODULES = ("analysis", "hf", "nn", "tcnn")


def __dir__() -> list[str]:
    import importlib.util

    # `help` reads every name that is listed here, which would fail for those without torch.
    has_torch = importlib.util.find_spec("torch") is not None
    return sorted({*globals(), *(_SUBMODULES if has_torch else _SUBMODULES[:1])})


def __getattr__(name: str) -> _ModuleType:
    if name in _SUBMODULES:
        import importlib

        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
