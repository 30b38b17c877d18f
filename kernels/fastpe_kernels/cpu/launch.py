"""A plan to a CPU launch: tables, tiles, threads and the kind of store."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from .. import memo
from ..plan import ITEMSIZE, Call, Launch, Plan, Tables, Waves, pack
from . import compiler, entry, memory, threads
from .job import FINISHED, PADDING, STEPS, Form, Job, Progress, Schedule, lanes

#: Results smaller than this are written by the calling thread, which keeps the GIL.
SMALL_BYTES = 128 << 10
#: The least work worth a thread: one of torch's, which spins, and one of ours, which must wake.
TEAM_BYTES = 64 << 10
POOL_BYTES = 2 << 20
#: Large jobs come in chunks of about this size, so that a slow thread does not hold up the rest.
CHUNK_BYTES = 16 << 20
#: Prefetching took a third off bfloat16's time on large arrays, and is wasted work on small ones.
PREFETCH_BYTES = 4 << 20
TILE_BYTES = 32 << 10
#: How many rows along a shared axis use one staged tile, when they lie far apart. In a large fresh
#: result it is half this, so that a huge page is filled while still cached from being cleared.
GROUP = 8

_tables = memo.cache()


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _padded(values: np.ndarray) -> np.ndarray:
    result = _aligned((values.size + PADDING,), values.dtype)
    result[: values.size] = values.ravel()
    return result


def _step_table(rates: np.ndarray, dtype: str, pitch: int, paired: bool) -> np.ndarray:
    table = _aligned((STEPS, 1 if paired else 2, pitch // ITEMSIZE[dtype]), dtype)
    exact = np.longdouble if dtype == "float64" else np.float64
    radians_per_unit = np.arctan(exact(1)) * exact(2.0**-61)
    for step, rows in enumerate(table[..., : rates.size]):
        angles = (rates * np.uint64(step)).view(np.int64).astype(exact) * radians_per_unit
        if paired:
            rows[0, ::2], rows[0, 1::2] = np.cos(angles[::2]), np.sin(angles[::2])
        else:
            rows[:] = np.cos(angles), np.sin(angles)
    return table


def _lay_out(waves: Waves | None, dtype: str, pitch: int, paired: bool) -> tuple[Tables, object]:
    """The addresses of the wave tables, and what keeps them alive."""
    if waves is None:
        return Tables(), None
    if found := _tables.get(key := (waves, dtype, pitch, paired)):
        return found
    arrays = {name: _padded(values) for name, values in waves.arrays(dtype).items()}
    if waves.rates is not None and waves.rates.dtype == np.uint64:
        arrays["steps"] = _step_table(waves.rates, dtype, pitch, paired)
    tables = Tables(**{name: values.ctypes.data for name, values in arrays.items()})
    size = sum(values.nbytes for values in arrays.values())
    return memo.remember(_tables, key, (tables, arrays), size)


def _schedule(plan: Plan, staged: bool) -> Schedule:
    variant, (own_outer, own, shared_outer, shared) = plan.variant, plan.axes
    blocks = len(plan.waves.blocks) if plan.waves and variant.grid else 1
    columns = plan.row.width * (2 if variant.rotates else 1)
    size = 8 if variant.code == "weights" else ITEMSIZE[variant.compute]
    pitch = -(-(columns + blocks * PADDING) * size // 64) * 64
    tile = max(1, min(own.size, TILE_BYTES // (columns * size)))
    fresh = not plan.overwrites and plan.out_bytes > memory.cache_bytes()
    group = min(shared.size, GROUP // 2 if fresh else GROUP)
    if shared.size > 1 and abs(shared.step.out) < abs(own.step.out):  # follow the memory's order
        tile, group = 1, min(shared.size, 32 * GROUP)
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


def _can_stream(plan: Plan) -> bool:
    """Streaming stores win beyond the cache and lose inside it, or where the line is already there.

    It is there in place, and in fresh memory, which the system has just cleared.
    """
    variant, row = plan.variant, plan.row
    if not (plan.overwrites and plan.dense) or variant.combine == "pullback":
        return False
    columns = [row.width, row.coded_from, row.copied_from]
    columns += [block.first for block in plan.waves.blocks] if plan.waves else []
    starts = [n * variant.itemsize for n in columns] + [axis.step.out for axis in plan.axes]
    return 2 * plan.out_bytes > memory.cache_bytes() and not any(n % 16 for n in starts)


def _on_pool(worker: int, job: Job, count: int, keep: object) -> Launch:
    work, packed = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(worker), pack(job)
    block = ctypes.c_int64 * (len(packed) // 8)

    def launch(_stream: int, *call: Any, _keep: object = keep) -> None:
        words = block.from_buffer_copy(packed)
        words[: len(call)] = [word if type(word) is int else word.ctypes.data for word in call]
        threads.run_on_pool(work, words, count)
        if words[FINISHED] != job.schedule.chunks:
            raise MemoryError(f"cannot allocate {job.schedule.scratch} bytes of scratch memory")

    return launch


def bind(plan: Plan, tensors: bool) -> Launch:
    """`tensors`: whether the arrays are torch's, whose thread count then applies."""
    variant, size = plan.variant, plan.out_bytes
    paired = plan.paired
    # Staging costs a pass of its own, which a cheap code earns back only over several uses.
    staged = plan.axes[-1].size > (3 if paired else 1) and variant.code != "table"
    staged = staged and variant.combine != "pullback"
    form = Form(staged, prefetches=size >= PREFETCH_BYTES, streams=False, paired=paired)
    schedule = _schedule(plan, staged)
    tables, keep = _lay_out(plan.waves, variant.compute, schedule.pitch, paired)

    def job(chunks: int) -> Job:
        timed = schedule._replace(chunks=chunks)
        return Job(Call(), Progress(), plan.row, tables, timed, *plan.axes)

    if size < SMALL_BYTES:
        return entry.bind(entry.How(compiler.address("worker", variant, form)), job(1), keep)

    @functools.cache
    def runner(limit: int, team: int, streams: bool) -> Launch:
        worker = compiler.address("worker", variant, form._replace(streams=streams))
        on_team = team >= limit
        count = max(1, min(limit, schedule.items, size // (TEAM_BYTES if on_team else POOL_BYTES)))
        if count == 1:
            return entry.bind(entry.How(worker, 1), job(1), keep)
        chunks = min(schedule.items, count * max(1, size // (count * CHUNK_BYTES)))
        if not on_team:
            return _on_pool(worker, job(chunks), count, keep)
        # The whole team starts, since OpenMP would end the spare threads of a smaller one. They
        # find nothing to do if there are only `count` chunks.
        how = entry.How(worker, team, threads.openmp())
        return entry.bind(how, job(chunks if count == team else count), keep)

    can_stream = _can_stream(plan)

    def launch(*words: Any) -> None:
        runner(*threads.available(tensors), can_stream and words[2] % 16 == 0)(*words)

    return launch
