"""Launches a plan of any rank on a backend whose kernel takes four axes.

A kernel loops over two own axes, along which the encoding changes, and two shared axes, along which
it does not. A plan with fewer is padded with axes of size 1. If it has more, the smallest are
walked in Python: own axes of sizes 3, 64 and 64 take three launches of 64 by 64.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .plan import Addresses, Axis, Cursor, Plan, flatten, pack
from .replay.tape import Packed, Tape


class Launch(NamedTuple):
    """A launch that a backend has prepared. It is started as `run(packed words, *more)`.

    The words begin with an `Addresses`, which is moved along any axes that Python walks.
    """

    run: Callable[..., object]
    words: tuple[object, ...]
    more: tuple[object, ...] = ()
    #: The indices of the words that the kernel takes, or None if it takes them all.
    used: Sequence[int] | None = None


def with_four_axes(plan: Plan) -> Plan:
    """Returns the plan with two own and two shared axes. Any others move to `Plan.outer`."""
    kept: list[Axis] = []
    outer: list[Axis] = []
    for shared in (False, True):
        group = [axis for axis in plan.axes if axis.shared == shared]
        # A norm may take its mean across the heads, so the kernels must find them innermost.
        group.sort(key=lambda axis: axis.step.head)
        while len(group) > 2:
            outer.append(group.pop(group.index(min(group[: len(group) - group[-1].step.head]))))
        kept += [Axis() for _ in range(2 - len(group))] + group
    return plan._replace(axes=tuple(kept), outer=tuple(outer))


def _run_each(
    outer: tuple[Axis, ...],
    used: Sequence[int],
    run: Callable[..., object],
    packed: bytes,
    *more: object,
) -> None:
    """Runs the kernel once for each index of the outer axes, with the addresses moved there."""
    words = memoryview(packed).cast("q")
    addresses = Addresses(*words[: len(Addresses._fields)])
    for index in itertools.product(*(range(axis.size) for axis in outer)):
        moved = {
            name: getattr(addresses, name)
            + sum(i * getattr(axis.step, name) for i, axis in zip(index, outer, strict=True))
            for name in Cursor._fields
        }
        now = (*addresses._replace(**moved), *words[len(addresses) :])
        run(pack(tuple(now[k] for k in used)), *more)


def launch(tape: Tape, plans: Sequence[Plan], backend: Callable[[Sequence[Plan]], Launch]) -> None:
    """Has the backend prepare the plans, and runs them as effects on the tape.

    Two plans share one launch if they have the same variant and neither has outer axes.
    """
    plans = list(map(with_four_axes, plans))
    joined = all(each.variant == plans[0].variant and not each.outer for each in plans)
    groups = [plans] if joined else [[each] for each in plans]
    # Every launch is prepared before any is run. Preparing adds guards to the tape, and no guard
    # may follow an effect.
    for group, (run, record, more, used) in zip(groups, list(map(backend, groups)), strict=True):
        words = list(flatten(record))
        used = used or range(len(words))
        if outer := group[0].outer:
            tape.effect(_run_each, outer, used, run, Packed(words), *more)
        else:
            tape.effect(run, Packed([words[k] for k in used]), *more)
