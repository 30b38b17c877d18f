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
    at, digits = origin(a.call), []
    for digit in (team.first, team.second, team.third):
        rest, value = divide(machine, rest, digit.base, digit.reciprocal)
        at = advance(at, digit.step, value)
        digits.append(value)
    left = team.walk.size - digits[0] * team.rows
    return slot, advance(at, team.last, rest), where(left < team.rows, left, team.rows)
