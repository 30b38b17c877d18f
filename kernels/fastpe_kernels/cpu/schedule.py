"""Decides the order in which the CPU kernel walks a plan's rows, and how threads divide them.

The order decides what stays in the caches and how often an encoding is computed, and the pieces
must be even enough to keep every thread busy. So the tokens are cut into *tiles*, and the rows that
share an encoding, as a batch does, into *groups*. One tile of one group is an *item*, and a thread
claims a run of items, called a *chunk*, at a time.

For example, take an add of sinusoids to float32 x of shape (8, 1024, 512) on one thread. With the
default store policy, its schedule is:

    tile=496, tiles=3     # 496 tokens have about 1 MiB of encoding
    group=4, groups=2     # the column loop is unrolled over four batch rows
    items=6

The sizes here may be traced ints. `least` and `greatest` stand for `min` and `max` because they add
no guard, so that one recording serves many sizes.
"""

from __future__ import annotations

from ..plan import ITEMSIZE, Axis, Cursor, Plan, Row, Variant
from ..replay.tape import greatest, least
from . import compiler, memory
from .job import (
    DRAWS_AFTER,
    DRAWS_BEFORE,
    PADDING,
    RUN,
    STAGED_TOKENS,
    STEPS,
    UNROLL,
    LoopConfig,
    Schedule,
    Tiles,
    Tiling,
)
from .policies import StorePolicy

#: The encodings of one tile's tokens take up to about this many bytes.
TILE_BYTES = 1 << 20
#: Strided results smaller than this go one element at a time, and so need no kernel of their own.
TILED_BYTES = 64 << 10
#: For a result beyond the caches, a channels-first encoding is computed again for each group of
#: `GROUP_BYTES // itemsize` batch rows. Larger groups are slower: on Skylake, cycling through 16
#: float32 rows that lie a power of two apart takes a fifth longer.
GROUP_BYTES = 32
#: The tokens in a tile of transposed heads. From 8 to 16 are fastest, by a tenth.
HOPPING_TOKENS = 16
#: Threads divide a batch's sequences, and not its rows, only if a sequence has this many bytes for
#: each row. Short pieces take up to half as long again on Zen 4, where a core probably prefetches
#: beyond its own piece into another's.
DIVIDED_BYTES = 32 << 10
#: From this size of the result, a token's adjacent rows are combined one after the other. Four at a
#: time are faster in the second-level cache, but take up to twice as long beyond it on Zen 4, whose
#: prefetcher probably cannot follow four runs in one page.
IN_ORDER_BYTES = 1 << 20
#: An item with a norm is read twice, so it has about this many bytes, unless it needs more heads.
NORMED_BYTES = 64 << 10


def tiled(plan: Plan) -> Tiling:
    """Return which loop serves rows whose columns are not adjacent, or "" for the ordinary loop."""
    variant, row, (_, own, *_) = plan.variant, plan.row, plan.axes
    adjacent = row._replace(out_step=variant.itemsize, source_step=variant.itemsize)
    if variant.combine.reduces or variant.norm:
        return ""
    # A source whose step between columns is 0 cannot be staged, because a step of 0 in `Tiles` says
    # that the columns are adjacent.
    if plan.dense or variant.ids or (plan.reads_source and row.source_step == 0):
        return ""
    if not plan._replace(row=adjacent).dense:
        return ""
    if plan.out_bytes < TILED_BYTES or own.size < STAGED_TOKENS // 2:
        return ""
    if not plan.lengthwise:
        return "staged"
    irregular = variant.positions or variant.mask or variant.prefixed or variant.copies
    counts_up = variant.anchored and not irregular and own.step == _next_token(plan)
    return "by_channel" if counts_up else "transposed"


def _next_token(plan: Plan) -> Cursor:
    return plan.axes[1].step.of_data()._replace(index=1)


def by_channel(plan: Plan) -> Plan:
    """Return the plan as `lengthwise.by_channel` takes it: channels as rows, tokens as columns."""
    (own_outer, tokens, *shared), row, size = plan.axes, plan.row, plan.variant.itemsize
    step = Cursor(row.out_step, row.source_step, column=1, element=row.element_step)
    channels = Axis(row.width, step)
    row = row._replace(
        width=tokens.size, out_step=size, source_step=size, element_step=tokens.step.element
    )
    return plan._replace(row=row, axes=(own_outer, channels, *shared))


