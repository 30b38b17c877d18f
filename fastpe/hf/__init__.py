"""fastpe inside a model of transformers, diffusers or timm: `patch(model)`, `unpatch(model)`."""

try:
    from .._torch import operators as _operators  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError("fastpe.hf needs PyTorch: pip install torch", name="torch") from None

from ._patch import patch, unpatch
from ._report import Report

__all__ = ["Report", "patch", "unpatch"]
