"""Makes a CPU `Job` from a `Plan`, by choosing its threads, its store policy and its kernel."""

from __future__ import annotations

from collections.abc import Sequence

from ..launch import Launch
from ..plan import Plan, Tables, Target
from ..replay.tape import Tape, greatest, least
from . import builtin, compiler, memory, points, policies, schedule, tables, target, threads
from .job import Job, Progress, ThreadTeam, Tiles, Tiling
from .policies import StorePolicy

#: Results smaller than this are written by the calling thread, which keeps the GIL.
SMALL_BYTES = 128 << 10
#: Each thread must have at least this many bytes to write. Torch's OpenMP threads are already
#: spinning, so they are worth using for less work than our pool's threads, which must wake up.
OPENMP_BYTES = 64 << 10
POOL_BYTES = 2 << 20
#: Large jobs come in chunks of about this size, so that a slow thread does not hold up the rest.
CHUNK_BYTES = 16 << 20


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


def _widest_stream(plan: Plan, lengthwise: bool) -> int:
    """Return the bytes in the widest streaming store that is always aligned, or 0 if none is."""
    bits, size = plan.addresses.out, plan.variant.itemsize
    for axis in (*plan.axes, *plan.outer):
        bits |= axis.step.out
    if lengthwise:
        # These loops find a vector boundary themselves, so only the elements must be aligned.
        return target.vector_bytes() * ((bits | plan.row.out_step) % size == 0)
    for column in plan.boundaries:
        bits |= column * size
    return next((size for size in (target.vector_bytes(), 16) if bits % size == 0), 0)


def _store_policy(plan: Plan, tiled: Tiling) -> StorePolicy:
    lengthwise = tiled in ("transposed", "by_channel")
    size, variant = plan.out_bytes, plan.variant
    # In the cache, streaming stores are slower, and the kernel prefetches a few lines by itself.
    if size < SMALL_BYTES or not (plan.dense or lengthwise) or memory.stays_in_cache(size):
        return StorePolicy()
    if plan.target is Target.IN_PLACE or variant.combine.reduces or variant.norm_input:
        return policies.PREFETCHED
    policy = policies.beyond_cache(
        bool(plan.target is Target.FRESH and size >= memory.ALWAYS_MAPPED_AFRESH)
    )
    # Row by row, every row computes its own encoding. Only positions that count up make that cheap.
    cheap = variant.anchored and not variant.positions
    if policy.streams and policy.row_by_row and not (cheap and variant.itemsize > 2):
        # Zen 3 streams well only one row at a time, and takes up to eight times as long for four.
        # 16-bit types need several rows at a time, to share their arithmetic.
        return policies.BOTH_PREFETCHED
    widest = _widest_stream(plan, lengthwise) if policy.streams else 0
    streams = widest if widest >= policy.streams else 0
    return policy._replace(
        streams=streams,
        out_prefetch_bytes=0 if streams else policy.out_prefetch_bytes,
        row_by_row=policy.row_by_row * cheap,
    )


def shaped(plan: Plan, tiled: Tiling) -> Plan:
    """Return the plan as the loop that `tiled` names takes it."""
    twins = plan.waves and plan.waves.twins
    if tiled == "by_channel":
        return schedule.by_channel(plan)
    # Each sine shares its phase with its cosine. Integer waves in adjacent pairs skip this, because
    # `LoopConfig.paired` serves them better.
    if plan.variant.encoding == "integer" and twins and twins.pairing == "pairs":
        return plan
    return plan.twinned()


def _job_of_points(tape: Tape, plan: Plan, tensors: bool) -> Job:
    count, team = _thread_team(tape, points.bytes_touched(plan), tensors)
    # If OpenMP starts more threads than get work, add no chunks: the spare ones must find none.
    walk = points.schedule(plan, count, is_shared_out=bool(team.parallel and count == team.size))
    tape.keep(plan.hash_grid)
    found = Tables(hash_grid=0 if plan.hash_grid is None else plan.hash_grid.ctypes.data)
    kernel = compiler.address(f"cpu.{plan.variant.encoding}", plan.variant)
    axes = sorted(plan.axes, key=lambda axis: axis.size > 1)
    return Job(plan.addresses, Progress(), plan.row, found, walk, kernel, team, Tiles(), *axes)


def _job(tape: Tape, plan: Plan, tensors: bool) -> Job:
    if plan.variant.by_points:
        return _job_of_points(tape, plan, tensors)
    tiled = schedule.tiled(plan)
    plan = shaped(plan, tiled)
    size, policy = plan.out_bytes, _store_policy(plan, tiled)
    by_policy = bool(policy.streams or policy.prefetch_bytes)
    config = schedule.loop_config(plan, tiled, size < SMALL_BYTES, by_policy)
    if schedule.gains_from_order(plan):
        config = schedule.in_order(plan.variant, config)
    count, team = _thread_team(tape, size, tensors)
    waves, arrays = tables.lay_out(plan, schedule.pitch(plan), config)
    if plan.rates is not None:
        waves = waves._replace(rates=plan.rates)
    tape.keep(arrays)
    # The weight's gradient is summed in an order that must not depend on the number of threads.
    sums_weights = plan.variant.norm_input is not None
    walk, chunks = schedule.schedule(plan, config, policy, 1 if sums_weights else count), count
    # If OpenMP starts more threads than get work, add no chunks: the spare ones must find none.
    if team.parallel and count == team.size:
        chunks *= greatest(1, size // (count * CHUNK_BYTES))
    walk = walk._replace(chunks=plan.row.partials if sums_weights else least(walk.items, chunks))
    row, walk, tiles = schedule.with_tiles(plan, config, walk)
    plan, walk = schedule.with_sums(plan, schedule.with_draws(plan, config, walk))
    kernel = compiler.address("cpu.kernel", plan.variant, config)
    return Job(plan.addresses, Progress(), row, waves, walk, kernel, team, tiles, *plan.axes)


def prepare(tape: Tape, plans: Sequence[Plan], tensors: bool) -> Launch:
    """Return a launch that runs a job for each plan.

    `tensors` says whether the arrays are torch's, in which case torch's thread count applies.
    """
    jobs = tuple(_job(tape, each, tensors) for each in plans)
    return Launch(builtin.function("cpu.entry"), jobs)
