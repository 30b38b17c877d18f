"""What a CPU kernel is given: a `Job` at run time, and a `LoopConfig` at compile time.

A kernel is native code that takes one address, so everything that it must know about a call is
packed there as consecutive int64 words. `Job` names those words, and both sides use it:

    packed = pack(job)              # on the host
    a = cpu.record(address, Job)    # in the kernel, which can then read a.row.width

One kernel serves many jobs, but each `Variant` and `LoopConfig` needs a kernel of its own.

A job has two *own* axes, along which each token has its own encoding, as in a sequence. It also has
two *shared* axes, along which all tokens have the same encoding, as in a batch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from ..plan import Addresses, Axis, Cursor, Row, Tables, Word, offsets_in

if TYPE_CHECKING:
    from ..dsl.values import Value

#: A position is an anchor (a multiple of this) plus a step below it.
STEPS = 32
#: With `Variant.keeps_anchors`, the anchors from position 0 on are kept, as many as start within
#: this many bytes.
KEPT_ANCHOR_BYTES = 1 << 20
#: Wave tables and scratch rows end in this many spare columns, so that a vector may overrun.
PADDING = 16
#: The column loop is unrolled over this many rows. Reading a table from the L2 cache costs about
#: half as much again as moving x from the L3, so the rows share each read. Several streams of data
#: also keep more of the memory system busy than one does.
UNROLL = 4
#: The encodings of this many tokens are transposed at a time, from the first-level cache.
STAGED_TOKENS = 16
#: For channels-first data, this many values of the encoding are computed at a time, so that they
#: stay in the first-level cache.
RUN = 4096
#: Dropout's draws are made four vectors of counters at a time, so they may overrun a row at either
#: end: by 7 draws of 2 bytes before it, and by 7 and four vectors of 128 after it. A row has this
#: many spare bytes on each side, which are whole cache lines.
DRAWS_BEFORE, DRAWS_AFTER = 64, 1088

Tiling = Literal["", "staged", "transposed", "by_channel"]


class LoopConfig(NamedTuple):
    """The choices about a kernel's loops that are compiled into it.

    Each costs the user a compile. So a choice is made at run time, from `Schedule`, wherever that
    is about as fast.
    """

    #: The number of rows over which the column loop is unrolled: `UNROLL` or 1.
    unroll: int
    #: Whether the unrolled rows lie along a shared axis, and so have one encoding. If not, they lie
    #: `STEPS` tokens apart, so that consecutive positions give them the same row of the step table.
    shares: bool
    #: Whether columns 2k and 2k + 1 are the sine and the cosine of one phase, in either order. That
    #: halves the size of the step table and of the anchors.
    paired: bool
    #: Whether the row kernel follows the store policy in `Schedule`. If the data is cached, testing
    #: for that in the column loop would cost a tenth of the time or more.
    by_policy: bool = False
    #: Whether a row kernel without a policy also has loops for two and for three shared rows.
    ragged: bool = False
    #: Whether the source's rows have gaps between them, as in a transpose. The processor's own
    #: prefetcher cannot follow those, so the kernel always prefetches the next row.
    hops: bool = False
    #: Which loop of `tiles.py` or `lengthwise.py` serves rows whose columns are not adjacent. It is
    #: empty for the ordinary loop.
    tiled: Tiling = ""
    #: Whether the shared rows are adjacent, as a token's heads are, and go one by one in the order
    #: of memory. The first of them computes the encoding for the others.
    in_order: bool = False

    @property
    def takes_few(self) -> bool:
        """Whether two or three shared rows are combined together, and not each alone."""
        return self.shares and (self.by_policy or self.ragged)

    @property
    def slots(self) -> int:
        """The number of encodings in use at once, each of which has its own scratch memory."""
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
    #: The calling thread's floating-point settings, which `entry.py` fills in. The other threads
    #: take them too, or the result would depend on which thread wrote it.
    float_mode: Word = 0


class Progress(NamedTuple):
    """Counters that the threads update atomically."""

    claimed: Word = 0
    finished: Word = 0


class Schedule(NamedTuple):
    """How a job's work is divided, and how much scratch memory each thread needs.

    The unit of work is an *item*: a *tile* of tokens along the inner own axis, for a *group* of
    rows along the inner shared axis. `schedule.py` has an example.
    """

    #: The number of chunks. A chunk is a run of consecutive items that one thread claims.
    chunks: Word
    items: Word
    #: The number of tokens in a tile, and the number of tiles along the axis.
    tile: Word = 0
    tiles: Word = 0
    #: The number of rows in a group, and the number of groups along the axis.
    group: Word = 0
    groups: Word = 0
    #: If the inner loop runs along the shared axis, the rows that it takes in each step. It is 0 if
    #: that loop runs along the tokens.
    across: Word = 0
    #: The bytes in each streaming store, which bypasses the caches: 16 or a whole vector. It is 0
    #: for ordinary stores.
    streams: Word = 0
    #: How many bytes ahead to prefetch the source, or 0 to prefetch nothing.
    prefetch_bytes: Word = 0
    #: How many bytes ahead to prefetch the result as well, or 0.
    out_prefetch_bytes: Word = 0
    #: 1 if the loop for channels-first data takes one batch row at a time, and is not unrolled.
    row_by_row: Word = 0
    #: 1 if the columns that the kernel combines are adjacent, so that it can use vectors.
    dense: Word = 0
    #: The number of blocks of columns, which is 1 unless `Variant.grid` is set.
    blocks: Word = 0
    #: The bytes in one row of the step table or of scratch memory.
    pitch: Word = 0
    #: The bytes of scratch memory for one token.
    slot: Word = 0
    #: The bytes of scratch memory that one thread needs in all.
    scratch: Word = 0
    #: The bytes of scratch memory for one row's draws, if there is dropout.
    draws: Word = 0
    #: Where in scratch memory a norm's numbers for the rows of an item start.
    sums: Word = 0
    #: For `totals.py`, where its scratch memory starts, and how many heads have sums of their own.
    totals: Word = 0
    heads: Word = 0


class Tiles(NamedTuple):
    """Where a kernel with `LoopConfig.tiled` finds its columns, and where it stages them.

    The job's `Row` then describes the rows in scratch memory, and not those of the arrays.
    """

    #: The bytes from one column to the next in each array. A step is 0 if the kernel uses that
    #: array where it lies, without staging it.
    source_step: Word = 0
    out_step: Word = 0
    #: The address of the function in `transpose.py`, compiled for the size of the staged elements.
    move: Word = 0
    #: The offsets of two staging areas in scratch memory, and the bytes in one row of each.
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

    def place(self, at: Cursor, token: Value, copy: Value) -> Cursor:
        """Return `at`, moved `token` steps on the inner own axis and `copy` on the shared one."""
        steps = zip(at, self.own.step, self.shared.step.of_data(), strict=True)
        return Cursor(*(start + own * token + shared * copy for start, own, shared in steps))


PROGRESS = offsets_in(Job).progress
