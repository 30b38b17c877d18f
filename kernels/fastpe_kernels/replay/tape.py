"""Ints that remember how they were computed, so that ordinary Python can be recorded.

Checking and planning a call in Python takes far longer than a small kernel does. So it is done
once, on `Traced` sizes, and later calls replay what it did.

Code that runs on `Traced` sizes behaves as on plain ones. Each piece of arithmetic also goes on the
tape, and so does each comparison with its answer, as a *guard*. The tape is then true of every
other call that gives the same answers:

    tape = Tape()
    n = Traced(tape, 5)
    tape.inputs.append(n)
    if n * 4 < 100:                  # This adds the guard that n * 4 < 100.
        tape.call(bytearray, n * 4)  # This makes 20 bytes now, and 28 in a replay with n = 7.

Where Python needs the number itself, as `range` does, the guard is that it is this very number.
`assembler.py` makes a program of a finished tape.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .program import Op


class Node:
    """A value on a tape: an input, or the result of `op` on other nodes and on constants."""

    __slots__ = ("op", "operands", "tape", "value")
    # A node cannot be hashed, so that none can end up in a cache's key.
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, tape: Tape, value: Any, op: Op | None = None, operands: Sequence[object] = ()
    ) -> None:
        self.tape, self.value, self.op, self.operands = tape, value, op, operands

    def __repr__(self) -> str:
        # This adds no guard. It is meant for error messages, and an error ends a recording anyway.
        return repr(self.value)


class TracedObject(Node):
    """A Python object on a tape, such as an array argument or the result of a call."""

    __slots__ = ()


class Packed(NamedTuple):
    """An argument of `Tape.call` that the function receives as the bytes of these int64 words."""

    words: list[Traced | int]


def value_of(word: object) -> Any:
    """Returns a node's value in the current call without adding a guard, or a constant as it is."""
    return word.value if isinstance(word, Node) else word


def bits_of(real: float | TracedReal, dtype: str = "float64") -> Any:
    """Returns the bits of a number in float32 or float64 as the signed word in a register."""
    with np.errstate(over="ignore"):
        bits = int.from_bytes(np.array(value_of(real), dtype).tobytes(), "little", signed=True)
    if not isinstance(real, TracedReal):
        return bits
    return Traced(real.tape, bits, Op.ADD if dtype == "float64" else Op.TO_FLOAT32, (real, 0))


def reciprocal(divisor: int | Traced) -> Any:
    """Returns the word that `parts.tokens.divide` multiplies by in order to divide by `divisor`."""
    value = -1 if value_of(divisor) == 1 else (2**64 - 1) // value_of(divisor)
    if not isinstance(divisor, Traced):
        return value
    return Traced(divisor.tape, value, Op.RECIPROCAL, (divisor, 0))


def _arithmetic(
    op: Op, compute: Callable[[int, int], int], swap: bool = False
) -> Callable[[Traced, Traced | int], Any]:
    """Makes an operator of `Traced`. It folds trivial cases such as n + 0 and n * 1."""
    neutral = {Op.ADD: 0, Op.OR: 0, Op.SUBTRACT: 0, Op.MULTIPLY: 1, Op.DIVIDE: 1}.get(op)

    def method(self: Traced, other: Traced | int) -> Traced | int:
        if not isinstance(other, Traced):
            other = operator.index(other)
            if other == neutral and not swap:
                return self
            if other == 0 and op is Op.MULTIPLY:
                return 0
            if op is Op.REMAINDER and not swap and other > 0 and other & (other - 1) == 0:
                return self & (other - 1)
        left, right = (other, self) if swap else (self, other)
        return Traced(self.tape, compute(value_of(left), value_of(right)), op, (left, right))

    return method


