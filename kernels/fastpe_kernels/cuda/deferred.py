"""Arguments whose values are on the device, which each thread reads before it starts its work.

The host cannot pass them as words without waiting for the GPU, and a CUDA graph would freeze what
it passed. For a variant with no such argument, `resolve` emits no instruction.
"""

from __future__ import annotations

from ..dsl.machine import Machine
from ..dsl.values import where
from ..plan import ITEMSIZE, Variant
from .arguments import Arguments


def resolve(machine: Machine, variant: Variant, a: Arguments) -> Arguments:
    """Returns the arguments as the host would have passed them, had it known those values."""
    if variant.factor:
        value = machine.read(a.addresses.factor, variant.factor, variant.compute)
        word = value.view(f"int{8 * ITEMSIZE[variant.compute]}").to("int64")
        field = "scale" if variant.combine.adds else "amplitude"
        a = a._replace(row=a.row._replace(**{field: word}))
    if variant.seed:
        key = machine.read(a.addresses.seed, variant.seed, "int64")
        a = a._replace(addresses=a.addresses._replace(key=key))
    if variant.switched:
        other, usual = a.alternative, machine.fetch(a.alternative.flag, "bool").equals(0)
        a = a._replace(
            tables=a.tables._replace(rates=where(usual, a.tables.rates, other.rates)),
            row=a.row._replace(amplitude=where(usual, a.row.amplitude, other.amplitude)),
        )
    return a
