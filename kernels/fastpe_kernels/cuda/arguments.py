"""The scalar arguments of a CUDA kernel, and the choices compiled into it."""

from __future__ import annotations

from typing import NamedTuple

from ..plan import Addresses, Axis, Cursor, Row, Tables, Variant, Word


class KernelConfig(NamedTuple):
    """The choices that are compiled into a CUDA kernel and depend on the call's layout."""

    #: The alignment that all rows have. With 16, a thread moves whole 16-byte vectors. With 0, it
    #: moves single elements at any stride. With 1, even those elements are misaligned.
    align: int
    #: Whether a thread loops along a shared axis, so that it computes its encoding only once.
    reuses: bool
    #: A *lean* kernel reads the digits of its `ThreadMap` from the grid's own axes and takes 32-bit
    #: steps, so that it need not divide. This is the number of such digits: 3, or 2 where the
    #: grid's x counts the pieces of a long row. With 0, the digits are divided out of one 64-bit
    #: thread number, which fits any layout.
    lean: int = 0
    #: Whether each thread has only one row, and so needs no loop.
    single: bool = False
    #: If the kernel takes `Both`, the grid's axis ("x", "y" or "z") along which the second plan's
    #: blocks follow the first's.
    joined: str = ""
    #: For `lengthwise.py` and `permuted.py`, the number of adjacent tokens that one access moves.
    tokens: int = 0
    #: For `permuted.py`, the array in which tokens and not columns are adjacent: "source" or "out".
    transposed: str = ""
    #: For `norm.py`, whether all of a thread's pairs of channels fit in its registers.
    holds: bool = False


WARP = 32
#: In `norm.py`, a thread takes runs of this many pairs whatever the dtype and the alignment, so
#: that the terms of a sum are always added in the same order.
NORM_RUN = 8
#: In `permuted.py`, this many threads lie side by side along a row, and cover 128 bytes of it.
THREADS_ALONG_ROW = 8


def copy_lanes(variant: Variant, config: KernelConfig) -> int:
    """Returns the number of elements that one load or store moves."""
    return 16 // variant.itemsize if config.align == 16 else 1


def lanes(variant: Variant, config: KernelConfig) -> int:
    """Returns the number of columns of the encoding that one thread owns."""
    return max(1, copy_lanes(variant, config) // (2 if variant.pairing == "pairs" else 1))


def unroll(variant: Variant) -> int:
    """Returns how many rows a thread loads before it stores any, which puts 64 bytes in flight."""
    if variant.norm:
        return 4 if variant.norm.across else 2
    return 2 if variant.pairing == "halves" else 4


class Digit(NamedTuple):
    """One digit of the thread's number, and the step that a unit of it takes."""

    base: Word
    reciprocal: Word
    step: Cursor
    #: How many rows along the loop axis a unit of this digit skips. It is 0 for all digits but the
    #: one that counts runs of those rows.
    rows: Word


class ThreadMap(NamedTuple):
    """How a thread's number maps to its columns and rows. `assignment.py` has an example.

    The number is read in mixed radix: it counts columns fastest, and then each digit in order. The
    digits follow the output's order in memory, so that the threads in flight cover a few long runs
    of it. A kernel is passed only the words that it reads.
    """

    #: The number of threads that have work.
    total: Word
    #: The number of threads for each row.
    columns: Word
    columns_reciprocal: Word
    #: How many of a row's threads have an encoding. The others only copy.
    encoded: Word
    #: The most rows that one thread takes.
    rows: Word
    #: The axis that a thread's rows lie along.
    loop: Axis
    first: Digit
    second: Digit
    third: Digit
    last: Digit
    #: If `KernelConfig.tokens` is set, this is the step from one token to the next, and `columns`
    #: counts runs of tokens.
    line: Cursor = Cursor()
    #: With a norm, `columns` counts the threads of a team, and `1 << row_bits` of them share a row.
    row_bits: Word = 0


class Alternative(NamedTuple):
    """A `plan.Switch` as words, with the address of its rates on the device."""

    flag: Word = 0
    rates: Word = 0
    amplitude: Word = 0


class Arguments(NamedTuple):
    addresses: Addresses
    row: Row
    tables: Tables
    threads: ThreadMap
    alternative: Alternative


class Both(NamedTuple):
    """The arguments of two plans in one launch, such as a rotation of queries and one of keys."""

    first: Arguments
    second: Arguments
    #: The index at which the second plan's blocks start, along the axis `KernelConfig.joined`.
    split: Word
