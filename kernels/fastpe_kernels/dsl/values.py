"""Arithmetic on scalars and vectors of exact types, for Numba intrinsics written as formulas.

Numba has no vector type, widens every integer to 64 bits and mixes float32 with float64 freely. So
the kernels keep their loops in Numba and call *parts* for the arithmetic. A part is a Python
function that runs at compile time on `Value`s, and each operation on those emits LLVM code:

    def polynomial(x: Value) -> Value:
        total = x * 0.25
        for term in (0.5, 1.0):
            total = fma(total, x, term)
        return total

If x holds 16 lanes of float32, this emits one multiplication and two fused multiply-adds of that
type. Python's `for` and `if` run at compile time, so they unroll code and choose between versions
of it. For a choice at run time, use `where` or `branch`. `bridge.py` makes a part callable from a
kernel.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from llvmlite import ir

_ELEMENTS = {"bool": ir.IntType(1), "float16": ir.HalfType(), "float32": ir.FloatType()}
_ELEMENTS |= {"float64": ir.DoubleType()} | {f"int{n}": ir.IntType(n) for n in (8, 16, 32, 64, 128)}
_NAMES = {str(element): name for name, element in _ELEMENTS.items()}

#: A `Value`, or a Python number, which becomes a constant of the other operands' type.
ValueLike: TypeAlias = "Value | float"

# A global stack is safe, because `loading.LOCK` lets only one thread compile at a time.
_builders: list[ir.IRBuilder] = []


def builder() -> ir.IRBuilder:
    return _builders[-1]


@contextlib.contextmanager
def emitting(into: ir.IRBuilder) -> Iterator[None]:
    """Make operations on `Value`s append their instructions to `into` during a `with` block."""
    _builders.append(into)
    try:
        yield
    finally:
        _builders.pop()


def llvm_type(dtype: str, lanes: int = 1) -> ir.Type:
    return _ELEMENTS[dtype] if lanes == 1 else ir.VectorType(_ELEMENTS[dtype], lanes)


def _arithmetic(
    integer: str, real: str = "", swap: bool = False
) -> Callable[[Value, ValueLike], Value]:
    def method(self: Value, other: ValueLike) -> Value:
        operands = _broadcast(other, self) if swap else _broadcast(self, other)
        return Value(getattr(builder(), real if self.real else integer)(*operands))

    return method


def _comparison(symbol: str) -> Callable[[Value, ValueLike], Value]:
    def method(self: Value, other: ValueLike) -> Value:
        compare = builder().fcmp_ordered if self.real else builder().icmp_signed
        return Value(compare(symbol, *_broadcast(self, other)))

    return method


class Value:
    """A scalar or a vector in the code that is being emitted.

    Integer arithmetic wraps around, and `>>` shifts in zeros. A scalar or a Python number that is
    combined with a vector is repeated in every lane.
    """

    def __init__(self, raw: ir.Value) -> None:
        self._raw = raw
        self._describe(raw.type)

    @property
    def raw(self) -> ir.Value:
        return self._raw

    def _describe(self, kind: ir.Type) -> None:
        vector = isinstance(kind, ir.VectorType)
        self.lanes: int = kind.count if vector else 1
        self.dtype = _NAMES[str(kind.element if vector else kind)]
        self.real = self.dtype.startswith("float")
        self.width = 1 if self.dtype == "bool" else int(self.dtype.lstrip("afilnot"))

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swap=True)
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __ge__ = _comparison(">=")
    __gt__ = _comparison(">")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time: use where()")

    def __invert__(self) -> Value:
        return Value(builder().not_(self.raw))

    def __neg__(self) -> Value:
        return (-0.0 if self.real else 0) - self

    def __abs__(self) -> Value:
        if self.real:
            # Clear the sign bit directly, because NVVM has no llvm.fabs.
            return (self.view(f"int{self.width}") & (1 << self.width - 1) - 1).view(self.dtype)
        return where(self < 0, -self, self)

    def __getitem__(self, lane: int) -> Value:
        if self.lanes == 1:
            return self
        return Value(builder().extract_element(self.raw, constant(lane, "int32").raw))

    def each(self) -> list[Value]:
        return [self[lane] for lane in range(self.lanes)]

    def halves(self) -> list[Value]:
        half = self.lanes // 2
        return [self.pick(range(half)), self.pick(range(half, 2 * half))]

    def below(self, limit: ValueLike) -> Value:
        """Test whether 0 <= self < limit, with a single unsigned comparison."""
        return Value(builder().icmp_unsigned("<", *_broadcast(self, limit)))

    def to(self, dtype: str, signed: bool = True) -> Value:
        if dtype == self.dtype:
            return self
        target = constant(0, dtype)
        widens = target.width > self.width
        if self.real:
            cast = ("fpext" if widens else "fptrunc") if target.real else "fptosi"
        elif target.real:
            cast = "sitofp" if signed else "uitofp"
        else:
            cast = ("sext" if signed else "zext") if widens else "trunc"
        return Value(getattr(builder(), cast)(self.raw, llvm_type(dtype, self.lanes)))

    def view(self, dtype: str) -> Value:
        """Reinterpret the same bits as `dtype`, in as many lanes as they fill."""
        lanes = self.lanes * self.width // constant(0, dtype).width
        return Value(builder().bitcast(self.raw, llvm_type(dtype, lanes)))

    def pick(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Return a vector of the given lanes. Those of `other` are numbered after those of self."""
        other = self if other is None else other
        if self.lanes == 1 or len(lanes) == 1:
            both = self.each() + other.each()
            return vector([both[lane] for lane in lanes])
        order = ir.Constant(llvm_type("int32", len(lanes)), list(lanes))
        return Value(builder().shuffle_vector(self.raw, other.raw, order))


