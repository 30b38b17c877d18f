"""Lists the compiled code that a call can need on the CPU, so that it can be compiled ahead.

A *form* is the arguments of `compiler.object_code`. The kernels are found by resizing a plan and
asking the functions that choose a launch's kernel.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..plan import ITEMSIZE, Plan
from . import launch, schedule

Form = tuple[str, *tuple[object, ...]]

#: These routines serve calls of every kind.
HELPERS: tuple[Form, ...] = (
    ("replay.interpreter",),
    ("cpu.entry",),
    ("cpu.extremes",),
    ("cpu.pool", False),
    ("cpu.pool", True),
)


def _resized(plan: Plan) -> Iterator[Plan]:
    """Yields the plan with one token and with very many, each at three sizes of batch."""
    own_outer, own, shared_outer, shared = plan.axes
    for tokens in (1, 1 << 30):
        for batch in (1, 63, 64):
            axes = own_outer, own._replace(size=tokens), shared_outer, shared._replace(size=batch)
            yield plan._replace(axes=axes)


def forms(plan: Plan) -> set[Form]:
    """Returns all but the `HELPERS` that a plan with four axes can need, at any size."""
    if plan.variant.by_points:
        return {(f"cpu.{plan.variant.encoding}", plan.variant)}
    found: set[Form] = set()
    # A rotation's heads and a gradient often come transposed, with gaps between their tokens.
    may_hop = plan.variant.rotates or plan.variant.encoding == "none"
    hopping = {False, may_hop and not plan.variant.norms_source}
    for each in _resized(plan):
        tiled = schedule.tiled(each)
        shaped = launch.shaped(each, tiled)
        variant = shaped.variant
        found.add(("cpu.kernel", variant, schedule.loop_config(shaped, tiled, small=True)))
        for by_policy in (False, True):
            config = schedule.loop_config(shaped, tiled, by_policy=by_policy)
            found.add(("cpu.kernel", variant, schedule.in_order(variant, config)))
            hopping.add(config.hops)
            for hops in [False] if tiled else hopping:
                found.add(("cpu.kernel", variant, config._replace(hops=hops)))
        if tiled in ("staged", "transposed"):
            moved = variant.compute if tiled == "transposed" else variant.dtype
            found.add(("cpu.transpose", ITEMSIZE[moved]))
    return found
