"""Which columns of which rows a thread owns."""

from __future__ import annotations

from ..dsl.machine import Machine
from ..dsl.values import Value, where
from ..parts.tokens import advance, divide, needed, origin
from ..plan import Cursor, Variant
from .arguments import Arguments, Form
from .primitives import multiply_add, special

Assignment = tuple[Value, Value, Cursor, Value]


def _narrow(word: Value) -> Value:
    return word.to("int32")


def advance_narrowly(at: Cursor, step: Cursor, count: Value) -> Cursor:
    """`advance`, for a step and a count that fit 32 bits."""
    moves = zip(map(_narrow, step), at, strict=True)
    return Cursor(*(multiply_add(_narrow(count), stride, start) for stride, start in moves))


def _by_axes(a: Arguments, form: Form) -> Assignment:
    threads, slot = a.threads, special("tid.x")
    values = [special(f"ctaid.{axis}") for axis in "xyz"]
    if form.lean == 2:
        slot += values.pop(0) * special("ntid.x")
    values[0] = values[0] * special("ntid.y") + special("tid.y")
    inside = slot.below(_narrow(threads.columns)) & values[0].below(_narrow(threads.first.base))
    at, left = origin(a.call), _narrow(threads.loop.size)
    for digit, value in zip((threads.first, threads.second, threads.third), values, strict=False):
        at, left = advance_narrowly(at, digit.step, value), left - value * _narrow(digit.rows)
    return inside, slot.to("int64", signed=False), at, left


def _by_division(machine: Machine, a: Arguments) -> Assignment:
    block, size, thread = (special(f"{n}.x").to("int64", False) for n in ("ctaid", "ntid", "tid"))
    threads, number = a.threads, block * size + thread
    rest, slot = divide(machine, number, threads.columns, threads.columns_reciprocal)
    at, left = origin(a.call), threads.loop.size
    for digit in (threads.first, threads.second, threads.third, threads.last):
        value = rest
        if digit is not threads.last:
            rest, value = divide(machine, rest, digit.base, digit.reciprocal)
        at, left = advance(at, digit.step, value), left - value * digit.rows
    return number < threads.total, slot, at, left


def assign(machine: Machine, a: Arguments, variant: Variant, form: Form) -> Assignment:
    """Whether the thread has work, its place in a row, its first token, and how many it takes."""
    inside, slot, at, left = _by_axes(a, form) if form.lean else _by_division(machine, a)
    most = a.threads.rows.to(left.dtype)
    return inside, slot, needed(at, variant), _narrow(where(left < most, left, most))
