"""The block of words that a CPU kernel is given, and the choices compiled into it."""

from __future__ import annotations

from typing import NamedTuple

from ..plan import Axis, Call, Row, Tables, Variant, Word, offsets_in

#: A position is an anchor (a multiple of this) plus a step below it.
STEPS = 32
#: Wave tables and scratch rows end in this many spare columns, so that a vector may overrun.
PADDING = 16


class Form(NamedTuple):
    #: Encode a tile of tokens once into scratch memory, then use it along the shared axes.
    staged: bool
    #: Ask for the source ahead of its use.
    prefetches: bool
    #: Write past the caches.
    streams: bool
    #: Columns 2k and 2k + 1 have one rate, so they share a cosine and a sine in the step table.
    #: That halves what is read from the L2 cache, which limits a batch of one.
    paired: bool


def lanes(variant: Variant) -> int:
    """Columns per vector: 32 bytes of the array. LLVM splits them where registers are narrower."""
    return 32 // variant.itemsize


class Progress(NamedTuple):
    """Counters that the threads update atomically."""

    claimed: Word = 0
    finished: Word = 0


class Schedule(NamedTuple):
    """An item is a tile of the inner own axis by a group of the inner shared axis."""

    chunks: Word  # runs of items, each claimed by one thread
    items: Word
    tile: Word
    tiles: Word
    group: Word
    groups: Word
    dense: Word
    blocks: Word
    pitch: Word  # bytes in a row of the step table or of scratch memory
    stage: Word  # offset of the staged tile in scratch memory
    scratch: Word  # its size


class Job(NamedTuple):
    call: Call
    progress: Progress
    row: Row
    tables: Tables
    schedule: Schedule
    own_outer: Axis
    own: Axis
    shared_outer: Axis
    shared: Axis


class Threads(NamedTuple):
    """Who runs the kernel."""

    kernel: Word
    releases_gil: Word = 0
    #: `parallel(kernel, job, size, context)` runs it on that many threads and waits for them all:
    #: OpenMP's `GOMP_parallel`, or our pool. 0 for the calling thread alone.
    parallel: Word = 0
    size: Word = 1
    context: Word = 0


class Order(NamedTuple):
    """What the entry point is given."""

    job: Job
    threads: Threads


PROGRESS = offsets_in(Job).progress
