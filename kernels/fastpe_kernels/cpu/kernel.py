"""The CPU kernel, as each thread runs it.

    while there is a chunk left to claim:
        for each item of the chunk:                  # a tile of tokens by a group of batch rows
            if the batch rows share their positions:
                stage = the encoding of each token of the tile          # stays in the L1 cache
            for each batch row of the group:
                for each token of the tile:
                    pe = stage[token], or cos(anchor + step) by the angle-addition rule
                    out[token] = scale * x[token] + pe       # or pe alone, or x turned by pe

The loop over one token's columns is in `row.py`, and the ways to get `pe` are in `encoders.py`.
"""

from __future__ import annotations

from numba import cfunc

from ..dsl.values import Value
from ..parts import tokens
from ..plan import ITEMSIZE, Cursor, Variant
from . import encoders, pullback, row, vectors
from .job import PROGRESS, Form, Job

_STACK_BYTES = 24 << 10  # scratch memory up to this size is not worth a malloc


def build(variant: Variant, form: Form) -> object:
    kind, staged = variant.encoding, form.staged
    anchored, expanded = kind == "integer", kind == "weights"
    short_nans = anchored or (kind, variant.table) == ("table", "bfloat16")
    cached, writer = vectors.Cpu(), vectors.Cpu(form.streams, short_nans)
    encoder = encoders.choose(cached, variant, form.paired)
    if staged:
        alone = variant._replace(combine="write", dtype=variant.compute, copies=False, ids=None)
        encode = row.build(cached, alone, encoder)
        combine = row.build(
            writer, variant._replace(grid=False), encoders.Staged(cached, variant), form.prefetches
        )
    elif variant.combine == "pullback":
        combine = encode = pullback.build(writer, variant, encoder)
    else:
        combine = encode = row.build(writer, variant, encoder, form.prefetches)

    @cached.part
    def read(job: Value) -> Job:
        return cached.record(job, Job)

    @cached.part
    def corner(a: Job, own_outer: Value, own: Value, shared_outer: Value) -> Cursor:
        at = tokens.advance(tokens.origin(a.call), a.own_outer.step, own_outer)
        return tokens.advance(
            tokens.advance(at, a.own.step, own), a.shared_outer.step, shared_outer
        )

    @cached.part
    def staging(a: Job) -> Job:
        """The job of writing the encoding alone, densely."""
        width = a.row.width * (2 if variant.rotates else 1)
        layout = a.row._replace(width=width, encoded_from=0, out_step=ITEMSIZE[variant.compute])
        return a._replace(row=layout, schedule=a.schedule._replace(dense=1))

    def staged_row(a: Job, scratch: Value, token: Value) -> Value:
        return scratch + a.schedule.stage + token * a.schedule.pitch

    @cached.part
    def into_stage(a: Job, at: Cursor, scratch: Value, token: Value) -> Cursor:
        return tokens.advance(at, a.own.step, token)._replace(out=staged_row(a, scratch, token))

    @cached.part
    def memory_of(a: Job, scratch: Value, token: Value) -> Value:
        return staged_row(a, scratch, token) if staged else scratch

    @cached.part
    def place(a: Job, at: Cursor, token: Value, copy: Value) -> Cursor:
        step = a.shared.step._replace(positions=0, mask=0, offsets=0, index=0)  # as it is shared
        return tokens.advance(tokens.advance(at, a.own.step, token), step, copy)

    prepare, count_up = cached.part(encoder.prepare), cached.part(vectors.count_up)
    allocate, release = cached.part(vectors.allocate), cached.part(vectors.release)
    on_stack = cached.part(lambda: vectors.stack(_STACK_BYTES // 8))

    def work(job: int) -> None:
        chunk = count_up(job + PROGRESS.claimed)
        a = read(job)
        plan = a.schedule
        if chunk >= plan.chunks:
            return
        small = plan.scratch + 64 <= _STACK_BYTES
        memory = on_stack() if small else allocate(plan.scratch + 64)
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
                        following = place(a, at, min(token + 1, count - 1), copy)
                        here = place(a, at, token, copy)
                        combine(a, here, following, memory_of(a, scratch, token))
                item += 1
            count_up(job + PROGRESS.finished)  # a locked instruction also drains streaming stores
            chunk = count_up(job + PROGRESS.claimed)
        if not small:
            release(memory)

    return cfunc("void(int64)", error_model="numpy", forceinline=True)(work)
