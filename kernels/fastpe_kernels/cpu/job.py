"""The block of words that a CPU kernel is given, and the choices compiled into it."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ..plan import Addresses, Axis, Cursor, Row, Tables, Word, offsets_in

#: A position is an anchor (a multiple of this) plus a step below it.
STEPS = 32
#: Wave tables and scratch rows end in this many spare columns, so that a vector may overrun.
PADDING = 16
#: Reading a table from the L2 cache costs about half as much again as moving x from the L3, so
#: several rows share each read. Their streams also keep more of the memory system busy.
UNROLL = 4
#: The encodings of this many tokens are transposed at a time, from the first-level cache.
STAGED_TOKENS = 16
#: Channels-first data gets this many values of its encoding at a time, in the first-level cache.
RUN = 4096

Tiling = Literal["", "staged", "transposed", "by_channel"]


class LoopConfig(NamedTuple):
    #: Rows that go through the column loop side by side, at most `UNROLL`.
    unroll: int
    #: Those lie along a shared axis, and so have one encoding. Else they are `STEPS` tokens apart.
    shares: bool
    #: Columns 2k and 2k + 1 are a sine and a cosine, which halves the step table and the anchors.
    paired: bool
    #: Write past the caches, in pieces of this many bytes. 0 for ordinary stores.
    streams: int = 0
    #: Ask for the source ahead of its use. Where it is cached, that only costs instructions.
    prefetches: bool = False
    #: Ask for the result's lines too, this many bytes before they are written.
    out_prefetch_bytes: int = 0
    #: For rows whose columns are not adjacent: a walk in `tiles.py` or `lengthwise.py`.
    tiled: Tiling = ""

    @property
    def lengthwise(self) -> bool:
        return self.tiled in ("transposed", "by_channel")

    @property
    def slots(self) -> int:
        """Tokens in hand at once, each with scratch memory of its own."""
        return 1 if self.shares else self.unroll


class ThreadTeam(NamedTuple):
    """The threads that run a job. By default, that is the calling thread alone."""

    releases_gil: Word = 0
    #: The address of `parallel(kernel, job, size, context)`, which runs the kernel on `size`
    #: threads and waits for them all. It is OpenMP's `GOMP_parallel`, or that of our own pool.
    parallel: Word = 0
    size: Word = 1
    context: Word = 0
    #: The addresses of `omp_get_thread_num` and `omp_get_num_threads`, if the threads are OpenMP's.
    get_thread_num: Word = 0
    get_num_threads: Word = 0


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
    across: Word  # 1 if the shared axis is the inner loop
    prefetch_bytes: Word  # bytes by which to prefetch the source
    row_by_row: Word  # 1 if channels-first batch rows go one at a time
    dense: Word
    blocks: Word
    pitch: Word  # bytes in a row of the step table or of scratch memory
    slot: Word  # bytes of scratch memory for one token
    scratch: Word  # and in all


class Tiles(NamedTuple):
    """For `LoopConfig.tiled`. The job's `Row` then describes the rows in scratch memory."""

    #: Bytes from one column to the next. 0 if the kernel uses that operand where it lies.
    source_step: Word = 0
    out_step: Word = 0
    #: `transpose.py`, compiled for the size of what is staged.
    move: Word = 0
    #: Where two areas begin in scratch memory, and the bytes in a row of each.
    first: Word = 0
    first_pitch: Word = 0
    second: Word = 0
    second_pitch: Word = 0


class Job(NamedTuple):
    addresses: Addresses
    progress: Progress
    row: Row
    tables: Tables
    schedule: Schedule
    #: The address of the compiled kernel.
    kernel: Word
    team: ThreadTeam
    tiles: Tiles
    own_outer: Axis
    own: Axis
    shared_outer: Axis
    shared: Axis

    def place(self, at: Cursor, token: Word, copy: Word) -> Cursor:
        """That far along the inner own axis, and along the inner shared one."""
        steps = zip(at, self.own.step, self.shared.step.of_data(), strict=True)
        return Cursor(*(start + own * token + shared * copy for start, own, shared in steps))


PROGRESS = offsets_in(Job).progress
