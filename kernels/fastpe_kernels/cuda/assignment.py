"""Works out, on the GPU, which columns of which rows a thread owns.

A thread knows only its own index and its block's. It reads them as a number in mixed radix, whose
digits `grid.py` chose and put in a `ThreadMap`. Suppose that x has shape (8, 1024, 512), a row
takes 128 threads, and each thread takes 4 rows along the batch. Then thread 131,717 is

    131,717 = 5 + 128 * (5 + 1024 * 1)

so it has slot 5 of its row (columns 20 to 23), position 5, and run 1 of the batch (rows 4 to 7).

`by_division` divides those digits out, which works for any layout. In a *lean* kernel each digit
is an axis of the grid, so `_by_axes` only has to read them.
"""

from __future__ import annotations

from ..dsl.machine import Machine
from ..dsl.values import Value, where
from ..parts.tokens import advance, divide, needed, origin
from ..plan import Cursor, Variant, Word
from .arguments import Arguments, Both, KernelConfig
from .primitives import multiply_add, special

Assignment = tuple[Value, Value, Cursor, Value]
Blocks = tuple[Value, ...]


def _narrow(word: Value) -> Value:
    return word.to("int32")


def advance_narrowly(at: Cursor, step: Cursor, count: Value) -> Cursor:
    """Does what `advance` does in fewer instructions, for a step and a count that fit 32 bits."""
    moves = zip(map(_narrow, step), at, strict=True)
    return Cursor(*(multiply_add(_narrow(count), stride, start) for stride, start in moves))


def _select(second: Value, ours: Word, theirs: Word) -> Word:
    """Returns `theirs` if `second` is true and otherwise `ours`, word by word through a record."""
    if isinstance(ours, tuple):
        return type(ours)(*(_select(second, *each) for each in zip(ours, theirs, strict=True)))
    return where(second, theirs, ours)


def own_arguments(given: Arguments | Both, config: KernelConfig) -> tuple[Arguments, Blocks]:
    """Returns the arguments of this block's plan, and the block's index within that plan's grid."""
    blocks = [special(f"ctaid.{axis}") for axis in "xyz"]
    if isinstance(given, Arguments):
        return given, tuple(blocks)
    axis, split = "xyz".index(config.joined), _narrow(given.split)
    second = blocks[axis] >= split
    blocks[axis] -= where(second, split, 0)
    return _select(second, given.first, given.second), tuple(blocks)


def _by_axes(a: Arguments, blocks: Blocks, config: KernelConfig) -> Assignment:
    threads, slot = a.threads, special("tid.x")
    values = list(blocks)
    if config.lean == 2:
        slot += values.pop(0) * special("ntid.x")
    values[0] = values[0] * special("ntid.y") + special("tid.y")
    inside = slot.below(_narrow(threads.columns)) & values[0].below(_narrow(threads.first.base))
    at, left = origin(a.addresses), _narrow(threads.loop.size)
    for digit, value in zip((threads.first, threads.second, threads.third), values, strict=False):
        at, left = advance_narrowly(at, digit.step, value), left - value * _narrow(digit.rows)
        if config.joined:  # The grid is sized for the larger plan, so it may overhang this one.
            inside &= value.below(_narrow(digit.base))
    return inside, slot.to("int64", signed=False), at, left


def thread_number(blocks: Blocks) -> Value:
    """Returns this thread's number in a flat grid."""
    block, size, thread = (
        n.to("int64", False) for n in (blocks[0], special("ntid.x"), special("tid.x"))
    )
    return block * size + thread


def by_division(machine: Machine, a: Arguments, number: Value) -> Assignment:
    threads = a.threads
    rest, slot = divide(machine, number, threads.columns, threads.columns_reciprocal)
    at, left = origin(a.addresses), threads.loop.size
    for digit in (threads.first, threads.second, threads.third, threads.last):
        value = rest
        if digit is not threads.last:
            rest, value = divide(machine, rest, digit.base, digit.reciprocal)
        at, left = advance(at, digit.step, value), left - value * digit.rows
    return number < threads.total, slot, at, left


def assign(
    machine: Machine, a: Arguments, blocks: Blocks, variant: Variant, config: KernelConfig
) -> Assignment:
    """Returns whether the thread has work, its slot in a row, its first token and its row count."""
    if config.lean:
        inside, slot, at, left = _by_axes(a, blocks, config)
    else:
        inside, slot, at, left = by_division(machine, a, thread_number(blocks))
    most = a.threads.rows.to(left.dtype)
    first = needed(at, variant)._replace(column=at.column) if config.tokens else needed(at, variant)
    return inside, slot, first, _narrow(where(left < most, left, most))
