"""Launching a plan of any rank on a backend whose kernel takes four axes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .plan import Addresses, Axis, Cursor, Plan, flatten, pack
from .replay.tape import Packed, Tape


class Launch(NamedTuple):
    """A backend's answer: `run(the packed words, *more)`. The words begin with a `Addresses`."""

    run: Callable[..., object]
    words: tuple[object, ...]
    more: tuple[object, ...] = ()
    #: Which of the words are packed, if not all.
    used: Sequence[int] | None = None


def _with_four_axes(plan: Plan) -> Plan:
    kept: list[Axis] = []
    outer: list[Axis] = []
    for shared in (False, True):
        group = [axis for axis in plan.axes if axis.shared == shared]
        while len(group) > 2:
            outer.append(group.pop(group.index(min(group))))
        kept += [Axis() for _ in range(2 - len(group))] + group
    return plan._replace(axes=tuple(kept), outer=tuple(outer))


def _run_each(
    outer: tuple[Axis, ...],
    used: Sequence[int],
    run: Callable[..., object],
    packed: bytes,
    *more: object,
) -> None:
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
    """Two plans share a launch if they have one variant and at most four axes each."""
    plans = list(map(_with_four_axes, plans))
    joined = all(each.variant == plans[0].variant and not each.outer for each in plans)
    groups = [plans] if joined else [[each] for each in plans]
    # All are prepared before any is run, since no guard may follow an effect.
    for group, (run, record, more, used) in zip(groups, list(map(backend, groups)), strict=True):
        words = list(flatten(record))
        used = used or range(len(words))
        if outer := group[0].outer:
            tape.effect(_run_each, outer, used, run, Packed(words), *more)
        else:
            tape.effect(run, Packed([words[k] for k in used]), *more)
