"""The arithmetic of RMSNorm and of its gradient, which both backends share.

With x a row, w its weight plus the offset, and g the gradient after it has been rotated back:

    r = 1 / sqrt(mean(x * x) + eps)          # a row's `Factors.inverse`
    forward:   x * r * w                     # `Combine` does this, just before it rotates
    backward:  dx = r * (g * w - x * c)      # where c = r * r * mean(g * w * x) is `Factors.pull`
               dw = the sum of g * x * r over all rows

So a kernel first sums over a row, and then goes over it again while it is still in the cache or in
registers. The backends differ in how they add up those sums.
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


def weighted(
    machine: Machine, variant: Variant, a: KernelArguments, at: Cursor, column: Value, g: Value
) -> Value:
    """Returns g * w, for a vector of g that starts at `column`."""
    if not variant.norm_weight:
        return g
    return g * weight(machine, variant, a, weight_row(variant, a, at), column, g.lanes)


def write_gradient(
    machine: Machine, variant: Variant, at: Cursor, column: Value, x: Value, gw: Value, row: Factors
) -> None:
    """Writes a vector of dx to out, whose columns must be adjacent."""
    dx = fma(x, -row.pull, gw) * row.inverse
    machine.write(at.out + column * variant.itemsize, dx, variant.dtype)


def place_of_sum(
    variant: Variant, a: KernelArguments, at: Cursor, column: Value, partial: Value
) -> Value:
    """Returns the address of a column of dw, in the row of `Addresses.partials` at `partial`."""
    return partial + (column + at.head * a.row.columns(variant)) * ITEMSIZE[variant.compute]


def add_to_sum(total: Value, x: Value, g: Value, row: Factors) -> Value:
    """Returns a vector of dw with one row's term added."""
    return fma(g, x * row.inverse, total)


def add_in_memory(machine: Machine, place: Value, x: Value, g: Value, row: Factors) -> None:
    machine.store(place, add_to_sum(machine.load(place, x.dtype, x.lanes), x, g, row))