def _runs_across(plan: Plan, array: str = "out") -> bool:
    """Return whether the inner shared axis has a smaller stride in `array` than the tokens."""
    _, own, _, shared = plan.axes
    inner, outer = (abs(getattr(axis.step, array)) for axis in (shared, own))
    return bool(shared.size > 1 and inner < outer)


def loop_config(
    plan: Plan, tiled: Tiling, small: bool = False, by_policy: bool = False
) -> LoopConfig:
    variant, twins = plan.variant, plan.waves and plan.waves.twins
    if variant.combine.reduces:
        return LoopConfig(1, shares=False, paired=False)
    paired = variant.anchored and bool(twins)
    if tiled:
        return LoopConfig(1, shares=False, paired=paired and tiled != "by_channel", tiled=tiled)
    if small:
        # A small job is not worth compiling a kernel for each kind of batch.
        of_points = variant.coordinates > 1 and not variant.rotates
        return LoopConfig(1 if of_points else UNROLL, shares=True, paired=paired)
    _, own, _, shared = plan.axes
    shares, written = bool(shared.size > 1), plan.row.columns(variant) * variant.itemsize
    hops = variant.combine.reads_source and abs(own.step.source) > written
    hops = hops and not variant.norms_source  # That kernel has its own way to prefetch.
    # With more coordinates, a loop over several tokens takes long to compile, and one token already
    # fills the processor's pipeline.
    unroll = UNROLL if shares or variant.coordinates <= 8 else 1
    ragged = shares and not by_policy and shared.size % UNROLL != 0
    return LoopConfig(unroll, shares, paired, by_policy, ragged, hops and not _runs_across(plan))


def gains_from_order(plan: Plan) -> bool:
    """Return whether a plan is large, and has more adjacent rows to a token than a loop unrolls."""
    return _runs_across(plan) and plan.axes[-1].size > UNROLL and plan.out_bytes >= IN_ORDER_BYTES


def in_order(variant: Variant, config: LoopConfig) -> LoopConfig:
    """Return the loop that takes such rows in memory order, or `config` if that cannot serve."""
    # Dropout's draws, and the prefetch of looked-up rows, cover only `UNROLL` rows. Copied columns
    # come first for all the rows, which would then be passed over twice.
    is_plain = not (variant.drops or variant.ids or variant.copies)
    # The order helps only if memory is the limit. In the cache, 16-bit types wait for arithmetic.
    waits_for_memory = variant.itemsize > 2 or config.by_policy
    if config.shares and variant.combine.reads_source and is_plain and waits_for_memory:
        return config._replace(unroll=1, ragged=False, hops=False, in_order=True)
    return config


