"""PyTorch modules. Importing this also registers the operators that saved programs refer to."""

try:
    from .._torch import operators as _operators  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    _words = "fastpe.nn, fastpe.hf and fastpe.tcnn need PyTorch: pip install torch"
    raise ModuleNotFoundError(_words, name="torch") from None

from ._convert import convert
from .features import FourierEmbedding, NerfEncoding, RandomFourierFeatures
from .fields import HashEncoding, SphericalHarmonics
from .rotary import RotaryEmbedding
from .sequences import (
    LearnedPositionalEncoding,
    PositionalEmbedding,
    PositionalEncoding,
)

__all__ = [
    "FourierEmbedding",
    "HashEncoding",
    "LearnedPositionalEncoding",
    "NerfEncoding",
    "PositionalEmbedding",
    "PositionalEncoding",
    "RandomFourierFeatures",
    "RotaryEmbedding",
    "SphericalHarmonics",
    "convert",
]
