"""The way in for every public function: straight to a kernel, or through PyTorch's machinery."""

from __future__ import annotations

import sys
from typing import Any

from ._execute import execute
from ._request import Array, Request


def run(request: Request, out: Array = None, settings: tuple[Any, ...] | None = None) -> Array:
    torch = sys.modules.get("torch")
    if torch is not None:
        for array in request.arrays:
            if isinstance(array, torch.Tensor):
                import fastpe._torch.dispatch as tensors

                return tensors.run(request, out, settings)
    return execute(request, out, settings)
