"""The kernels for channels-first data, where neighbouring tokens are adjacent in both x and out.

    for each run of tokens, of one channel or of several:
        pe = the run's encoding, in scratch memory           # once for a group of batch rows
        for each batch row, or each four if the loop is unrolled:
            store(the run, scale * x + pe)                   # vectors lie along the positions

`by_channel` computes `pe` in that order, which needs positions that count up. `transposed` serves
any encoding: it runs the row kernel on a tile of tokens, and transposes the result.
"""

from __future__ import annotations

from typing import NamedTuple

from ..dsl.machine import Part
from ..dsl.values import Value, constant, when
from ..parts.combine import Combine, Rows
from ..parts.tokens import number
from ..plan import ITEMSIZE, WRITE, Cursor, Variant
from . import draws, lines, tiles
from .job import RUN, STAGED_TOKENS, UNROLL, Job, LoopConfig
from .routines import routine
from .target import vector_bytes
from .vectors import Cpu, prefetch, stack


class _Run(NamedTuple):
    """The addresses of a run's first result and first encoding, and of scratch memory."""

    out: Value
    encoding: Value
    scratch: Value


def _runner(cpu: Cpu, variant: Variant, unroll: int = 1) -> Part:
    """Return a routine that combines one run of the encoding with `unroll` batch rows.

    Streaming stores must be aligned, so they need the rows a whole number of vectors apart in out.
    """
    size, exact, adds = variant.itemsize, ITEMSIZE[variant.compute], variant.combine.adds
    # Here a vector holds several tokens of one channel, so no column goes with its twin.
    wide, untwinned = vector_bytes() // size, variant._replace(twins=None)
    vector = wide * size

    def stepper(lanes: int, by_policy: bool = False) -> Part:
        def step(a: Job, source: Value, apart: Value, token: Value, run: _Run) -> None:
            machine = Cpu(a.schedule.streams, cpu.short_nans) if by_policy else cpu
            how, first = Combine(machine, untwinned, lanes), constant(0, "int64")
            a = a._replace(row=a.row._replace(encoded_from=first))
            scale = number(a.row.scale, variant)
            rows = [
                Rows(
                    source + k * apart,
                    run.out + token * size + k * a.shared.step.out,
                    scale,
                    first,
                    draws=draws.address(a, run.scratch, k) + 2 * token,
                )
                for k in range(unroll)
            ]
            values = cpu.load(run.encoding + token * exact, variant.compute, lanes)
            fetched = [how.fetch(a, row, first) for row in rows]
            for row, x in zip(rows, fetched, strict=True):
                how.finish(a, row, first, x, [values])

        return cpu.part(step)

    @cpu.part
    def set_aside(source: Value, apart: Value) -> Value:
        """Copy one vector of each source row to the stack, and return the address of the copy."""
        copy = stack(unroll * vector // 8)
        for k in range(unroll if adds else 0):
            cpu.store(copy + k * vector, cpu.fetch(source + k * apart, variant.dtype, wide))
        return copy

    @cpu.part
    def prefetch_ahead(a: Job, source: Value, out: Value) -> None:
        ahead = a.schedule.out_prefetch_bytes
        with when(~a.schedule.prefetch_bytes.equals(0)):
            for k in range(unroll if adds else 0):
                prefetch(source + k * a.shared.step.source)
            with when(~ahead.equals(0)):
                for k in range(unroll):
                    prefetch(out + ahead + k * a.shared.step.out)

    step_by_policy, step_wide, step_one = stepper(wide, by_policy=True), stepper(wide), stepper(1)
    gather = cpu.part(_Run)

    @routine
    def run(
        a: Job, source: int, out: int, encoding: int, count: int, following: int, scratch: int
    ) -> None:
        """Combine `count` adjacent tokens with their encoding.

        `following` is the address of the next run's source. It is prefetched here, because the
        processor's own prefetcher cannot predict it.
        """
        apart, places = a.shared.step.source, gather(out, encoding, scratch)
        if count < wide:
            for k in range(count):
                step_one(a, source + k * size, apart, k, places)
            return
        # An unaligned vector at each end overlaps the aligned ones. In place, those would overwrite
        # its source, so the source of both ends is copied first.
        head, last = -out % vector // size, count - wide
        first_source, last_source = set_aside(source, apart), set_aside(source + last * size, apart)
        k = head
        if a.schedule.streams | a.schedule.prefetch_bytes:
            while k <= last:
                prefetch_ahead(a, following + k * size, out + k * size)
                step_by_policy(a, source + k * size, apart, k, places)
                k += wide
        while k <= last:
            step_wide(a, source + k * size, apart, k, places)
            k += wide
        if head:
            step_wide(a, first_source, vector, 0, places)
        if k < count:
            step_wide(a, last_source, vector, last, places)

    return run


def by_channel(cpu: Cpu, variant: Variant, config: LoopConfig) -> Part:
    """Return the `walk` for a job whose rows are the channels and whose columns are the tokens."""
    size, exact, adds = variant.itemsize, ITEMSIZE[variant.compute], variant.combine.adds
    run, run_unrolled = (_runner(cpu, variant, rows) for rows in (1, UNROLL))
    fill, place, vector = lines.build(cpu, variant), cpu.part(Job.place), vector_bytes()
    drops, draw = variant.drops, draws.build(cpu)

    @routine
    def walk(a: Job, corner: Cursor, count: int, first: int, end: int, scratch: int) -> None:
        length, step, encoding = a.row.width, a.own.step, scratch + a.tiles.first
        adjacent = step.out == length * size and (step.source == step.out or not adds)
        if drops:
            adjacent = adjacent and step.element == length * a.row.element_step
        aligned = a.shared.step.out % vector == 0 or not a.schedule.streams
        together = aligned and not a.schedule.row_by_row
        channel = token = 0
        while channel < count:
            begin, start, filled = channel, token, 0
            while filled < RUN and channel < count and (adjacent or not filled):
                some = min(length - token, RUN - filled)
                fill(
                    a, place(a, corner, channel, 0), token, some, encoding + filled * exact, scratch
                )
                filled, token = filled + some, token + some
                if token == length:
                    channel, token = channel + 1, 0
            copy = first
            while copy < end:
                rows = UNROLL if together and copy + UNROLL <= end else 1
                at, copy = place(a, corner, begin, copy), copy + rows
                source, out = at.source + start * size, at.out + start * size
                if drops:
                    apart, gap = a.shared.step.element, a.row.element_step
                    draw(a, scratch, rows, at.element + start * gap, apart, gap, filled)
                following = source + rows * a.shared.step.source
                if copy == end:
                    following = place(a, corner, channel, first).source + token * size
                if rows == 1:
                    run(a, source, out, encoding, filled, following, scratch)
                else:
                    run_unrolled(a, source, out, encoding, filled, following, scratch)

    return walk


def transposed(cpu: Cpu, variant: Variant, config: LoopConfig) -> Part:
    """Return a `walk` that encodes a tile token by token, transposes it, and then combines it."""
    size, exact, copies = variant.itemsize, ITEMSIZE[variant.compute], variant.copies
    unrounded = variant._replace(combine=WRITE, dtype=variant.compute, copies=False, drops=False)
    rows, move = tiles.steps(cpu, unrounded, config)
    run, place, wide = _runner(cpu, variant), cpu.part(Job.place), vector_bytes() // size
    redirect = cpu.part(lambda at, out: at._replace(out=out))
    as_encoding = cpu.part(lambda a: a._replace(row=a.row._replace(encoded_from=0, out_step=exact)))
    encoded = cpu.part(lambda a: a.row.width * variant.span)

    def copier(lanes: int) -> Part:
        return cpu.part(lambda source, out: cpu.store(out, cpu.fetch(source, variant.dtype, lanes)))

    copy_wide, copy_one = copier(wide), copier(1)
    drops, draw = variant.drops, draws.build(cpu)

    @routine
    def walk(a: Job, corner: Cursor, count: int, first: int, end: int, scratch: int) -> None:
        t, alone = a.tiles, as_encoding(a)
        by_token, by_column = scratch + t.first, scratch + t.second
        for start in range(0, count, STAGED_TOKENS):
            some = min(STAGED_TOKENS, count - start)
            for k in range(some):
                here = redirect(place(a, corner, start + k, 0), by_token + k * t.first_pitch)
                rows(alone, here, here, 1, scratch)
            destination = by_column + start * exact
            move(
                a,
                (
                    by_token,
                    t.first_pitch,
                    exact,
                    destination,
                    exact,
                    t.second_pitch,
                    some,
                    encoded(a),
                ),
            )
        for channel in range(a.row.copied + encoded(a)):
            column = channel - a.row.copied
            encoding = by_column + column * t.second_pitch
            to = channel + a.row.copied_to if column < 0 else column + a.row.encoded_from
            for copy in range(first, end):
                at = place(a, corner, 0, copy)
                source, out = at.source + channel * t.source_step, at.out + to * t.out_step
                if copies:
                    if column < 0:
                        for k in range(0, count - wide + 1, wide):
                            copy_wide(source + k * size, out + k * size)
                        for k in range(count - count % wide, count):
                            copy_one(source + k * size, out + k * size)
                        continue
                following = source + (a.shared.step.source if end - first > 1 else t.source_step)
                if drops:
                    element = at.element + channel * a.row.element_step
                    draw(a, scratch, 1, element, 0, a.own.step.element, count)
                run(a, source, out, encoding, count, following, scratch)

    return walk
