"""The ways in which the CPU kernel computes a token's encoding.

Evaluating a polynomial, and loading its inputs, for every value is too slow when no batch shares
the result. So integer positions are split into an anchor and a step. Position 70, for example, is
anchor 64 plus step 6, and for a column whose angle grows by w at each position:

    cos(70 w) = cos(64 w) * cos(6 w) - sin(64 w) * sin(6 w)

The anchor's cosine and sine are computed once for 32 positions, and the step's come from a table.
`Anchored` and `Paired` work that way. The other classes serve the other encodings.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from ..dsl.machine import Machine
from ..dsl.values import Value, constant, constants, fma, unzipped, where, zipped
from ..parts.encoder import Columns, Encoder, amplify, by_axis, masked
from ..parts.tokens import Token, TokenReader
from ..parts.trigonometry import fixed_cosine, quarter_turn
from ..plan import ITEMSIZE, Cursor, Variant, Word
from .job import KEPT_ANCHOR_BYTES, PADDING, STEPS, Job
from .vectors import observe, publish


class Memory(NamedTuple):
    """The scratch memory for one block of one token's columns."""

    rows: Value
    #: The address of the words that say which anchor `rows` holds, one word for each coordinate.
    tag: Word = None


def anchor_waves(a: Job, variant: Variant, phase: Value, count: int = 2) -> list[Value]:
    """Return the cosine of a fixed-point phase, followed by its sine if `count` is 2."""
    return [
        amplify(a, variant, fixed_cosine(phase - k * quarter_turn(phase))) for k in range(count)
    ]


def add_angles(cosine: Value, sine: Value, step_cosine: Value, step_sine: Value) -> Value:
    return fma(cosine, step_cosine, -(sine * step_sine))


class Direct:
    """Uses the `Encoder` that both backends share, with no shortcut.

    This serves learned rows, waves of real coordinates, and integer waves with transient rates.
    """

    def __init__(self, machine: Machine, variant: Variant) -> None:
        self.machine, self.variant = machine, variant
        self.size = ITEMSIZE[variant.compute]

    def locate(self, a: Job, at: Cursor, block: Value) -> Token:
        tokens = TokenReader(self.machine, self.variant)
        return tokens.locate(a, at, tokens.block(a, block))

    def columns(self, a: Job, memory: Memory, column: Value, lanes: int) -> Columns:
        return Encoder(self.machine, self.variant, lanes).columns(a, column)

    def values(
        self, a: Job, memories: list[Memory], tokens: list[Token], column: Value, lanes: int
    ) -> list[list[Value]]:
        """Return each token's encoding at `column`, as a list of `variant.span` vectors."""
        columns = self.columns(a, memories[0], column, lanes)
        return Encoder(self.machine, self.variant, lanes).values(a, columns, *tokens)

    def memory(self, a: Job, scratch: Value, block: Value, token: Token) -> Memory:
        return Memory(scratch)

    def prepare(self, a: Job, scratch: Value, column: Value) -> None:
        """Set up scratch memory for one column or block, before a thread's first token."""


class Expanded(Direct):
    """Copies the caller's weights to scratch memory once per thread, as rows of float64 turns."""

    def _row(self, a: Job, scratch: Value, index: int, column: Value) -> Value:
        return scratch + index * a.schedule.pitch + column * 8

    def prepare(self, a: Job, scratch: Value, column: Value) -> None:
        found = Encoder(self.machine, self.variant, 1).columns(a, column)
        for index, value in enumerate((found.shifts, *found.rates)):
            self.machine.store(self._row(a, scratch, index, column), value)

    def columns(self, a: Job, memory: Memory, column: Value, lanes: int) -> Columns:
        shifts, *rates = (
            self.machine.load(self._row(a, memory.rows, index, column), "float64", lanes)
            for index in range(1 + self.variant.coordinates)
        )
        return Columns(shifts, tuple(rates))


class Weighted(Direct):
    """Copies each column's level weight to scratch memory once per thread, so as not to gather."""

    def prepare(self, a: Job, scratch: Value, column: Value) -> None:
        found = Encoder(self.machine, self.variant, 1).columns(a, column)
        self.machine.store(scratch + column * self.size, found.gains)

    def columns(self, a: Job, memory: Memory, column: Value, lanes: int) -> Columns:
        gains = self.machine.load(memory.rows + column * self.size, self.variant.compute, lanes)
        return super().columns(a, memory, column, lanes)._replace(gains=gains)


