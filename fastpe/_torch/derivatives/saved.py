"""The interface of a differentiation rule: the saved call that it gets, and what it provides."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._call.names import Array
from ..._call.request import Arrays, Options, Pair, Problem, Request
from .. import internals

#: This makes the request of a derivative's kernel from the forward request and further arguments.
Derivation = Callable[..., Request | Pair]


class SavedCall(NamedTuple):
    """A forward call with its channels last."""

    options: Options
    offset: int
    #: The inputs that were not saved are None.
    arrays: Arrays
    problem: Problem
    #: This has the shape and dtype of every input, whether it was saved or not.
    layouts: Arrays
    #: This runs another request in a way that can itself be differentiated.
    run: Callable[[Request], Tensor]
    #: `replay(derivation, options, offset, arrays, *more)` does the same for a derived request.
    replay: Callable[..., Array]

    @property
    def request(self) -> Request:
        return Request(self.options, self.arrays, self.offset)

    def derived(self, derivation: Derivation, *more: object) -> Array:
        """Run `derivation(self.request, *more)`, which is built only once for each kind of call.

        The derivation runs on a tape, so it may pass arrays and numbers on, but not read them.
        """
        return self.replay(derivation, self.options, self.offset, self.arrays, *more)


def backward(request: Request, gradient: Array) -> Request:
    """The derivation of an operation's `backward` kernel."""
    found = request.options.operation.backward(request, gradient)
    assert found is not None
    return found


def with_adjacent_columns(rows: Tensor) -> Tensor:
    return rows if rows.stride(-1) == 1 else rows.contiguous()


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
