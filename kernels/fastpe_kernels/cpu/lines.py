"""Computes one channel's encoding along consecutive tokens, for channels-first data.

The values have the same bits as those of `encoders.Anchored`, which works along a token's columns.

In a grid, a channel depends on the position along one axis only, so its values are computed once
and then repeated. In a grid of 2 by 3 tokens, for example, a channel of the first axis has the
values a a a b b b, and a channel of the second has a b c a b c. A *cell* is a run of consecutive
tokens with the same position on the channel's axis, such as a a a.
"""

from __future__ import annotations

from ..dsl.machine import Part
from ..dsl.values import Value, constants, vector
from ..parts.encoder import Encoder
from ..parts.tokens import TokenReader, divide
from ..plan import ITEMSIZE, Block, Cursor, Variant
from .encoders import add_angles, anchor_waves
from .job import RUN, STEPS, Job
from .routines import routine
from .target import vector_bytes
from .vectors import Cpu


def _waves(cpu: Cpu, variant: Variant) -> Part:
    dtype, size = variant.compute, ITEMSIZE[variant.compute]
    lanes, sines = vector_bytes() // size, RUN // 2 * size

    @cpu.part
    def anchors(a: Job, channel: Value, first: Value, into: Value) -> None:
        encoder = Encoder(cpu, variant, 1)
        positions = constants(range(0, lanes * STEPS, STEPS), "int64") + first
        phase = encoder.fixed_phase(encoder.columns(a, channel), [positions])
        for row, wave in enumerate(anchor_waves(a, variant, phase)):
            cpu.store(into + row * sines, wave)

    @cpu.part
    def from_anchor(a: Job, channel: Value, anchor: Value, step: Value, into: Value) -> None:
        steps = a.tables.steps + (channel * (2 * STEPS) + step) * size
        at_anchor = (cpu.load(anchor + row * sines, dtype) for row in (0, 1))
        at_steps = (cpu.load(steps + row * STEPS * size, dtype, STEPS) for row in (0, 1))
        cpu.store(into, add_angles(*at_anchor, *at_steps))

    @routine
    def waves(a: Job, channel: int, position: int, count: int, into: int, scratch: int) -> None:
        step = position & STEPS - 1
        needed = (step + count - 1) // STEPS + 1
        for k in range(0, needed, lanes):
            anchors(a, channel, position - step + k * STEPS, scratch + k * size)
        from_anchor(a, channel, scratch, step, into)
        for k in range(1, needed):
            from_anchor(a, channel, scratch + k * size, 0, into + (k * STEPS - step) * size)

    return waves


def build(cpu: Cpu, variant: Variant) -> Part:
    """Return the routine `fill(a, at, token, count, into, scratch)`.

    It writes the encoding of channel `at.column` to `into`, for `count` tokens from `token` on. It
    may write up to `STEPS` values beyond those.
    """
    waves, tokens = _waves(cpu, variant), TokenReader(cpu, variant)
    dtype, size = variant.compute, ITEMSIZE[variant.compute]
    start = cpu.part(lambda a, at: tokens.locate(a, at, None).coordinates[0])

    def fill_sequence(a: Job, at: Cursor, token: int, count: int, into: int, scratch: int) -> None:
        waves(a, at.column, start(a, at) + token, count, into, scratch)

    @cpu.part
    def locate(a: Job, at: Cursor, token: Value, count: Value) -> tuple[Block, Value, Value, Value]:
        """Find `count` tokens, from `token` on, in the grid.

        Returns the channel's block, how far the first token is into its cell, that token's
        position, and the number of cells that the tokens touch.
        """
        block = tokens.block_of(a, at.column)
        assert block is not None
        cell, inside = divide(cpu, at.index + token, block.stride, block.stride_reciprocal)
        more, _ = divide(cpu, inside + count - 1, block.stride, block.stride_reciprocal)
        return block, inside, divide(cpu, cell, block.size, block.size_reciprocal)[1], more + 1

    copy = cpu.part(lambda source, out: cpu.store(out, cpu.load(source, dtype, STEPS)))
    spread = cpu.part(lambda source, out: cpu.store(out, vector([cpu.load(source, dtype)] * STEPS)))

    def fill_grid(a: Job, at: Cursor, token: int, count: int, into: int, scratch: int) -> None:
        block, inside, position, cells = locate(a, at, token, count)
        line = into if block.stride == 1 else scratch + a.tiles.second
        done = whole = 0
        while done < cells:
            some = min(block.size - position, cells - done)
            if whole:
                for k in range(0, some, STEPS):
                    copy(whole + k * size, line + (done + k) * size)
            else:
                waves(a, at.column, position, some, line + done * size, scratch)
                whole = 0 if position else line + done * size
            done, position = done + some, 0
        if block.stride > 1:
            done = 0
            for cell in range(cells):
                stop = min((cell + 1) * block.stride - inside, count)
                for k in range(done, stop, STEPS):
                    spread(line + cell * size, into + k * size)
                done = stop

    return routine(fill_grid if variant.grid else fill_sequence)
