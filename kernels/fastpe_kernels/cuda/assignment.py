"""Which columns of which rows a thread owns."""

from __future__ import annotations

from ..parts.lanes import Value, where
from ..parts.machine import Machine
from ..parts.tokens import advance, divide, origin
from ..plan import Cursor
from .arguments import Arguments


def assign(machine: Machine, a: Arguments, thread: Value) -> tuple[Value, Cursor, Value]:
    """The thread's place in a row, its first token, and how many tokens it walks."""
    team = a.team
    rest, slot = divide(machine, thread, team.columns, team.columns_reciprocal)
    at, left = origin(a.call), team.walk.size
    for digit in (team.first, team.second, team.third, team.last):
        value = rest
        if digit is not team.last:
            rest, value = divide(machine, rest, digit.base, digit.reciprocal)
        at, left = advance(at, digit.step, value), left - value * digit.walked
    return slot, at, where(left < team.rows, left, team.rows)
