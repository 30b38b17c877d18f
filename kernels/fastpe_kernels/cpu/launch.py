"""A plan to a CPU launch: its threads, and its kind of store."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ..launch import Launch
from ..plan import Plan, Target, Word, flatten, pack
from ..replay.tape import Tape, greatest, least, value_of
from . import builtin, calibration, compiler, memory, schedule, tables, target, threads
from .calibration import StorePolicy
from .job import Job, LoopConfig, Progress, ThreadTeam

#: Results smaller than this are written by the calling thread, which keeps the GIL.
SMALL_BYTES = 128 << 10
#: The least work worth a thread: one of torch's, which spins, and one of ours, which must wake.
OPENMP_BYTES = 64 << 10
POOL_BYTES = 2 << 20
#: Large jobs come in chunks of about this size, so that a slow thread does not hold up the rest.
CHUNK_BYTES = 16 << 20
#: How far to prefetch in a crowded cache. 1 to 2 KiB measure alike, and 512 bytes gain half.
CROWDED_PREFETCH_BYTES = 1536


def _thread_team(tape: Tape, size: Word, tensors: bool) -> tuple[Word, ThreadTeam]:
    """How many threads get work in a job that writes `size` bytes, and their team."""
    if size < SMALL_BYTES:
        return 1, ThreadTeam()
    limit, openmp_threads = tape.ask_each(threads.available, tensors)
    openmp = threads.openmp() if openmp_threads >= limit else None
    count = least(limit, size // (OPENMP_BYTES if openmp else POOL_BYTES))
    if count <= 1:
        return 1, ThreadTeam(releases_gil=1)
    if openmp:  # all of its threads start, since OpenMP would end the spare ones
        return count, openmp._replace(size=openmp_threads)
    parallel, helper = (compiler.address("cpu.pool", helper) for helper in (False, True))
    count = least(count, threads.POOL_THREADS)
    return count, ThreadTeam(1, parallel, count, threads.pool(helper))


def _widest_stream(plan: Plan, config: LoopConfig) -> int:
    """The most bytes that a streaming store may write at once, given that it must be aligned."""
    bits, size = plan.addresses.out, plan.variant.itemsize
    for axis in (*plan.axes, *plan.outer):
        bits |= axis.step.out
    if config.lengthwise:  # which steps to a boundary by itself
        return target.vector_bytes() * ((bits | plan.row.out_step) % size == 0)
    for column in plan.boundaries:
        bits |= column * size
    return next((size for size in (target.vector_bytes(), 16) if bits % size == 0), 0)


def _in_the_cache(size: Word) -> StorePolicy:
    """Streaming stores lose there, and prefetching is wasted work until some lines miss.

    Misses begin long before the cache is full, as an allocator often alternates two results.
    Asking for the source and the result then saves up to a quarter on Zen 5, where either alone
    can lose. A calibration cannot find that, since its trials keep their arrays cached.
    """
    if target.is_zen5() and 4 * size >= memory.cache_bytes():
        return StorePolicy(
            prefetch_bytes=CROWDED_PREFETCH_BYTES, out_prefetch_bytes=CROWDED_PREFETCH_BYTES
        )
    return StorePolicy()


def _store_policy(
    plan: Plan, config: LoopConfig, threaded: bool, job_with: Callable[[StorePolicy], Job]
) -> StorePolicy:
    size, variant = plan.out_bytes, plan.variant
    if size < SMALL_BYTES or not (plan.dense or config.lengthwise):
        return StorePolicy()
    one_array = plan.target is Target.IN_PLACE or variant.combine.reduces
    if memory.stays_in_cache(size):
        return StorePolicy() if one_array else _in_the_cache(size)
    if one_array:
        # This cannot be calibrated: in place, a second trial would add the encoding again.
        return StorePolicy(prefetch_bytes=calibration.PREFETCH_BYTES)
    unmapped = plan.target is Target.FRESH and size >= memory.ALWAYS_MAPPED_AFRESH

    def trial(policy: StorePolicy) -> Callable[[], object]:
        job = job_with(policy)
        items = value_of(job.schedule.items)
        items = min(items, -(-items * calibration.TRIAL_BYTES // value_of(size)))
        job = job._replace(schedule=job.schedule._replace(items=items))
        packed = pack(tuple(map(value_of, flatten(job))))
        if unmapped:
            memory.discard(value_of(plan.addresses.out), value_of(size))
        return functools.partial(builtin.function("cpu.entry"), packed)

    return calibration.choose(
        (variant, config, threaded, unmapped), _widest_stream(plan, config), trial
    )


def _job(tape: Tape, plan: Plan, tensors: bool) -> Job:
    twins = plan.waves and plan.waves.twins
    tiled = schedule.tiled(plan)
    if tiled == "by_channel":
        plan = schedule.by_channel(plan)
    elif not (plan.variant.encoding == "integer" and twins and twins.pairing == "pairs"):
        plan = plan.twinned()  # which `LoopConfig.paired` does better
    variant, size = plan.variant, plan.out_bytes
    config = schedule.loop_config(plan, tiled, size < SMALL_BYTES)
    count, team = _thread_team(tape, size, tensors)
    waves, arrays = tables.lay_out(plan, schedule.pitch(plan), config)
    if plan.rates is not None:
        waves = waves._replace(rates=plan.rates)
    tape.keep(arrays)

    def job_with(policy: StorePolicy) -> Job:
        walk, chunks = schedule.schedule(plan, config, policy, count), count
        if team.parallel and count == team.size:  # else OpenMP's spare threads must find no chunk
            chunks *= greatest(1, size // (count * CHUNK_BYTES))
        walk = walk._replace(chunks=least(walk.items, chunks))
        prefetches = bool(
            size >= SMALL_BYTES and variant.combine.reads_source and walk.prefetch_bytes
        )
        chosen = config._replace(
            streams=policy.streams,
            prefetches=prefetches,
            out_prefetch_bytes=policy.out_prefetch_bytes,
        )
        kernel = compiler.address("cpu.kernel", variant, chosen)
        row, walk, tiles = schedule.with_tiles(plan, config, walk)
        return Job(plan.addresses, Progress(), row, waves, walk, kernel, team, tiles, *plan.axes)

    return job_with(_store_policy(plan, config, bool(team.parallel), job_with))


def prepare(tape: Tape, plans: Sequence[Plan], tensors: bool) -> Launch:
    """`tensors`: whether the arrays are torch's, whose thread count then applies."""
    jobs = tuple(_job(tape, each, tensors) for each in plans)
    return Launch(builtin.function("cpu.entry"), jobs)
