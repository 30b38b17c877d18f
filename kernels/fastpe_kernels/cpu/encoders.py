"""The CPU's ways to get an encoding faster than one polynomial and its loads per value."""

from __future__ import annotations

from ..dsl.machine import Machine
from ..dsl.values import Value, fma
from ..parts.encoder import Columns, Encoder, amplify, masked
from ..parts.tokens import Token, Tokens
from ..parts.trigonometry import fixed_cosine, quarter_turn
from ..plan import ITEMSIZE, Cursor, Variant
from .job import PADDING, STEPS, Job


class Direct:
    """The shared encoding as it is: learned rows, and waves of real coordinates."""

    def __init__(self, machine: Machine, variant: Variant) -> None:
        self.machine, self.variant = machine, variant
        self.size = ITEMSIZE[variant.compute]

    def locate(self, a: Job, at: Cursor, block: Value) -> Token:
        tokens = Tokens(self.machine, self.variant)
        return tokens.locate(a, at, tokens.block(a, block))

    def columns(self, a: Job, memory: Value, column: Value, lanes: int) -> Columns:
        return Encoder(self.machine, self.variant, lanes).columns(a, column)

    def value(self, a: Job, memory: Value, token: Token, column: Value, lanes: int) -> Value:
        columns = self.columns(a, memory, column, lanes)
        return Encoder(self.machine, self.variant, lanes).value(a, columns, token)

    def block_memory(self, a: Job, scratch: Value, block: Value) -> Value:
        """The `memory` that `value` gets for the columns of one block."""
        return scratch

    def prepare(self, a: Job, scratch: Value, column: Value) -> None:
        """Set up scratch memory for one column or block, before a thread's first token."""


class Expanded(Direct):
    """The caller's weights, laid out once per thread as rows of float64 turns."""

    def _row(self, a: Job, memory: Value, index: int, column: Value) -> Value:
        return memory + index * a.schedule.pitch + column * 8

    def prepare(self, a: Job, scratch: Value, column: Value) -> None:
        found = Encoder(self.machine, self.variant, 1).columns(a, column)
        for index, value in enumerate((found.shifts, *found.rates)):
            self.machine.store(self._row(a, scratch, index, column), value)

    def columns(self, a: Job, memory: Value, column: Value, lanes: int) -> Columns:
        shifts, *rates = (
            self.machine.load(self._row(a, memory, index, column), "float64", lanes)
            for index in range(1 + self.variant.coordinates)
        )
        return Columns(shifts, tuple(rates))


class Anchored(Direct):
    """cos(anchor + step) by the angle-addition rule: two products per value.

    The anchor is the *absolute* position rounded down to a multiple of STEPS, so a token's bits do
    not depend on where a call starts. Scratch memory holds the anchor's cosines and sines, and
    which anchor they belong to; the step table has a row of each per step.
    """

    def block_memory(self, a: Job, scratch: Value, block: Value) -> Value:
        return scratch + block * (PADDING * self.size)  # one block's overrun spares the next

    def _tag(self, a: Job, scratch: Value, block: Value) -> Value:
        return scratch + 2 * a.schedule.pitch + block * 8

    def prepare(self, a: Job, scratch: Value, column: Value) -> None:
        self.machine.store(self._tag(a, scratch, column), column * 0 + 1)  # no anchor is odd

    def moves(self, a: Job, scratch: Value, block: Value, token: Token) -> Value:
        """Whether the token needs another anchor, which is then recorded as the current one."""
        tag, anchor = self._tag(a, scratch, block), token.position & -STEPS
        previous = self.machine.load(tag, "int64")
        self.machine.store(tag, anchor)
        return ~previous.equals(anchor)

    def anchor(self, a: Job, memory: Value, token: Token, column: Value, lanes: int) -> None:
        encoder = Encoder(self.machine, self.variant, lanes)
        phase = encoder.fixed_phase(encoder.columns(a, column), token.position & -STEPS)
        cosine, minus_sine = fixed_cosine(phase), fixed_cosine(phase + quarter_turn(phase))
        self.machine.store(memory + column * self.size, amplify(a, self.variant, cosine))
        self.machine.store(
            memory + a.schedule.pitch + column * self.size, amplify(a, self.variant, minus_sine)
        )

    def value(self, a: Job, memory: Value, token: Token, column: Value, lanes: int) -> Value:
        cosine, minus_sine = (
            self.machine.load(row + column * self.size, self.variant.compute, lanes)
            for row in (memory, memory + a.schedule.pitch)
        )
        step_cosine, step_sine = self._step(a, token.position & STEPS - 1, column, lanes)
        return masked(token, fma(cosine, step_cosine, minus_sine * step_sine))

    def _step(self, a: Job, step: Value, column: Value, lanes: int) -> list[Value]:
        pitch, dtype = a.schedule.pitch, self.variant.compute
        cosines = a.tables.steps + step * 2 * pitch + column * self.size
        return [self.machine.load(at, dtype, lanes) for at in (cosines, cosines + pitch)]


class Paired(Anchored):
    """With a step table whose rows alternate cosines and sines. Vectors start on even columns."""

    def _step(self, a: Job, step: Value, column: Value, lanes: int) -> list[Value]:
        at = (
            a.tables.steps
            + step * a.schedule.pitch
            + (column & -2 if lanes == 1 else column) * self.size
        )
        both = self.machine.load(at, self.variant.compute, max(lanes, 2))
        return [both.pick([lane & -2 | odd for lane in range(lanes)]) for odd in (0, 1)]


class Staged(Direct):
    """A row that was encoded earlier, which is all of its `memory`."""

    def locate(self, a: Job, at: Cursor, block: Value) -> Token:
        return Token()

    def value(self, a: Job, memory: Value, token: Token, column: Value, lanes: int) -> Value:
        return self.machine.load(memory + column * self.size, self.variant.compute, lanes)


def choose(machine: Machine, variant: Variant, paired: bool) -> Direct:
    if variant.encoding == "integer":
        return (Paired if paired else Anchored)(machine, variant)
    return (Expanded if variant.encoding == "weights" else Direct)(machine, variant)
