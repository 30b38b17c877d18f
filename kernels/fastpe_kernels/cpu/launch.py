"""A plan to a CPU launch: tiles, threads and the kind of store."""

from __future__ import annotations

from ..launch import Launch
from ..plan import ITEMSIZE, Call, Plan, Word
from ..replay.tape import Tape, greatest, least
from . import builtin, compiler, memory, tables, threads
from .job import PADDING, Form, Job, Order, Progress, Schedule, Threads, lanes

#: Results smaller than this are written by the calling thread, which keeps the GIL.
SMALL_BYTES = 128 << 10
#: The least work worth a thread: one of torch's, which spins, and one of ours, which must wake.
OPENMP_BYTES = 64 << 10
POOL_BYTES = 2 << 20
#: Large jobs come in chunks of about this size, so that a slow thread does not hold up the rest.
CHUNK_BYTES = 16 << 20
#: Prefetching took a third off bfloat16's time on large arrays, and is wasted work on small ones.
PREFETCH_BYTES = 4 << 20
TILE_BYTES = 32 << 10
#: How many rows along a shared axis use one staged tile, when they lie far apart. In a large fresh
#: result it is half this, so that a huge page is filled while still cached from being cleared.
GROUP = 8


def _schedule(plan: Plan, staged: bool) -> Schedule:
    variant, (own_outer, own, shared_outer, shared) = plan.variant, plan.axes
    blocks = len(plan.waves.blocks) if plan.waves and variant.grid else 1
    columns = plan.row.width * (2 if variant.rotates else 1)
    size = 8 if variant.encoding == "weights" else ITEMSIZE[variant.compute]
    pitch = -(-(columns + blocks * PADDING) * size // 64) * 64
    tile = greatest(1, least(own.size, TILE_BYTES // (columns * size)))
    fresh = not plan.overwrites and plan.out_bytes > memory.cache_bytes()
    group = least(shared.size, GROUP // 2 if fresh else GROUP)
    if shared.size > 1 and abs(shared.step.out) < abs(own.step.out):  # follow the memory's order
        tile, group = 1, least(shared.size, 32 * GROUP)
    tiles, groups = -(-own.size // tile), -(-shared.size // group)
    stage = (2 + variant.coordinates + blocks // 8) * pitch
    sums = 8 * lanes(variant) * variant.coordinates
    return Schedule(
        chunks=1,
        items=own_outer.size * shared_outer.size * groups * tiles,
        tile=tile,
        tiles=tiles,
        group=group,
        groups=groups,
        dense=plan.dense,
        blocks=blocks,
        pitch=pitch,
        stage=stage,
        scratch=stage + (tile * pitch if staged else sums),
    )


def _streams(plan: Plan, out: Word) -> bool:
    """Streaming stores win beyond the cache and lose inside it, or where the line is already there.

    It is there in place, and in fresh memory, which the system has just cleared.
    """
    variant, row = plan.variant, plan.row
    if not (plan.overwrites and plan.dense) or variant.combine == "pullback":
        return False
    columns = [row.width, row.encoded_from, row.copied_from]
    columns += [block.first for block in plan.waves.blocks] if plan.waves else []
    starts = [out, *(n * variant.itemsize for n in columns)]
    starts += [axis.step.out for axis in (*plan.axes, *plan.outer)]
    return 2 * plan.out_bytes > memory.cache_bytes() and not any(n % 16 for n in starts)


def _share(tape: Tape, kernel: int, size: Word, items: Word, tensors: bool) -> tuple[Threads, Word]:
    """Who runs a job that writes `size` bytes, and in how many chunks."""
    if size < SMALL_BYTES:
        return Threads(kernel), 1
    limit, openmp_threads = tape.ask_each(threads.available, tensors)
    on_openmp = openmp_threads >= limit
    count = least(least(limit, items), size // (OPENMP_BYTES if on_openmp else POOL_BYTES))
    alone = Threads(kernel, releases_gil=1)
    if count <= 1:
        return alone, 1
    chunks = least(items, count * greatest(1, size // (count * CHUNK_BYTES)))
    if on_openmp:
        # All of its threads start, since OpenMP would end the spare ones. They find nothing to do
        # if there are only `count` chunks.
        everyone = alone._replace(parallel=threads.openmp(), size=openmp_threads)
        return everyone, chunks if count == openmp_threads else count
    parallel, helper = (compiler.address("cpu.pool", helper) for helper in (False, True))
    count = least(count, threads.POOL_THREADS)
    return alone._replace(parallel=parallel, size=count, context=threads.pool(helper)), chunks


def prepare(tape: Tape, plan: Plan, call: Call, tensors: bool) -> Launch:
    """`tensors`: whether the arrays are torch's, whose thread count then applies."""
    variant, size, paired = plan.variant, plan.out_bytes, plan.paired
    *_, shared = plan.axes
    # Staging costs a pass of its own, which a cheap encoding earns back only over several uses.
    staged = variant.encoding != "table" and variant.combine != "pullback"
    staged = staged and shared.size > (3 if paired else 1)
    streams = size >= SMALL_BYTES and _streams(plan, call.out)
    kernel = compiler.address(
        "cpu.kernel", variant, Form(staged, size >= PREFETCH_BYTES, streams, paired)
    )
    schedule = _schedule(plan, staged)
    addresses, arrays = tables.lay_out(plan.waves, variant.compute, schedule.pitch, paired)
    tape.keep(arrays)
    who, chunks = _share(tape, kernel, size, schedule.items, tensors)
    job = Job(call, Progress(), plan.row, addresses, schedule._replace(chunks=chunks), *plan.axes)
    return Launch(builtin.function("cpu.entry"), Order(job, who))
