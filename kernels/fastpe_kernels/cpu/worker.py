"""What each thread runs: claim a chunk of the job, and walk its tokens with a row kernel."""

from __future__ import annotations

from typing import Any

from numba import cfunc

from ..parts import tokens
from ..parts.lanes import Value
from ..plan import ITEMSIZE, Cursor, Variant
from . import codes, pullback, row, vectors
from .job import CLAIMED, FINISHED, Form, Job


def build(variant: Variant, form: Form) -> Any:
    short_nans = variant.code == "integer" or (variant.code, variant.table) == ("table", "bfloat16")
    cached, writer = vectors.Cpu(), vectors.Cpu(form.streams, short_nans)
    code = codes.choose(cached, variant, form.paired)
    staged, anchored, expanded = form.staged, variant.code == "integer", variant.code == "weights"
    if staged:
        alone = variant._replace(combine="write", dtype=variant.compute, copies=False, ids=None)
        encode = row.build(cached, alone, code)
        combine = row.build(
            writer, variant._replace(grid=False), codes.Staged(cached, variant), form.prefetches
        )
    elif variant.combine == "pullback":
        encode, combine = None, pullback.build(writer, variant, code)
    else:
        encode, combine = None, row.build(writer, variant, code, form.prefetches)

    @cached.part
    def read(job: Value) -> Any:
        return cached.record(job, Job)

    @cached.part
    def corner(a: Job, own_outer: Value, own: Value, shared_outer: Value) -> Cursor:
        at = tokens.advance(tokens.origin(a.call), a.own_outer.step, own_outer)
        return tokens.advance(
            tokens.advance(at, a.own.step, own), a.shared_outer.step, shared_outer
        )

    @cached.part
    def staging(a: Job) -> Job:
        """The job of writing the code alone, densely."""
        width = a.row.width * (2 if variant.rotates else 1)
        layout = a.row._replace(width=width, coded_from=0, out_step=ITEMSIZE[variant.compute])
        return a._replace(row=layout, schedule=a.schedule._replace(dense=1))

    @cached.part
    def into_stage(a: Job, at: Cursor, scratch: Value, token: Value) -> Cursor:
        stage = scratch + a.schedule.stage + token * a.schedule.pitch
        return tokens.advance(at, a.own.step, token)._replace(out=stage)

    @cached.part
    def place(a: Job, at: Cursor, scratch: Value, token: Value, copy: Value) -> Cursor:
        step = Cursor(*a.shared.step[:3])  # the other steps of a shared axis are 0
        at = tokens.advance(tokens.advance(at, a.own.step, token), step, copy)
        stage = scratch + a.schedule.stage + token * a.schedule.pitch
        return at._replace(positions=stage) if staged else at

    prepare, count_up = cached.part(code.prepare), cached.part(vectors.count_up)
    allocate, release = cached.part(vectors.allocate), cached.part(vectors.release)

    def work(job: int) -> None:
        chunk = count_up(job + 8 * CLAIMED)
        a = read(job)
        plan = a.schedule
        if chunk >= plan.chunks:
            return
        memory = allocate(plan.scratch + 64)
        if memory == 0:
            return  # the chunk stays unfinished, which the caller reports
        scratch = (memory + 63) & -64
        for column in range(plan.blocks if anchored else a.row.width if expanded else 0):
            prepare(a, scratch, column)
        while chunk < plan.chunks:
            item = plan.items * chunk // plan.chunks
            while item < plan.items * (chunk + 1) // plan.chunks:
                rest, tile = divmod(item, plan.tiles)
                rest, group = divmod(rest, plan.groups)
                own_outer, shared_outer = divmod(rest, a.shared_outer.size)
                at = corner(a, own_outer, tile * plan.tile, shared_outer)
                count = min(plan.tile, a.own.size - tile * plan.tile)
                if staged:
                    for token in range(count):
                        here = into_stage(a, at, scratch, token)
                        encode(staging(a), here, here, scratch)
                for copy in range(group * plan.group, min((group + 1) * plan.group, a.shared.size)):
                    for token in range(count):
                        following = place(a, at, scratch, min(token + 1, count - 1), copy)
                        combine(a, place(a, at, scratch, token, copy), following, scratch)
                item += 1
            count_up(job + 8 * FINISHED)  # a locked instruction also drains streaming stores
            chunk = count_up(job + 8 * CLAIMED)
        release(memory)

    return cfunc("void(int64)", error_model="numpy", forceinline=True)(work)
