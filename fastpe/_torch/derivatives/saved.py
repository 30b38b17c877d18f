"""What a rule of differentiation is given, and what it provides."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..._call.request import Arrays, Problem, Request
from .. import internals


class SavedCall(NamedTuple):
    """A call that has been made, with those of its inputs that its rule keeps."""

    request: Request
    problem: Problem
    layouts: Arrays
    #: Makes another call, differentiably.
    run: Callable[[Request], Tensor]


class Rule(NamedTuple):
    #: From the result's gradient, those of the wanted inputs.
    vjp: Callable[[SavedCall, Tensor, Collection[str]], dict[str, Tensor]]
    #: From the inputs' tangents, and a zero like the result, the terms of the result's tangent.
    jvp: Callable[[SavedCall, Arrays, Tensor], Iterator[Tensor]]
    #: For a gradient of each of these inputs, the inputs to keep.
    keeps: Mapping[str, tuple[str, ...]]


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def is_final() -> bool:
    """Whether what is computed now will not be differentiated or transformed in its turn."""
    forward = internals.forward_level() >= 0
    return not (torch.is_grad_enabled() or forward or internals.transforms_active())
