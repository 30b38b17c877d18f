"""The proxies that a patched rotary module returns in place of cos and sin.

A model computes cos and sin once, and hands them down to each attention layer. Our kernel needs the
positions instead, but the code in between passes on only those two tables. So the rotary module
returns proxies, which hold the positions and compute nothing yet:

    cos, sin = rotary_emb(x, position_ids)       # These are two `TableProxy` objects.
    q, k = apply_rotary_pos_emb(q, k, cos, sin)  # Our function reads the positions from them.
    doubled = cos * 2                            # This computes the model's own cos first.

A proxy stays a proxy when it is negated or moved to a device, and when its tokens are reshaped or
selected. Every other use computes the real tensor, so code that we did not foresee still gets the
model's own values.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._probe import Match


class Replacement(NamedTuple):
    """How fastpe does the work of one apply function.

    Pickled models hold this tuple and `Replacements`, so their fields must keep their order.
    """

    match: Match
    #: Whether the model's function returns float32 for a 16-bit q and float32 hidden states.
    widens: bool
    #: Whether it returns float32 even when the hidden states have 16 bits too.
    always_widens: bool


class Replacements(NamedTuple):
    """The replacement for each apply function that uses one rotary module and layer type."""

    by_function: dict[str, Replacement]
    #: How many tensors the module returns.
    table_count: int


class RotaryCall:
    """A deferred call of the model's own rotary module, made only if cos or sin is needed."""

    def __init__(
        self, module: nn.Module, replacements: Replacements, x: Tensor, *arguments: Any
    ) -> None:
        self.module, self.replacements, self.x, self.arguments = module, replacements, x, arguments
        self.result: tuple[Tensor, ...] | None = None

    def tables(self) -> tuple[Tensor, ...]:
        if self.result is not None:
            return self.result
        found = self.module._fastpe_forward(self.x, *self.arguments)  # type: ignore[operator]
        found = found if isinstance(found, tuple) else (found,)
        # Keep the result only in eager inference. A compiled layer may not modify its arguments,
        # and a checkpointed layer must run the same operations when it is recomputed.
        if not (torch.compiler.is_compiling() or torch.is_grad_enabled()):
            self.result = found
        return found


def materialize(value: Any) -> Any:
    """Returns the value with each proxy, in nested tuples and lists too, made a real tensor."""
    if type(value) in (tuple, list):
        return type(value)([materialize(each) for each in value])
    return value._tensor() if isinstance(value, TableProxy) else value


def _delegated(name: str) -> Callable[..., Any]:
    """Returns a method that computes the real tensor and calls its method of that name."""
    return lambda self, *others: getattr(self._tensor(), name)(*materialize(others))


class TableProxy:
    """A placeholder for result number `index` of a rotary module, such as its cos.

    `steps` are the moves, reshapes and selections of tokens that the model has applied so far. They
    are applied to the coordinates at once, and to the real table only if that is ever computed.
    """

    def __init__(
        self,
        call: RotaryCall,
        index: int,
        where: Tensor,
        steps: tuple[Any, ...] = (),
        negated: bool = False,
    ) -> None:
        self._call, self._index, self._steps, self._negated = call, index, steps, negated
        #: The coordinates of each token. The shape is the table's, except that the last axis counts
        #: coordinates instead of columns.
        self._coordinates = where

    def _tensor(self) -> Tensor:
        tensor = self._call.tables()[self._index]
        for step in self._steps:
            tensor = step(tensor)
        return -tensor if self._negated else tensor

    def _then(self, step: Callable[[Tensor], Tensor]) -> TableProxy:
        return TableProxy(
            self._call, self._index, step(self._coordinates), (*self._steps, step), self._negated
        )

    def to(self, *given: Any, **named: Any) -> TableProxy | Tensor:
        if (
            len(given) == 1
            and isinstance(given[0], (torch.device, str, int))
            and "dtype" not in named
        ):
            return self._then(lambda each: each.to(given[0]))
        return self._tensor().to(*materialize(given), **named)

    def reshape(self, *shape: Any) -> TableProxy | Tensor:
        if shape[-1] == -1 and math.prod(shape[:-1]) == math.prod(self._coordinates.shape[:-1]):
            return self._then(lambda each: each.reshape(*shape))
        return self._tensor().reshape(*shape)

    def __getitem__(self, index: Any) -> TableProxy | Tensor:
        if isinstance(index, tuple) and len(index) == self._coordinates.ndim and self._steps:
            first, *rest = index
            whole = all(isinstance(each, slice) and each == slice(None) for each in rest)
            if whole and isinstance(first, Tensor) and first.ndim == 1:
                return self._then(lambda each: operator.getitem(each, index))
        return self._tensor()[index]

    def __neg__(self) -> TableProxy:
        return TableProxy(
            self._call, self._index, self._coordinates, self._steps, not self._negated
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(
            *materialize(args), **{name: materialize(each) for name, each in (kwargs or {}).items()}
        )

    __len__, __iter__, __pow__ = map(_delegated, ("__len__", "__iter__", "__pow__"))
    __add__, __sub__, __mul__, __truediv__, __matmul__ = (
        _delegated(f"__{name}__") for name in ("add", "sub", "mul", "truediv", "matmul")
    )
    __radd__, __rsub__, __rmul__, __rtruediv__ = (
        _delegated(f"__r{name}__") for name in ("add", "sub", "mul", "truediv")
    )


def proxies_for(call: RotaryCall, positions: Tensor) -> TableProxy | tuple[TableProxy, ...] | None:
    """Returns a proxy for each table, or None if the probe did not check positions of this rank."""
    form = next(iter(call.replacements.by_function.values())).match.arrangement.positions
    if form in ("bs", "nbs") and positions.ndim == 2:
        where = positions[..., None]
    elif positions.ndim == len(form):
        where = positions.movedim(0, -1) if form == "nbs" else positions
    else:
        return None
    tables = tuple(TableProxy(call, index, where) for index in range(call.replacements.table_count))
    return tables if len(tables) > 1 else tables[0]
