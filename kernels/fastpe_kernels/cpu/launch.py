"""Makes a CPU `Job` from a `Plan`, by choosing its threads, its store policy and its kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ..launch import Launch
from ..plan import Plan, Target, flatten, pack
from ..replay.tape import Tape, greatest, least, value_of
from . import builtin, calibration, compiler, memory, schedule, tables, target, threads
from .calibration import StorePolicy
from .job import Job, LoopConfig, Progress, ThreadTeam

#: Results smaller than this are written by the calling thread, which keeps the GIL.
SMALL_BYTES = 128 << 10
#: Each thread must have at least this many bytes to write. Torch's OpenMP threads are already
#: spinning, so they are worth using for less work than our pool's threads, which must wake up.
OPENMP_BYTES = 64 << 10
POOL_BYTES = 2 << 20
#: Large jobs come in chunks of about this size, so that a slow thread does not hold up the rest.
CHUNK_BYTES = 16 << 20
#: How far ahead to prefetch when a job fills much of the cache. Distances from 1 to 2 KiB are
#: equally fast, and 512 bytes gives only half of the gain.
CROWDED_PREFETCH_BYTES = 1536


def _thread_team(tape: Tape, size: int, tensors: bool) -> tuple[int, ThreadTeam]:
    """Return how many threads get work in a job that writes `size` bytes, and their team."""
    if size < SMALL_BYTES:
        return 1, ThreadTeam()
    limit, openmp_threads = tape.ask_each(threads.available, tensors)
    openmp = threads.openmp() if openmp_threads >= limit else None
    count = least(limit, size // (OPENMP_BYTES if openmp else POOL_BYTES))
    if count <= 1:
        return 1, ThreadTeam(releases_gil=1)
    if openmp:
        # Start all of OpenMP's threads, even with no work for some, or it would end the spare ones.
        return count, openmp._replace(size=openmp_threads)
    parallel, helper = (compiler.address("cpu.pool", helper) for helper in (False, True))
    count = least(count, threads.POOL_THREADS)
    return count, ThreadTeam(1, parallel, count, threads.pool(helper))


def _widest_stream(plan: Plan, config: LoopConfig) -> int:
    """Return the bytes in the widest streaming store that is always aligned, or 0 if none is."""
    bits, size = plan.addresses.out, plan.variant.itemsize
    for axis in (*plan.axes, *plan.outer):
        bits |= axis.step.out
    if config.lengthwise:
        # These loops find a vector boundary themselves, so only the elements must be aligned.
        return target.vector_bytes() * ((bits | plan.row.out_step) % size == 0)
    for column in plan.boundaries:
        bits |= column * size
    return next((size for size in (target.vector_bytes(), 16) if bits % size == 0), 0)


def _cached_policy(size: int) -> StorePolicy:
    """Return the store policy for a result of `size` bytes that fits in the cache.

    Streaming stores are slower there, and prefetching is wasted work until some lines miss. But
    misses begin long before the cache is full, because an allocator often alternates between two
    results. Prefetching both the source and the result then saves up to a quarter of the time on
    Zen 5, where prefetching only one of them can be slower than neither. Calibration cannot find
    that out, since its trials keep their arrays cached.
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
        return StorePolicy() if one_array else _cached_policy(size)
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
        # Let each sine share its phase with its cosine. Integer waves in adjacent pairs skip this,
        # because `LoopConfig.paired` serves them better.
        plan = plan.twinned()
    variant, size = plan.variant, plan.out_bytes
    config = schedule.loop_config(plan, tiled, size < SMALL_BYTES)
    count, team = _thread_team(tape, size, tensors)
    waves, arrays = tables.lay_out(plan, schedule.pitch(plan), config)
    if plan.rates is not None:
        waves = waves._replace(rates=plan.rates)
    tape.keep(arrays)

    def job_with(policy: StorePolicy) -> Job:
        walk, chunks = schedule.schedule(plan, config, policy, count), count
        # If OpenMP starts more threads than get work, add no chunks: the spare ones must find none.
        if team.parallel and count == team.size:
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
    """Return a launch that runs a job for each plan.

    `tensors` says whether the arrays are torch's, in which case torch's thread count applies.
    """
    jobs = tuple(_job(tape, each, tensors) for each in plans)
    return Launch(builtin.function("cpu.entry"), jobs)
