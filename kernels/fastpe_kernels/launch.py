"""Launching a plan of any rank on a backend whose kernel takes four axes."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable
from typing import NamedTuple

from .plan import Axis, Call, Cursor, Plan, flatten
from .replay.tape import Packed, Tape

_CALL = struct.Struct(f"{len(Call._fields)}q")


class Launch(NamedTuple):
    """A backend's answer: `run(the packed words, *more)`. The words begin with a `Call`."""

    run: Callable[..., object]
    words: tuple[object, ...]
    more: tuple[object, ...] = ()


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
    outer: tuple[Axis, ...], run: Callable[..., object], packed: bytes, *more: object
) -> None:
    call = Call(*_CALL.unpack_from(packed))
    for index in itertools.product(*(range(axis.size) for axis in outer)):
        moved = {
            name: getattr(call, name)
            + sum(i * getattr(axis.step, name) for i, axis in zip(index, outer, strict=True))
            for name in Cursor._fields
        }
        run(_CALL.pack(*call._replace(**moved)) + packed[_CALL.size :], *more)


def launch(tape: Tape, plan: Plan, backend: Callable[[Plan], Launch]) -> None:
    plan = _with_four_axes(plan)
    run, words, more = backend(plan)
    packed = Packed(list(flatten(words)))
    if plan.outer:
        tape.effect(_run_each, plan.outer, run, packed, *more)
    else:
        tape.effect(run, packed, *more)
