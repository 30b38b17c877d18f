"""Which columns of which rows a thread owns."""

from __future__ import annotations

from ..dsl.machine import Machine
from ..dsl.values import Value, where
from ..parts.tokens import advance, divide, origin
from ..plan import Cursor
from .arguments import Arguments


def assign(machine: Machine, a: Arguments, thread: Value) -> tuple[Value, Cursor, Value]:
    """The thread's place in a row, its first token, and how many tokens it takes."""
    threads = a.threads
    rest, slot = divide(machine, thread, threads.columns, threads.columns_reciprocal)
    at, left = origin(a.call), threads.loop.size
    for digit in (threads.first, threads.second, threads.third, threads.last):
        value = rest
        if digit is not threads.last:
            rest, value = divide(machine, rest, digit.base, digit.reciprocal)
        at, left = advance(at, digit.step, value), left - value * digit.rows
    return slot, at, where(left < threads.rows, left, threads.rows)
