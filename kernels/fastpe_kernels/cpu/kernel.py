"""The CPU kernel, as each thread runs it.

    for this thread's own chunk, and then for each one left to claim:
        for each item of the chunk:                  # a tile of tokens by a group of batch rows
            for each four rows of the item:          # in a batch, all four have one position
                for each vector of columns:
                    x = load(the four rows)
                    pe = cos(anchor + step)          # by the angle-addition rule; once for a batch
                    store(the four rows, scale * x + pe)     # or pe alone, or x rotated by pe

The loop over columns is in `row.py`, and the ways to get `pe` are in `encoders.py`.
Channels-first data takes the loops in `lengthwise.py`, and other strided data takes the loop in
`tiles.py`. `norm.py` adds an RMSNorm to a rotation. `schedule.py` explains chunks, items, tiles and
groups.
"""

from __future__ import annotations

from ..dsl.machine import Part
from ..dsl.values import Value
from ..parts import tokens
from ..plan import Cursor, Variant
from . import encoders, lengthwise, norm, pullback, row, tiles, vectors
from .job import PROGRESS, STEPS, Job, LoopConfig
from .routines import routine
from .totals import Totals

#: Scratch memory up to this size goes on the stack, because it is not worth a malloc.
_STACK_BYTES = 24 << 10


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
    anchored, expanded = variant.anchored and config.tiled != "by_channel", kind == "weights"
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

    read = cpu.part(lambda job: cpu.record(job, Job))
    prepare = cpu.part(encoder.prepare)
    allocate, release = cpu.part(vectors.allocate), cpu.part(vectors.release)
    on_stack, count_up = (
        cpu.part(lambda: vectors.stack(_STACK_BYTES // 8)),
        cpu.part(vectors.count_up),
    )
    float_mode, set_float_mode = cpu.part(vectors.float_mode), cpu.part(vectors.set_float_mode)
    ask = cpu.part(lambda function: vectors.invoke(function, result="int32"))

    def work(job: int) -> None:
        a = read(job)
        schedule = a.schedule
        # Each of torch's threads starts on the chunk with its own number. Torch gives it the same
        # share of a tensor, so its cache may already hold that data.
        team_size = ask(a.team.get_num_threads) if a.team.get_num_threads else 0
        chunk = ask(a.team.get_thread_num) if team_size else count_up(job + PROGRESS.claimed)
        if chunk >= schedule.chunks:
            return
        small = schedule.scratch + 64 <= _STACK_BYTES
        memory = on_stack() if small else allocate(schedule.scratch + 64)
        if memory == 0:
            return  # The chunk stays unfinished, and the caller then raises MemoryError.
        scratch, own_mode = (memory + 63) & -64, float_mode() if a.team.parallel else 0
        if a.team.parallel:
            set_float_mode(a.team.float_mode)
        for slot in range(slots if anchored else 1):
            for column in range(schedule.blocks if anchored else a.row.width if expanded else 0):
                prepare(a, scratch + slot * schedule.slot, column)
        if has_partials:
            clear_totals(a, scratch)
        while chunk < schedule.chunks:
            item = schedule.items * chunk // schedule.chunks
            if has_partials:
                a = with_partial(read(job), chunk)
            while item < schedule.items * (chunk + 1) // schedule.chunks:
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
            # This is a locked instruction, so it also completes any pending streaming stores.
            count_up(job + PROGRESS.finished)
            if schedule.chunks <= team_size:
                break
            chunk = team_size + count_up(job + PROGRESS.claimed)
        if a.team.parallel:
            set_float_mode(own_mode)
        if not small:
            release(memory)

    return work
