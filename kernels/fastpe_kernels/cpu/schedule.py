"""The order in which the CPU kernel walks a plan's rows."""

from __future__ import annotations

from ..plan import ITEMSIZE, Plan, Word
from ..replay.tape import greatest, least
from .calibration import Traffic
from .job import ABREAST, PADDING, STEPS, Form, Schedule

#: Of the encoding, in one tile.
TILE_BYTES = 1 << 20


def form(plan: Plan, small: bool) -> Form:
    variant, twins, (*_, shared) = plan.variant, plan.waves and plan.waves.twins, plan.axes
    if variant.combine == "pullback":
        return Form(1, shares=False, paired=False)
    paired = variant.anchored and bool(twins)
    of_points = variant.coordinates > 1 and not variant.rotates
    if small:  # not worth a kernel for each size of batch
        return Form(1 if of_points else ABREAST, shares=True, paired=paired)
    if shared.size > 1:
        return Form(int(least(shared.size, ABREAST)), shares=True, paired=paired)
    few = variant.coordinates <= 8  # more take long to compile, and fill the pipeline by themselves
    return Form(ABREAST if few else 1, shares=False, paired=paired)


def pitch(plan: Plan) -> Word:
    size = 8 if plan.variant.encoding == "weights" else ITEMSIZE[plan.variant.compute]
    return -(-(plan.row.width + _blocks(plan) * PADDING) * size // 64) * 64


def _blocks(plan: Plan) -> int:
    return len(plan.waves.blocks) if plan.waves and plan.variant.grid else 1


def schedule(plan: Plan, form: Form, traffic: Traffic, threads: Word) -> Schedule:
    """In one chunk, whose items divide evenly among that many threads."""
    variant, (own_outer, own, shared_outer, shared) = plan.variant, plan.axes
    blocks, row_bytes = _blocks(plan), pitch(plan)
    rows = {"integer": 1 if form.paired else 2, "weights": 1 + variant.coordinates}
    slot = rows.get(variant.encoding, 0) * row_bytes + (blocks * variant.coordinates // 8 + 1) * 64

    group = form.abreast if form.shares else 1
    longest = greatest(ABREAST * STEPS, TILE_BYTES // row_bytes)
    across = (
        form.shares and shared.size > 1 and abs(shared.step.out) < abs(own.step.out)
    )  # follow the memory's order
    if across:
        group, longest = 64 * ABREAST, STEPS
    elif traffic.singly:
        group, longest = 1, STEPS
    # The processor's own prefetcher cannot follow rows with gaps between them, as in a transpose.
    whole_row = (plan.row.width * variant.span + plan.row.copied) * variant.itemsize
    hops = not across and abs(own.step.source) > whole_row
    groups = -(-shared.size // group)
    others = own_outer.size * shared_outer.size * groups
    tile = least(own.size, longest)
    if threads > 1:  # with no branch on sizes, each of which would be one more recording
        uneven = least(others % threads, 1) * least(greatest(8 * threads - others, 0), 1)
        tile += uneven * (-(-own.size // (threads * -(-own.size // (threads * longest)))) - tile)
    tiles = -(-own.size // tile)
    return Schedule(
        chunks=1,
        items=others * tiles,
        tile=tile,
        tiles=tiles,
        group=group,
        groups=groups,
        across=int(across),
        ahead=own.step.source if hops else traffic.ahead,
        dense=plan.dense,
        blocks=blocks,
        pitch=row_bytes,
        slot=slot,
        scratch=(form.slots if variant.anchored else 1) * slot
        + 8 * PADDING * variant.coordinates,  # a pullback's sums
    )
