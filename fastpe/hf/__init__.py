"""fastpe inside a model of transformers, diffusers or timm: `patch(model)`, `unpatch(model)`."""

from .. import nn as _nn  # noqa: F401 (explains a missing PyTorch, and registers the operators)
from ._patch import patch, unpatch
from ._report import Report

__all__ = ["Report", "patch", "unpatch"]