class Traced(Node):
    """An int whose arithmetic and comparisons go on its tape."""

    __slots__ = ()

    __add__ = __radd__ = _arithmetic(Op.ADD, operator.add)
    __mul__ = __rmul__ = _arithmetic(Op.MULTIPLY, operator.mul)
    __sub__ = _arithmetic(Op.SUBTRACT, operator.sub)
    __rsub__ = _arithmetic(Op.SUBTRACT, operator.sub, swap=True)
    __floordiv__ = _arithmetic(Op.DIVIDE, operator.floordiv)
    __rfloordiv__ = _arithmetic(Op.DIVIDE, operator.floordiv, swap=True)
    __mod__ = _arithmetic(Op.REMAINDER, operator.mod)
    __rmod__ = _arithmetic(Op.REMAINDER, operator.mod, swap=True)
    __and__ = __rand__ = _arithmetic(Op.AND, operator.and_)
    __or__ = __ror__ = _arithmetic(Op.OR, operator.or_)
    least = _arithmetic(Op.LEAST, min)
    greatest = _arithmetic(Op.GREATEST, max)

    def __neg__(self) -> Traced:
        return 0 - self

    def __abs__(self) -> Traced:
        return self.greatest(-self)

    def real(self) -> TracedReal:
        """Returns `float(self)` without tying the recording to this value."""
        return TracedReal(self.tape, float(self.value), Op.TO_REAL, (self, 0))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Traced | int):
            return NotImplemented
        return self is other or self.tape.guard(Op.EQUAL, self, other)

    def __lt__(self, other: Traced | int) -> bool:
        return self.tape.guard(Op.LESS, self, other)

    def __gt__(self, other: Traced | int) -> bool:
        return self.tape.guard(Op.LESS, other, self)

    def __le__(self, other: Traced | int) -> bool:
        return not self > other

    def __ge__(self, other: Traced | int) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.tape.guard(Op.EQUAL, self, self.value)
        return int(self.value)


