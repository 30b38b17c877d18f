"""The CPU kernel, as each thread runs it.

    for this thread's own chunk, and then for each one left to claim:
        for each item of the chunk:                  # a tile of tokens by a group of batch rows
            for each four rows of the item:          # in a batch, all four have one position
                for each vector of columns:
                    x = load(the four rows)
                    pe = cos(anchor + step)          # by the angle-addition rule; once for a batch
                    store(the four rows, scale * x + pe)     # or pe alone, or x rotated by pe

The loop over columns is in `row.py` and `columns.py`, and the ways to get `pe` in `encoders.py`.
Channels-first data takes the loops in `lengthwise.py`, and other strided data takes the loop in
`tiles.py`. `norm.py` adds an RMSNorm to a rotation. `schedule.py` explains chunks, items, tiles and
groups.
"""

from __future__ import annotations

from ..dsl.machine import Part
from ..dsl.values import Value
from ..parts import tokens
from ..plan import Cursor, Variant
from . import chunks, encoders, lengthwise, norm, pullback, row, tiles, vectors
from .job import STEPS, Job, LoopConfig
from .routines import routine
from .totals import Totals


def _by_rows(cpu: vectors.Cpu, variant: Variant, config: LoopConfig) -> Part:
    """Return the ordinary `walk`, which runs the row kernel over one item.

    The item is `count` tokens, starting at the cursor `at`, in each of the rows numbered from
    `first` up to `end` along the inner shared axis.
    """
    unroll, shares, slots = config.unroll, config.shares, config.slots
    most = unroll if shares else 1  # The column loop takes up to this many shared rows.
    evens_out = config.takes_few
    encoder = encoders.choose(cpu, variant, config.paired)
    if variant.combine.reduces:
        combine = pullback.build(cpu, variant, encoder)
    else:
        combine = row.build(cpu, variant, config, encoder)

    place = cpu.part(Job.place)

    @routine
    def walk(a: Job, at: Cursor, count: int, first: int, end: int, scratch: int) -> None:
        across = a.schedule.across if shares else 0
        while first < end:
            some = end - first if across else min(end - first, most)
            if evens_out:
                if not across and end - first == unroll + 1:
                    some -= 1  # Three rows and then two are faster than four and then one.
            for start in range(0, count, 1 if across else slots * STEPS):
                here, left = place(a, at, start, first), some
                length = -(-left // across) if across else min(count - start, STEPS)
                for step in range(length):
                    to_come = count - start - step
                    rows = left if shares else (to_come + STEPS - 1) // STEPS
                    following = place(a, here, 0 if across else 1, across)
                    # Prefetching reads the ids of the following rows, so all of those must exist.
                    more = left >= 2 * across if across else to_come % STEPS != 1
                    later = following if more else here
                    combine(a, here, later, min(rows, across if across else unroll), scratch)
                    here, left = following, left - across
            first += some

    return walk


_WALKS = {
    "": _by_rows,
    "staged": tiles.staged,
    "transposed": lengthwise.transposed,
    "by_channel": lengthwise.by_channel,
}


def build(variant: Variant, config: LoopConfig) -> Part:
    kind, slots = variant.encoding, config.slots
    anchored = variant.anchored and config.tiled != "by_channel"
    expanded = kind == "weights" or variant.level_weights is not None
    narrow_rows = variant.reads_rows and {variant.table, variant.sines} <= {"bfloat16", None}
    narrow_encoding = kind in ("integer", "none") or narrow_rows
    cpu = vectors.Cpu(short_nans=narrow_encoding and variant.norm_weight in ("bfloat16", None))
    encoder = encoders.choose(cpu, variant, config.paired)
    walk = _WALKS[config.tiled](cpu, variant, config)
    walk = norm.wrap(cpu, variant, walk) if variant.norm else walk
    has_partials, totals = bool(variant.norm_input and variant.norm_weight), Totals(cpu, variant)
    clear_totals, end_chunk = cpu.part(totals.clear), cpu.part(totals.end_chunk)

    @cpu.part
    def with_partial(a: Job, chunk: Value) -> Job:
        """Point the job at this chunk's row of `Addresses.partials`."""
        row = a.addresses.partials + chunk * a.row.partial_bytes
        return a._replace(addresses=a.addresses._replace(partials=row))

    @cpu.part
    def corner(a: Job, own_outer: Value, own: Value, shared_outer: Value) -> Cursor:
        at = tokens.advance(tokens.origin(a.addresses), a.own_outer.step, own_outer)
        return tokens.advance(
            tokens.advance(at, a.own.step, own), a.shared_outer.step, shared_outer
        )

    prepare = cpu.part(encoder.prepare)

    @routine
    def begin(a: Job, scratch: int) -> None:
        for slot in range(slots if anchored else 1):
            for column in range(a.schedule.blocks if anchored else a.row.width if expanded else 0):
                prepare(a, scratch + slot * a.schedule.slot, column)
        if has_partials:
            clear_totals(a, scratch)

    @routine
    def run(job: Job, chunk: int, item: int, last: int, scratch: int) -> None:
        a, schedule = with_partial(job, chunk) if has_partials else job, job.schedule
        while item < last:
            rest, tile = divmod(item, schedule.tiles)
            rest, group = divmod(rest, schedule.groups)
            own_outer, shared_outer = divmod(rest, a.shared_outer.size)
            at = corner(a, own_outer, tile * schedule.tile, shared_outer)
            count = min(schedule.tile, a.own.size - tile * schedule.tile)
            end = min((group + 1) * schedule.group, a.shared.size)
            walk(a, at, count, group * schedule.group, end, scratch)
            item += 1
        if has_partials:
            end_chunk(a, scratch)

    return chunks.worker(cpu, run, begin)
