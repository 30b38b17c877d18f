"""The interface of a differentiation rule: the saved call that it gets, and what it provides."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._call.request import Arrays, Problem, Request
from .. import internals


class SavedCall(NamedTuple):
    """A forward call with its channels last. Inputs that were not saved are None in `request`."""

    request: Request
    problem: Problem
    #: This has the shape and dtype of every input, whether it was saved or not.
    layouts: Arrays
    #: This runs another request in a way that can itself be differentiated.
    run: Callable[[Request], Tensor]

    def backward(self, gradient: Tensor, **changes: object) -> Tensor:
        """Run the operation's `backward` kernel on a gradient, with changes to that request."""
        request = self.request.options.operation.backward(self.request, gradient)
        assert request is not None
        if request.options.operation.adjacent_columns:
            for field in ("source", "norm_input"):
                if (rows := getattr(request.arrays, field)) is not None and rows.stride(-1) != 1:
                    changes[field] = rows.contiguous()
        return self.run(request.having(**changes))


@dataclass(frozen=True, eq=False)
class Rule:
    """How to differentiate an operation, in backward and in forward mode."""

    #: This takes the result's gradient and the wanted fields of `Arrays`, and returns their
    #: gradients by field.
    vjp: Callable[[SavedCall, Tensor, Collection[str]], dict[str, Tensor]]
    #: This takes the inputs' tangents and a 0-d zero of the result's dtype and device. It yields
    #: terms whose sum is the result's tangent.
    jvp: Callable[[SavedCall, Arrays, Tensor], Iterator[Tensor]]
    #: This maps each input to the inputs that must be saved to compute its gradient.
    keeps: Mapping[str, tuple[str, ...]]
    #: Whether a gradient costs so much that it is worth asking if this backward pass will use it.
    is_costly: bool = False


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype to compute derivatives in, which is at least float32."""
    return torch.promote_types(dtype, torch.float32)


def is_final() -> bool:
    """Return whether what is computed now will not itself be differentiated or transformed."""
    forward = internals.forward_level() >= 0
    return not (torch.is_grad_enabled() or forward or internals.transforms_active())