class TracedReal(Node):
    """A float that is only compared and passed on, as a scale is."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, float | int):
            return NotImplemented
        return self.tape.guard(Op.EQUAL_REAL, self, float(other))

    def __lt__(self, other: float) -> bool:
        return self.tape.guard(Op.LESS_REAL, self, float(other))

    def __gt__(self, other: float) -> bool:
        return self.tape.guard(Op.LESS_REAL, float(other), self)

    def fixed(self) -> float:
        """Returns the number itself, and ties the recording to it."""
        self.tape.guard(Op.EQUAL_REAL, self, self.value)
        return float(self.value)


def least(a: int, b: int) -> int:
    """Returns `min(a, b)` without adding a guard on which of them is less."""
    return (
        a.least(b) if isinstance(a, Traced) else b.least(a) if isinstance(b, Traced) else min(a, b)
    )


def greatest(a: int, b: int) -> int:
    """Returns `max(a, b)` without adding a guard on which of them is greater."""
    if isinstance(a, Traced):
        return a.greatest(b)
    return b.greatest(a) if isinstance(b, Traced) else max(a, b)


class Tape:
    """Runs a call's steps now, and notes them so that they can be replayed.

    A constant among a node's operands is an int, a float, or an object as a `TracedObject` with
    no `op`.
    """

    def __init__(self) -> None:
        self.inputs: list[Node] = []
        #: The guards and the calls, in order. Other nodes matter only if these use them.
        self.steps: list[Node] = []
        #: For each `READ`, the nodes that it gives values to.
        self.read_into: dict[int, list[Traced]] = {}
        self.kept: list[object] = []
        self._committed = False

    def guard(self, op: Op, left: object, right: object) -> bool:
        """Returns the answer to a comparison, and notes that a replay must get the same one."""
        assert not self._committed, "a replay could not turn back here: it has had an effect"
        compare = operator.eq if op in (Op.EQUAL, Op.EQUAL_REAL) else operator.lt
        answer = bool(compare(value_of(left), value_of(right)))
        self.steps.append(Node(self, answer, op, (left, right, int(answer))))
        return answer

    def keep(self, owner: object) -> None:
        """Keeps an object alive as long as the recording, which holds addresses of its memory."""
        self.kept.append(owner)

    def erase(self) -> None:
        """Drops the nodes, so that the call's arrays are freed without the garbage collector.

        Nodes refer to their tape, so until then they form a cycle with it.
        """
        self.inputs, self.steps, self.read_into = [], [], {}

    def _object(self, value: object) -> TracedObject:
        """Returns a node for a Python object that a replay can build again.

        Each node inside the value, at any depth of tuples, is replaced by what it stands for.
        """
        if isinstance(value, TracedObject):
            return value
        if isinstance(value, Node):
            op = Op.BOX if isinstance(value, Traced) else Op.BOX_REAL
            return TracedObject(self, value.value, op, (value,))
        if isinstance(value, Packed):
            packed = struct.pack(f"{len(value.words)}q", *map(value_of, value.words))
            return TracedObject(self, packed, Op.PACK, value.words)
        if not isinstance(value, tuple):
            return TracedObject(self, value)
        items = [self._object(each) for each in value]
        made = TracedObject(self, tuple(each.value for each in items), Op.TUPLE, items)
        if type(value) is tuple:
            return made
        operands = (TracedObject(self, tuple.__new__), TracedObject(self, type(value)), made)
        return TracedObject(self, tuple.__new__(type(value), made.value), Op.CALL, operands)

    def together(self, *results: TracedObject) -> TracedObject:
        """Returns a node for the tuple of these results."""
        return self._object(results)

    def call(self, function: Callable[..., object], *arguments: object) -> TracedObject:
        """Calls the function now and at each replay.

        The call must do no harm if a later guard fails, since the replay is then abandoned.
        """
        operands = [self._object(each) for each in (function, *arguments)]
        result = TracedObject(
            self, function(*(each.value for each in operands[1:])), Op.CALL, operands
        )
        self.steps.append(result)
        return result

    def effect(self, function: Callable[..., object], *arguments: object) -> TracedObject:
        """Makes a `call` that must happen only once, such as a launch. No guard may follow it."""
        self._committed = True
        return self.call(function, *arguments)

    def ask(self, function: Callable[..., object], *arguments: object) -> Any:
        """Calls a function that returns an int or a bool, and returns that as a `Traced`."""
        answer = self.call(function, *arguments)
        return Traced(self, int(answer.value), Op.UNBOX, (answer,))

    def ask_real(self, function: Callable[..., float], *arguments: object) -> Any:
        """Calls a function that returns a float, and returns that as a `TracedReal`."""
        answer = self.call(function, *arguments)
        return TracedReal(self, answer.value, Op.UNBOX, (self.call(bits_of, answer),))

    def ask_each(self, function: Callable[..., object], *arguments: object) -> list[Any]:
        """Calls a function that returns a tuple of ints, and returns a `Traced` for each."""
        answer = self.call(function, *arguments)
        return [Traced(self, n, Op.UNBOX_ITEM, (answer, k)) for k, n in enumerate(answer.value)]

    def expect(self, wanted: int, function: Callable[..., object], *arguments: object) -> None:
        """Makes each replay call the function, and go on only if it returns `wanted`.

        The function is not called now, because the caller already knows that it would return that.
        """
        answer = TracedObject(
            self, wanted, Op.CALL, [self._object(x) for x in (function, *arguments)]
        )
        self.steps.append(answer)
        self.guard(Op.EQUAL, Traced(self, int(wanted), Op.UNBOX, (answer,)), int(wanted))

    def read(self, array: TracedObject, words: Sequence[int]) -> list[Any]:
        """Returns the traced address, shape and strides of an array that a `call` made.

        `words` are their values now. A replay reads them from its own array.
        """
        step = Node(self, None, Op.READ, (array,))
        self.steps.append(step)
        self.read_into[id(step)] = [Traced(self, word, Op.READ, (step,)) for word in words]
        return self.read_into[id(step)]