class Anchored(Direct):
    """Computes cos(anchor + step) by the angle-addition rule, with two products per value.

    The anchor is the *absolute* position rounded down to a multiple of STEPS, so a token's bits do
    not depend on where a call starts. Scratch memory holds the anchor's cosines and sines, and a
    tag that says which anchor they belong to. The step table has a row of cosines and a row of
    sines for each step.

    Scattered positions would need a new anchor at almost every token. So with
    `Variant.keeps_anchors`, each of the first anchors has a place of its own that outlives the
    call. Threads that fill a place at the same time write the same bits. These anchors leave out
    the amplitude, which may change between calls.
    """

    #: The number of rows that an anchor takes in scratch memory. Each row is a quarter turn behind
    #: the one before it, so two rows are the cosines and the sines.
    rows = 2

    def _block_memory(self, a: Job, scratch: Value, block: Value) -> Memory:
        # Blocks are padded apart, so that a vector which overruns one does not damage the next.
        rows = scratch + block * (PADDING * self.size)
        tags = scratch + self.rows * a.schedule.pitch
        return Memory(rows, tags + block * (8 * self.variant.coordinates))

    def memory(self, a: Job, scratch: Value, block: Value, token: Token) -> Memory:
        if self.variant.keeps_anchors:
            (position,) = token.coordinates
            # The position is tested too, because a huge one would overflow the product.
            offset = (position >> STEPS.bit_length() - 1) * a.schedule.slot
            kept = (position & -1 << 31).equals(0) & (offset < KEPT_ANCHOR_BYTES)
            scratch = where(kept, a.tables.anchors + offset, scratch)
        return self._block_memory(a, scratch, block)

    def prepare(self, a: Job, scratch: Value, column: Value) -> None:
        self.machine.store(self._block_memory(a, scratch, column).tag, constant(0, "int64"))

    def _tags(self, memory: Memory, token: Token) -> list[tuple[Value, Value]]:
        """Return each tag's address and value. That is the anchor's last position, so never 0."""
        return [(memory.tag + 8 * k, at | STEPS - 1) for k, at in enumerate(token.coordinates)]

    def is_stale(self, a: Job, memory: Memory, token: Token) -> Value:
        """Return whether the memory holds a different anchor from the one the token needs."""
        same = (observe(address).equals(tag) for address, tag in self._tags(memory, token))
        return ~functools.reduce(operator.and_, same)

    def mark(self, memory: Memory, token: Token) -> None:
        """Record that the memory now holds the whole of the token's anchor."""
        for address, tag in self._tags(memory, token):
            publish(address, tag)

    def anchor(self, a: Job, memory: Memory, token: Token, column: Value, lanes: int) -> None:
        """Compute and store `lanes` columns of the token's anchor."""
        variant = self.variant
        encoder = Encoder(self.machine, variant, lanes)
        anchors = [each & -STEPS for each in token.coordinates]
        phase = encoder.fixed_phase(encoder.columns(a, column), anchors)
        variant = variant._replace(amplified=variant.amplified and not variant.keeps_anchors)
        for row, wave in enumerate(anchor_waves(a, variant, phase, self.rows)):
            self.machine.store(memory.rows + row * a.schedule.pitch + column * self.size, wave)

    def _load_anchor(self, a: Job, row: Value, column: Value, lanes: int) -> Value:
        wave = self._load(row, column, lanes)
        return amplify(a, self.variant, wave) if self.variant.keeps_anchors else wave

    def _load(self, row: Value, column: Value, lanes: int) -> Value:
        return self.machine.load(row + column * self.size, self.variant.compute, lanes)

    def _steps(self, a: Job, position: Value) -> Value:
        address: Value = a.tables.steps + (position & STEPS - 1) * self.rows * a.schedule.pitch
        return address

    def values(
        self, a: Job, memories: list[Memory], tokens: list[Token], column: Value, lanes: int
    ) -> list[list[Value]]:
        return [
            self._token_values(a, *each, column, lanes)
            for each in zip(memories, tokens, strict=True)
        ]

    def _token_values(
        self, a: Job, memory: Memory, token: Token, column: Value, lanes: int
    ) -> list[Value]:
        axes = Encoder(self.machine, self.variant, lanes).axes(a, column)
        rows, steps = (0, a.schedule.pitch), [self._steps(a, each) for each in token.coordinates]
        cosine, sine = (self._load_anchor(a, memory.rows + row, column, lanes) for row in rows)
        step_cosine, step_sine = (
            by_axis(axes, [self._load(at + row, column, lanes) for at in steps]) for row in rows
        )
        waves = [add_angles(cosine, sine, step_cosine, step_sine)]
        if twins := self.variant.twins:
            waves.insert(1 - twins.sine_first, fma(sine, step_cosine, cosine * step_sine))
        return [masked(token, wave) for wave in waves]


class Paired(Anchored):
    """An `Anchored` encoder for columns that alternate between sines and cosines.

    The angle-addition rule needs both the sine and the cosine of the anchor, and here a column's
    neighbour is the other one, so a single row holds both. The step table's rows alternate in the
    same way. A vector must start on an even column.
    """

    rows = 1

    def _token_values(
        self, a: Job, memory: Memory, token: Token, column: Value, lanes: int
    ) -> list[Value]:
        own, word = self._load_anchor(a, memory.rows, column, lanes), f"int{8 * self.size}"
        steps = self._steps(a, *token.coordinates)
        if self.machine.unzips(self.variant.dtype, lanes):
            # Compute the even and the odd lanes separately, since the rounding takes them so.
            (first, second), (cosine, sine) = map(unzipped, (own, self._load(steps, column, lanes)))
            waves = fma(first, cosine, second * sine), add_angles(second, first, cosine, sine)
            return [zipped(*(masked(token, wave) for wave in waves))]
        if lanes == 1:
            other, odd = self._load_anchor(a, memory.rows, column ^ 1, 1), column.to(word)
            both = self._load(steps, column & -2, 2)
        else:
            other = own.pick([lane ^ 1 for lane in range(lanes)])
            odd = constants(range(lanes), word)
            both = self._load(steps, column, lanes)
        cosine, sine = (both.pick([lane & -2 | k for lane in range(lanes)]) for k in (0, 1))
        sine = (sine.view(word) ^ odd << 8 * self.size - 1).view(sine.dtype)
        return [masked(token, fma(own, cosine, other * sine))]


def choose(machine: Machine, variant: Variant, paired: bool) -> Direct:
    if variant.anchored:
        return (Paired if paired else Anchored)(machine, variant)
    if variant.level_weights:
        return Weighted(machine, variant)
    return (Expanded if variant.encoding == "weights" else Direct)(machine, variant)
