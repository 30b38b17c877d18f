"""The arithmetic of RMSNorm and of its gradient, which both backends share.

With x a row, w its weight plus the offset, and g the gradient after it has been rotated back:

    r = 1 / sqrt(mean(x * x) + eps)          # a row's `Factors.inverse`
    forward:   x * r * w                     # `Combine` does this, just before it rotates
    backward:  dx = r * (g * w - x * c)      # where c = r * r * mean(g * w * x) is `Factors.pull`
               dw = the sum of g * x * r over all rows

So a kernel first sums over a row, and then goes over it again while it is still in the cache. The
backends differ in how they add up those sums. In the backward pass g is already in out, where dx
replaces it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..dsl.machine import Machine
from ..dsl.values import Value, fma
from ..plan import ITEMSIZE, Cursor, KernelArguments, Variant, Word
from .tokens import number


class Factors(NamedTuple):
    inverse: Value
    pull: Word = None


def factors(
    machine: Machine, variant: Variant, a: KernelArguments, sums: Sequence[Value]
) -> Factors:
    """Returns a row's factors, given its sum of x * x and, for backward, that of g * w * x."""
    share, eps = number(a.row.share, variant), number(a.row.eps, variant)
    inverse = machine.inverse_sqrt(fma(sums[0], share, eps))
    return Factors(inverse, *(total * share * inverse * inverse for total in sums[1:]))


def weight_row(variant: Variant, a: KernelArguments, at: Cursor) -> Value:
    """Returns the address of the weight for the row at the cursor."""
    assert variant.norm is not None
    first: Value = a.addresses.norm_weight
    return first + at.head * a.row.norm_weight_head_step if variant.norm.per_head else first


def weight(
    machine: Machine, variant: Variant, a: KernelArguments, row: Value, column: Value, lanes: int
) -> Value:
    """Reads `lanes` columns of the weight at the address `row`, and adds the offset."""
    dtype = str(variant.norm_weight)
    address = row + column * (a.row.norm_weight_step if lanes == 1 else ITEMSIZE[dtype])
    return machine.read(address, dtype, variant.compute, lanes) + number(
        a.row.weight_offset, variant
    )


class Backward:
    """The steps of the backward pass, for `lanes` columns at a time.

    The columns of x and of out must be adjacent.
    """

    def __init__(self, machine: Machine, variant: Variant, lanes: int) -> None:
        self.machine, self.variant, self.lanes = machine, variant, lanes

    def read(self, a: KernelArguments, at: Cursor, column: Value) -> tuple[Value, Value, Value]:
        """Returns x, g and g * w."""
        machine, variant, lanes = self.machine, self.variant, self.lanes
        x, g = (
            machine.read(row + column * variant.itemsize, variant.dtype, variant.compute, lanes)
            for row in (at.normed, at.out)
        )
        if not variant.norm_weight:
            return x, g, g
        return x, g, g * weight(machine, variant, a, weight_row(variant, a, at), column, lanes)

    def finish(
        self, a: KernelArguments, at: Cursor, column: Value, found: Factors, partial: Value
    ) -> None:
        """Writes dx, and adds to dw in the row of `Addresses.partials` that is at `partial`."""
        machine, variant = self.machine, self.variant
        x, g, weighted = self.read(a, at, column)
        dx = fma(x, -found.pull, weighted) * found.inverse
        machine.write(at.out + column * variant.itemsize, dx, variant.dtype)
        if variant.norm_weight:
            place = (
                partial + (at.head * a.row.columns(variant) + column) * ITEMSIZE[variant.compute]
            )
            before = machine.load(place, variant.compute, self.lanes)
            machine.store(place, fma(g, x * found.inverse, before))
