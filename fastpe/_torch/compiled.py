"""torch.func transforms inside torch.compile. Apart, because importing it loads the compiler."""

from __future__ import annotations

from typing import Any

import torch

from . import operators


@torch.compiler.allow_in_graph
def transformed(operation: str, *given: Any) -> torch.Tensor:
    """Dynamo cannot trace a Function with a `jvp`, but the stage after it can."""
    return operators.differentiably(operators.request_from(operation, *given))