def pitch(plan: Plan) -> int:
    """Return the bytes in a padded row of the step table or of scratch memory."""
    size = 8 if plan.variant.encoding == "weights" else ITEMSIZE[plan.variant.compute]
    return -(-(plan.row.width + _blocks(plan) * PADDING) * size // 64) * 64


def _blocks(plan: Plan) -> int:
    return len(plan.waves.blocks) if plan.waves and plan.variant.grid else 1


def _tile(plan: Plan, config: LoopConfig) -> int:
    """Return the number of tokens in a tile that is staged or transposed.

    Its runs in memory should be long, and yet it should stay in the second-level cache.
    """
    room = TILE_BYTES // 8
    if config.tiled == "transposed":
        # A batch reads each channel's encoding only once, so the tile may lie in any cache.
        room = TILE_BYTES // 2 * least(plan.axes[-1].size, 4)
    fitting = room // (plan.row.columns(plan.variant) * ITEMSIZE[plan.variant.compute])
    return greatest(STEPS, fitting // STEPS * STEPS)


def _most_tiles(plan: Plan) -> int:
    own_outer, own, shared_outer, _ = plan.axes
    return own_outer.size * shared_outer.size * -(-own.size // STEPS)


def _odd_lines(size: int) -> int:
    """Round a number of bytes up to an odd number of cache lines.

    Rows that lie so far apart fall into different sets of the cache, and do not evict each other.
    """
    return (-(-size // 64) | 1) * 64


def with_tiles(plan: Plan, config: LoopConfig, walk: Schedule) -> tuple[Row, Schedule, Tiles]:
    """Lay out the scratch memory in which a tiled kernel stages its data.

    Returns the layout of the rows that the kernel combines, the schedule with the new size of its
    scratch memory, and the places of the staging areas.
    """
    variant, row, size = plan.variant, plan.row, plan.variant.itemsize
    if not config.tiled:
        return row, walk, Tiles()
    if config.tiled == "by_channel":
        # Three areas of this size hold the anchors, the encoding and the values of a grid's cells.
        area = (RUN + STEPS) * ITEMSIZE[variant.compute]
        return row, walk._replace(scratch=3 * area), Tiles(first=area, second=2 * area)
    steps, first = (row.source_step, row.out_step), -(-walk.scratch // 64) * 64
    columns = row.columns(variant)
    if config.tiled == "transposed":
        moved = ITEMSIZE[variant.compute]
        pitches = _odd_lines(columns * moved), _odd_lines(walk.tile * moved)
        counts = STAGED_TOKENS, columns
    else:
        reads = plan.reads_source and row.source_step != size
        steps = row.source_step * reads, row.out_step * (row.out_step != size)
        moved, pitches, counts = size, (_odd_lines(columns * size),) * 2, (walk.tile,) * 2
    second = first + pitches[0] * counts[0]
    move = compiler.address("cpu.transpose", moved)
    return (
        row._replace(source_step=size, out_step=size),
        walk._replace(scratch=second + pitches[1] * counts[1]),
        Tiles(*steps, move, first, pitches[0], second, pitches[1]),
    )


def with_draws(plan: Plan, config: LoopConfig, walk: Schedule) -> Schedule:
    """Return the schedule with room for dropout's draws at the end of its scratch memory."""
    if not plan.variant.drops:
        return walk
    lengthwise = {"by_channel": RUN, "transposed": walk.tile}
    draws = _odd_lines(2 * lengthwise.get(config.tiled, plan.row.columns(plan.variant)))
    draws += DRAWS_BEFORE + DRAWS_AFTER
    return walk._replace(draws=draws, scratch=_odd_lines(walk.scratch) + UNROLL * draws)


def with_sums(plan: Plan, walk: Schedule) -> tuple[Plan, Schedule]:
    """Make room in scratch memory for a norm's two numbers for each row of an item, and totals."""
    if not plan.variant.norm:
        return plan, walk
    (own_outer, own, shared_outer, shared), size = plan.axes, 2 * ITEMSIZE[plan.variant.compute]
    own = own._replace(step=own.step._replace(sums=size))
    shared = shared._replace(step=shared.step._replace(sums=size * walk.tile))
    walk = walk._replace(sums=walk.scratch, scratch=walk.scratch + size * walk.tile * walk.group)
    if plan.variant.norm_input:
        width = plan.row.columns(plan.variant)
        heads = plan.row.partial_bytes // (width * ITEMSIZE[plan.variant.compute])
        end = walk.scratch + 8 * heads * (width + 1)
        walk = walk._replace(totals=walk.scratch, heads=heads, scratch=end)
    return plan._replace(axes=(own_outer, own, shared_outer, shared)), walk


def _item_with_norm(plan: Plan, config: LoopConfig) -> tuple[int, int]:
    """Return the rows in a group, and the most tokens in a tile, of a rotation with a norm."""
    variant, (*_, shared) = plan.variant, plan.axes
    assert variant.norm is not None
    if not config.shares:
        return 1, UNROLL * STEPS
    together = variant.norm.across and shared.step.head
    group = (
        shared.size if together or _runs_across(plan, "source") or _runs_across(plan) else UNROLL
    )
    group = group if together else least(group, 16 * UNROLL)
    row_bytes = plan.row.columns(variant) * variant.itemsize
    return group, greatest(NORMED_BYTES // (group * row_bytes), 1)


def schedule(plan: Plan, config: LoopConfig, policy: StorePolicy, threads: int) -> Schedule:
    """Return a schedule whose items divide evenly among `threads` threads.

    It has a single chunk, and the caller then sets the number of chunks.
    """
    variant, (own_outer, own, shared_outer, shared) = plan.variant, plan.axes
    blocks, row_bytes = _blocks(plan), pitch(plan)
    rows = {"integer": 1 if config.paired else 2, "weights": 1 + variant.coordinates}
    kept = rows.get(variant.encoding, 1 if variant.level_weights else 0)
    slot = kept * row_bytes + (blocks * variant.coordinates // 8 + 1) * 64

    group = config.unroll if config.shares else 1
    longest = greatest(UNROLL * STEPS, TILE_BYTES // row_bytes)
    across = config.shares and _runs_across(plan)
    if variant.norm:
        group, longest = _item_with_norm(plan, config)
    elif across:
        # Beyond the cache each thread claims several chunks, which short tiles make even.
        group, longest = 64 * UNROLL, STEPS if config.by_policy else longest
    elif config.tiled == "by_channel":
        group, longest = shared.size, greatest(1, TILE_BYTES // row_bytes)
        if not (policy.row_by_row or memory.stays_in_cache(plan.out_bytes)):
            group = least(group, GROUP_BYTES // variant.itemsize)
    elif config.tiled:
        group, longest = -(-shared.size // -(-threads // _most_tiles(plan))), _tile(plan, config)
    elif config.hops and _runs_across(plan, "source"):
        # The heads of a token are adjacent in the source, so take them all while it is in cache.
        group, longest = shared.size, HOPPING_TOKENS
    elif policy.row_by_row:
        group, longest = 1, STEPS
    elif config.takes_few:
        # Groups of four and a few rows left over would give the threads unequal work. So the
        # rows are dealt out evenly, to at most one group for each thread. Long sequences instead
        # make a single group, whose tokens the threads divide exactly.
        # `is_long` and `is_ragged` are 0 or 1, and are factors because a branch on a size would
        # need one more recording.
        spare_tokens = own.size - shared.size * greatest(DIVIDED_BYTES // row_bytes, 1)
        is_long, is_ragged = least(greatest(spare_tokens, 0), 1), least(shared.size % group, 1)
        even = -(-shared.size // least(threads, -(-shared.size // group)))
        even += is_long * (shared.size - even)
        group += is_ragged * (even - group)
    groups = -(-shared.size // group)
    others = own_outer.size * shared_outer.size * groups
    tile = least(own.size, longest)
    if threads > 1:
        # If the other axes give few items that do not divide evenly, make the number of tiles a
        # multiple of `threads`. `uneven` is 0 or 1, and is used as a factor because each branch on
        # a size would need one more recording.
        uneven = least(others % threads, 1) * least(greatest(8 * threads - others, 0), 1)
        tile += uneven * (-(-own.size // (threads * -(-own.size // (threads * longest)))) - tile)
    if variant.norm and variant.norm.across and own.step.head:
        tile = own.size  # The heads have encodings of their own, but they still share a mean.
    if config.tiled in ("staged", "transposed"):
        # Round the tile up, so that every tile starts on a cache line.
        tile = least(-(-tile // STEPS) * STEPS, longest)
    tiles = -(-own.size // tile)
    # After the encoder's slots come the buffer of a shared encoding, and the sums of `pullback.py`.
    scratch = (config.slots if variant.anchored else 1) * slot
    scratch += config.in_order * variant.span * row_bytes + 8 * PADDING * variant.coordinates
    return Schedule(
        chunks=1,
        items=others * tiles,
        tile=tile,
        tiles=tiles,
        group=group,
        groups=groups,
        across=(group if config.in_order else UNROLL) if across else 0,
        streams=policy.streams,
        prefetch_bytes=policy.prefetch_bytes,
        out_prefetch_bytes=policy.out_prefetch_bytes,
        row_by_row=policy.row_by_row,
        dense=plan.dense or bool(config.tiled),
        blocks=blocks,
        pitch=row_bytes,
        slot=slot,
        scratch=scratch,
    )
