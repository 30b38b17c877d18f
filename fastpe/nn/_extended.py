"""The calls that only a converted module takes: with `offset`, `positions` or `mask`, or too long.

The module's own `forward` still runs, so its scale and dropout count. Only the rows that it adds
are exchanged. If x is longer than the table, `forward` is shown a shape that fits.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch import internals
from ..additive import add_positional
from ..encodings import Sinusoidal
from ._stand_in import Call, StandIn, sequence_axis
from ._stored_table import encoding_of


class Layout(NamedTuple):
    """Where a module keeps the table whose first rows it adds. Pickled models hold this."""

    name: str
    #: The sequence axis of a 3-D x as `forward` gets it, and after any transpose that it makes.
    outer_axis: int
    inner_axis: int
    #: Whether `forward` fails on an x that is longer than the table.
    is_bounded: bool


class Table:
    """A converted module's table, and the formula that continues it if there is one."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._seen: object = None
        self._encoding: Sinusoidal | None = None

    def of(self, module: nn.Module) -> Tensor:
        found: Tensor = operator.attrgetter(self.layout.name)(module)
        return found.flatten(0, -2)

    def encoding(self, module: nn.Module) -> Sinusoidal | None:
        """Return the encoding of the table as it is now, or None if it is trained or has none."""
        table = self.of(module)
        if not torch.compiler.is_compiling():
            # A write through `.data` leaves the version as it is, but hardly the last values.
            last = table[-1, :4].tolist() if table.is_cpu else None
            seen = table.data_ptr(), table.shape, internals.version(table), last
            if seen != self._seen:
                self._encoding, self._seen = encoding_of(table), seen
        is_trained = operator.attrgetter(self.layout.name)(module).requires_grad
        return None if is_trained else self._encoding

    def is_outgrown(self, module: nn.Module, x: Tensor) -> bool:
        """Return whether x has more tokens than the table has rows, and the formula has them."""
        rows, width = self.of(module).shape
        if x.ndim != 3 or x.shape[2] != width or x.shape[self.layout.outer_axis] <= rows:
            return False
        return self.encoding(module) is not None


class ExtendedCall(Call):
    def __init__(self, module: nn.Module, table: Table, where: dict[str, Any], defers: bool):
        """Unless it `defers`, each step is computed at once, and the sum is an ordinary tensor."""
        super().__init__()
        self.module, self.table, self.where, self.defers = module, table, where, defers
        self.sums = 0

    def stand_in(self, like: Tensor, value: Tensor | None) -> StandIn:
        return StandIn(self, like, value)

    def start(self, x: Tensor) -> StandIn:
        if not (self.table.layout.is_bounded and self.table.is_outgrown(self.module, x)):
            return self.stand_in(x, x)
        rows = len(self.table.of(self.module))
        return self.stand_in(x.narrow(self.table.layout.outer_axis, 0, rows), x)

    def fits(self, x: Tensor, rows: Any) -> bool:
        return isinstance(rows, Tensor) and sequence_axis(x.shape, rows.shape) is not None

    def note(self, x: StandIn, name: str, term: Any, in_place: bool = False) -> Any:
        if self.defers:
            return super().note(x, name, term, in_place)
        if name == "scale":
            return self.stand_in(x._like, self.value(x) * term)
        return self.add(self.value(x), term, 1.0, 0.0)

    def add(self, x: Tensor, rows: Tensor, scale: Any, dropout: float) -> Tensor:
        self.sums += 1
        _, outer, inner, _ = self.table.layout
        axis, is_turned = outer, x.ndim == 3 and inner != outer
        if x.ndim != 3:
            axis = sequence_axis(x.shape, rows.shape) or 0
        x = x.transpose(0, 1) if is_turned else x
        table = self.table.of(self.module).to(x.device)
        chosen: Any = table if rows.requires_grad else table.detach()
        offset = self.where.get("offset", 0)
        counts_up = "positions" not in self.where and isinstance(offset, int)
        if not (counts_up and 0 <= offset <= len(table) - x.shape[axis]):
            encoding = self.table.encoding(self.module)
            chosen = chosen if encoding is None else encoding
        result = add_positional(
            x, chosen, scale=scale, seq_axis=axis, dropout=dropout, **self.where
        )
        return result.transpose(0, 1) if is_turned else result

    def finish(self, result: Any) -> Any:
        result = self.value(result)
        if self.sums != 1 or not isinstance(result, Tensor):
            raise ValueError(
                f"{type(self.module).__name__}.forward did not return x plus its table in this "
                "call, so it can take no offset, positions or mask, nor an x longer than the table"
            )
        return result