def constant(number: float, dtype: str) -> Value:
    return Value(ir.Constant(_ELEMENTS[dtype], float(number) if "float" in dtype else number))


def vector(scalars: Sequence[Value]) -> Value:
    if len(scalars) == 1:
        return scalars[0]
    raw = ir.Constant(llvm_type(scalars[0].dtype, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        raw = builder().insert_element(raw, scalar.raw, constant(lane, "int32").raw)
    return Value(raw)


def constants(numbers: Iterable[float], dtype: str) -> Value:
    """Return a vector with one of the numbers in each lane."""
    return vector([constant(each, dtype) for each in numbers])


def _splat(value: Value, lanes: int) -> ir.Value:
    if value.lanes == lanes:
        return value.raw
    shape = llvm_type(value.dtype, lanes)
    if isinstance(value.raw, ir.Constant):
        return ir.Constant(shape, [value.raw] * lanes)
    first = ir.Constant(shape, ir.Undefined)
    first = builder().insert_element(first, value.raw, constant(0, "int32").raw)
    return Value(first).pick([0] * lanes).raw


def _broadcast(*operands: ValueLike, lanes: int = 1) -> list[ir.Value]:
    """Return the operands as LLVM values that all have the same number of lanes."""
    values = [each for each in operands if isinstance(each, Value)]
    lanes = max(lanes, *(each.lanes for each in values))
    return [
        _splat(each if isinstance(each, Value) else constant(each, values[0].dtype), lanes)
        for each in operands
    ]


def where(condition: Value, chosen: ValueLike, other: ValueLike) -> Value:
    return Value(builder().select(condition.raw, *_broadcast(chosen, other, lanes=condition.lanes)))


def copy_sign(size: Value, sign: Value) -> Value:
    """Return `size` with the sign of `sign`. The sign bit of `size` must be clear."""
    word = f"int{size.width}"
    return (size.view(word) | sign.view(word) & -(1 << size.width - 1)).view(size.dtype)


def branch(
    condition: Value, taken: Callable[[], Sequence[Value]], other: Callable[[], Sequence[Value]]
) -> list[Value]:
    """Return the values of `taken()` if the condition holds at run time, else those of `other()`.

    Unlike `where`, this runs only one side. The code is laid out for `other` to be the usual one.
    """
    into, ends = builder(), []
    with into.if_else(condition.raw, likely=False) as sides:
        for side, emit in zip(sides, (taken, other), strict=True):
            with side:
                ends.append((emit(), into.block))
    joined = [into.phi(value.raw.type) for value in ends[0][0]]
    for values, block in ends:
        for phi, value in zip(joined, values, strict=True):
            phi.add_incoming(value.raw, block)
    return list(map(Value, joined))


def accumulate(
    stop: Value,
    sums: Sequence[Value],
    add: Callable[[Value, Sequence[Value]], Sequence[Value]],
    start: ValueLike = 0,
    step: ValueLike = 1,
) -> list[Value]:
    """Return the sums after `sums = add(k, sums)` for each k in `range(start, stop, step)`.

    This loop runs at run time. One in Numba cannot keep vectors in registers from turn to turn.
    """
    into, starts = builder(), [constant(0, "int64") + start, *sums]
    before, (test, body, after) = into.block, (into.append_basic_block() for _ in range(3))
    into.branch(test)
    into.position_at_end(test)
    phis = [into.phi(each.raw.type) for each in starts]
    k, *current = map(Value, phis)
    into.cbranch((k < stop).raw, body, after)
    into.position_at_end(body)
    for phi, first, following in zip(phis, starts, [k + step, *add(k, current)], strict=True):
        phi.add_incoming(first.raw, before)
        phi.add_incoming(following.raw, into.block)
    into.branch(test)
    into.position_at_end(after)
    return current


def repeat(
    stop: Value, body: Callable[[Value], object], start: ValueLike = 0, step: ValueLike = 1
) -> None:
    """Call `body(k)` for each k in `range(start, stop, step)`, at run time."""
    accumulate(stop, [], lambda k, nothing: (body(k), nothing)[1], start, step)


def when(condition: Value) -> AbstractContextManager[object]:
    """Return a context whose code runs only if the condition holds at run time."""
    guarded: AbstractContextManager[object] = builder().if_then(condition.raw)
    return guarded


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    module = builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return builder().call(function, arguments)


def llvm_call(name: str, *operands: ValueLike) -> Value:
    """Call an LLVM floating-point intrinsic whose operands and result share one type."""
    raws = _broadcast(*operands)
    like = Value(raws[0])
    suffix = f"v{like.lanes}" * (like.lanes > 1) + f"f{like.width}"
    return Value(call(f"llvm.{name}.{suffix}", like.raw.type, *raws))


def fma(a: ValueLike, b: ValueLike, c: ValueLike) -> Value:
    """Return a * b + c, rounded once.

    Parts fuse explicitly and never leave that to the compiler, because every path through the
    kernels must give the same bits.
    """
    return llvm_call("fma", a, b, c)


def joined(values: Sequence[Value]) -> Value:
    """Join vectors end to end. They are equally long, and their number is a power of two."""
    if len(values) == 1:
        return values[0]
    low, high = joined(values[: len(values) // 2]), joined(values[len(values) // 2 :])
    return low.pick(range(2 * low.lanes), high)


def unzipped(value: Value) -> tuple[Value, Value]:
    """Split a vector into its even lanes and its odd lanes."""
    return value.pick(range(0, value.lanes, 2)), value.pick(range(1, value.lanes, 2))


def zipped(even: Value, odd: Value) -> Value:
    """Interleave two vectors, which undoes `unzipped`."""
    return even.pick([lane // 2 + lane % 2 * even.lanes for lane in range(2 * even.lanes)], odd)
