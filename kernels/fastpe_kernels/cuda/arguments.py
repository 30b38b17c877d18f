"""The scalar arguments of a CUDA kernel, and the choices compiled into it."""

from __future__ import annotations

from typing import NamedTuple

from ..plan import Addresses, Axis, Cursor, Row, Tables, Variant, Word


class KernelConfig(NamedTuple):
    #: The alignment that all rows have: 16 for whole vectors, 0 for single elements at any stride,
    #: 1 where even those are misaligned.
    align: int
    #: The thread loops along a shared axis, so it computes its encoding once.
    reuses: bool
    #: How many digits are axes of the grid, with 32-bit steps: 3, or 2 where x counts the pieces
    #: of a long row. With 0, they are divided out of one 64-bit number, which fits any layout.
    lean: int = 0
    #: Each thread has one row, and so no loop.
    single: bool = False
    #: The grid's axis along which a second task's blocks follow the first's, if it takes `Both`.
    joined: str = ""
    #: For `lengthwise.py` and `permuted.py`: the adjacent tokens that one access moves.
    tokens: int = 0
    #: For `permuted.py`: "source" or "out", whichever has adjacent tokens and not columns.
    transposed: str = ""


#: In `permuted.py`, the threads that lie side by side along a row: 128 bytes of it.
THREADS_ALONG_ROW = 8


def copy_lanes(variant: Variant, config: KernelConfig) -> int:
    """Elements in one access."""
    return 16 // variant.itemsize if config.align == 16 else 1


def lanes(variant: Variant, config: KernelConfig) -> int:
    """Columns of the encoding that one thread owns."""
    return max(1, copy_lanes(variant, config) // (2 if variant.pairing == "pairs" else 1))


def unroll(variant: Variant) -> int:
    """Rows whose loads a thread issues before their stores: 64 bytes in flight."""
    return 2 if variant.pairing == "halves" else 4


class Digit(NamedTuple):
    """One digit of the thread's number, and the step that a unit of it takes."""

    base: Word
    reciprocal: Word
    step: Cursor
    rows: Word  # rows along the loop, if this is the digit that counts runs of them


class ThreadMap(NamedTuple):
    """The thread's number counts columns fastest, then each digit in turn.

    The digits follow the output's order in memory, so that the threads in flight cover a few long
    runs of it. A kernel is passed only the words that it reads.
    """

    total: Word
    columns: Word  # threads per row
    columns_reciprocal: Word
    encoded: Word  # of those, the ones with an encoding; the others copy
    rows: Word  # per thread
    loop: Axis  # that those rows lie along
    first: Digit
    second: Digit
    third: Digit
    last: Digit
    #: For `KernelConfig.tokens`, the step from one token to the next. `columns` then counts
    #: their runs.
    line: Cursor = Cursor()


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
    """Two tasks in one launch, such as a rotation of queries and one of keys."""

    first: Arguments
    second: Arguments
    #: The first of the second's blocks, along `KernelConfig.joined`.
    split: Word
