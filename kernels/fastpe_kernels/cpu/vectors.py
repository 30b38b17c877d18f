"""The CPU's `Machine`, in portable LLVM vectors, and the kernels' few other primitives."""

from __future__ import annotations

import math
from functools import partial

from llvmlite import ir

from ..dsl.machine import Machine, Part
from ..dsl.values import (
    Value,
    ValueLike,
    branch,
    builder,
    call,
    constant,
    joined,
    llvm_call,
    llvm_type,
    unzipped,
    where,
    zipped,
)
from ..plan import ITEMSIZE
from .contexts import cpu_part
from .target import converts_float16, has, is_arm, is_x86, vector_bytes

_WORD = llvm_type("int64")
_POINTER = llvm_type("int8").as_pointer()


def _pointer(address: Value, to: ir.Type) -> ir.Value:
    return builder().inttoptr(address.raw, to.as_pointer())


def _any(lanes: Value) -> Value:
    if lanes.lanes == 1:
        return lanes
    mask = builder().bitcast(lanes.raw, ir.IntType(lanes.lanes))
    return Value(builder().icmp_unsigned("!=", mask, ir.Constant(mask.type, 0)))


def fenced(words: Value) -> Value:
    """Return `words` unchanged, but stop LLVM from merging what makes them with what uses them."""
    return llvm_call("arithmetic.fence", words.view("float32")).view("int32")


def _halves_paired(even: Value, odd: Value) -> tuple[Value, Value]:
    """Return the high halves of two vectors of int32, interleaved, and likewise the low halves."""
    if even.lanes != 16 or not has("avx512bw"):
        # Without the fences, LLVM merges a shift and a blend into one shuffle, which takes three
        # steps.
        high = fenced(even >> 16 & 0xFFFF) | odd & -65536
        return high, fenced(even & 0xFFFF | fenced(odd << 16))

    def moved(words: Value, into: Value, bytes_taken: int) -> Value:
        """Swap each word's halves and blend, in the one instruction that LLVM does not find."""
        swap = ir.Constant(llvm_type("int8", 64), [k % 16 ^ 2 for k in range(64)])
        operands = [words.raw, swap, constant(bytes_taken, "int64").raw, into.raw]
        signature = ir.FunctionType(into.raw.type, [each.type for each in operands])
        code = "vpshufb $2, $1, $0 {$3}"
        return Value(builder().asm(signature, code, "=v,v,v,^Yk,0", operands, False))

    return moved(even, odd, 0x3333333333333333), moved(odd, even, ~0x3333333333333333)


def _converts_bfloat16(lanes: int) -> bool:
    return lanes % 32 == 0 and has("avx512bf16")


def _store(address: Value, value: Value) -> list[Value]:
    builder().store(value.raw, _pointer(address, value.raw.type), align=1)
    return []


def _stream(address: Value, value: Value, size: int) -> list[Value]:
    """Store a vector past the caches, in aligned pieces of at most `size` bytes."""
    words = value.view("int32")
    count = min(size // 4, words.lanes)
    hint = builder().module.add_metadata([constant(1, "int32").raw])
    for first in range(0, words.lanes, count):
        # If LLVM merged the store with a conversion to float16 or with the shuffle, it would no
        # longer be a streaming store.
        piece = fenced(words.pick(range(first, first + count))).raw
        store = builder().store(piece, _pointer(address + 4 * first, piece.type), 4 * count)
        store.set_metadata("nontemporal", hint)
    return []


class Cpu(Machine):
    def __init__(self, streams: Value | None = None, short_nans: bool = False) -> None:
        """`streams` is a job's `Schedule.streams`. Without it, every store is an ordinary one."""
        self.streams, self.short_nans = streams, short_nans

    def part(self, function: Part) -> Part:
        return cpu_part(function)

    def load(self, address: Value, dtype: str, lanes: int = 1) -> Value:
        return Value(builder().load(_pointer(address, llvm_type(dtype, lanes)), align=1))

    def store(self, address: Value, value: Value) -> None:
        if self.streams is None or value.lanes == 1:
            _store(address, value)
            return
        narrow, wide = (partial(_stream, address, value, size) for size in (16, vector_bytes()))
        stream = partial(branch, self.streams.equals(16), narrow, wide)
        branch(~self.streams.equals(0), stream, partial(_store, address, value))

    def fetch_spaced(self, address: Value, step: ValueLike, dtype: str, lanes: int) -> Value:
        if lanes == 1 or isinstance(step, Value) or step != 2 * ITEMSIZE[dtype]:
            return super().fetch_spaced(address, step, dtype, lanes)
        # The second vector starts one element early, so that it ends with the last one wanted.
        low, high = (
            self.fetch(address + k * ITEMSIZE[dtype], dtype, lanes) for k in (0, lanes - 1)
        )
        return low.pick([2 * k + (2 * k >= lanes) for k in range(lanes)], high)

    def any_bits(self, words: Value, mask: int) -> Value:
        return _any(~(words & mask).equals(0))

    def unzips(self, dtype: str, lanes: int) -> bool:
        return dtype == "bfloat16" and lanes >= 8 and not _converts_bfloat16(lanes)

    def from_bfloat16(self, bits: Value) -> Value:
        if self.unzips("bfloat16", bits.lanes):
            words = bits.view("int32")
            return zipped((words << 16).view("float32"), (words & -65536).view("float32"))
        if bits.lanes < 32:
            return super().from_bfloat16(bits)
        # Interleaving with zeros takes one shuffle, where widening takes three.
        return zipped(bits * 0, bits).view("float32")

    def _round_in_twos(self, value: Value) -> Value:
        """Round float32 to bfloat16, two numbers to a 32-bit word, in 5 or 7 instructions, not 15.

        The kept halves of two neighbours share one word, and their dropped halves share another.
        """
        even, odd = (
            (each if self.short_nans else where(each.equals(each), each, math.nan)).view("int32")
            for each in unzipped(value)
        )
        kept, dropped = (each.view("int16") for each in _halves_paired(even, odd))
        # The fence hides the 1 from LLVM, which would otherwise subtract a mask. That takes one
        # step more than a masked addition.
        one = fenced((kept * 0 + 1).view("int32")).view("int16") if has("avx512bw") else 1
        return where((dropped | kept & 1).below(-0x7FFF), kept, kept + one)

    def to_bfloat16(self, value: Value) -> Value:
        """Round float32 to bfloat16, with AVX-512's instruction for that where there is one.

        The instruction flushes subnormals to zero and keeps more bits of a NaN than our own
        rounding does. So a vector that holds either is rounded without it.
        """
        if self.unzips("bfloat16", value.lanes):
            return self._round_in_twos(value)
        if not _converts_bfloat16(value.lanes):
            return super().to_bfloat16(value)
        if value.lanes > 32:
            return joined([self.to_bfloat16(half) for half in value.halves()])
        low, high = value.halves()
        nan_or_subnormal, mask = constant(0xA1, "int32").raw, llvm_type("bool", 16)
        first, second = (
            Value(call("llvm.x86.avx512.fpclass.ps.512", mask, each.raw, nan_or_subnormal))
            for each in (low, high)
        )
        name, shape = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", llvm_type("int16", 32)
        return branch(
            _any(first | second),
            lambda: [Machine.to_bfloat16(self, value)],
            lambda: [Value(call(name, shape, high.raw, low.raw))],
        )[0]

    def multiply_high(self, a: Value, b: Value) -> Value:
        return (a.to("int128", signed=False) * b.to("int128", signed=False) >> 64).to("int64")

    def inverse_sqrt(self, value: Value) -> Value:
        return Value(builder().fdiv(constant(1, value.dtype).raw, llvm_call("sqrt", value).raw))

    def nearest_integer(self, value: Value) -> Value:
        return llvm_call("rint", value)

    def to_int32(self, value: Value) -> Value:
        whole = self.nearest_integer(where(value > -(2**31), value, -(2**31)))
        return where(whole < 2**31, whole.to("int32"), 2**31 - 1)

    def from_float16(self, bits: Value) -> Value:
        if converts_float16():
            return bits.view("float16").to("float32")
        word = bits.to("int32", signed=False)
        size = word & 0x7FFF
        normal = (size << 13) + ((127 - 15) << 23)
        subnormal = (size.to("float32") * 2.0**-24).view("int32")
        result = where(size < 0x400, subnormal, where(size < 0x7C00, normal, normal | 0x7F800000))
        return (result | (word & 0x8000) << 16).view("float32")

    def to_float16(self, value: Value) -> Value:
        if converts_float16():
            return value.to("float16").view("int16")
        word = value.view("int32")
        size = word & 0x7FFFFFFF
        normal = (size - ((127 - 15) << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
        # The last bit of 0.5 is worth 2**-24, so adding it rounds to float16's subnormal grid.
        subnormal = (abs(value) + 0.5).view("int32") - 0x3F000000
        finite = where(size < (127 - 14) << 23, subnormal, normal)
        result = where(size < (127 + 16) << 23, finite, 0x7C00)
        result = where(size > 0x7F800000, 0x7E00, result)
        return (result | (word >> 16) & 0x8000).to("int16")


def count_up(address: Value) -> Value:
    """Atomically add one to a word, and return what it held."""
    one = constant(1, "int64").raw
    return Value(builder().atomic_rmw("add", _pointer(address, _WORD), one, "seq_cst"))


def exchange(address: Value, new: Value) -> Value:
    """Atomically replace a word, and return what it held."""
    return Value(builder().atomic_rmw("xchg", _pointer(address, _WORD), new.raw, "seq_cst"))


def replace_if(address: Value, old: Value, new: Value) -> Value:
    """Atomically replace a word if it holds `old`, and return whether it did."""
    result = builder().cmpxchg(_pointer(address, _WORD), old.raw, new.raw, "seq_cst", "seq_cst")
    return Value(builder().extract_value(result, 1))


def observe(address: Value) -> Value:
    """Atomically load a word that another thread may be writing."""
    return Value(builder().load_atomic(_pointer(address, _WORD), "acquire", 8))


def publish(address: Value, word: Value) -> None:
    """Store a word so that a thread which `observe`s it also sees this thread's earlier stores."""
    builder().store_atomic(word.raw, _pointer(address, _WORD), "release", 8)


def pause() -> None:
    """Tell the processor that this is a waiting loop."""
    if is_x86():
        call("llvm.x86.sse2.pause", ir.VoidType())


def float_mode() -> Value:
    """Return this thread's floating-point settings, such as whether subnormals become zero."""
    if is_x86():
        word = _pointer(stack(1), llvm_type("int32"))
        call("llvm.x86.sse.stmxcsr", ir.VoidType(), word)
        return Value(builder().load(word)).to("int64")
    return Value(call("llvm.aarch64.get.fpcr", _WORD)) if is_arm() else constant(0, "int64")


def set_float_mode(mode: Value) -> None:
    if is_x86():
        word = _pointer(stack(1), llvm_type("int32"))
        builder().store(mode.to("int32").raw, word)
        call("llvm.x86.sse.ldmxcsr", ir.VoidType(), word)
    elif is_arm():
        call("llvm.aarch64.set.fpcr", ir.VoidType(), mode.raw)


def stack(words: int) -> Value:
    """Return the address of stack memory that lasts until the calling function returns.

    It starts on a cache line. That makes LLVM align the vectors that it spills as well, which would
    otherwise each span two lines.
    """
    with builder().goto_entry_block():
        memory = builder().alloca(_WORD, words)
        memory.align = 64
    return Value(builder().ptrtoint(memory, _WORD))


def invoke(function: Value, *arguments: Value, result: str | None = None) -> Value | None:
    """Call the C function at an address."""
    returns = llvm_type(result) if result else ir.VoidType()
    signature = ir.FunctionType(returns, [each.raw.type for each in arguments])
    raw = builder().call(_pointer(function, signature), [each.raw for each in arguments])
    return Value(raw) if result else None


def prefetch(address: Value) -> None:
    """Start loading an address into the cache. Any address will do, as a prefetch cannot fault."""
    read, keep, data = (constant(n, "int32").raw for n in (0, 3, 1))
    call(
        "llvm.prefetch.p0",
        ir.VoidType(),
        builder().inttoptr(address.raw, _POINTER),
        read,
        keep,
        data,
    )


def prefetch_rows(rows: list[Value], offset: Value, size: int) -> None:
    """Prefetch `size` bytes at the same offset in each of several rows."""
    # The empty assembly hides how the offset is made. Otherwise LLVM would keep one more pointer
    # for each row throughout the loop, and run out of registers.
    hidden = Value(builder().asm(ir.FunctionType(_WORD, [_WORD]), "", "=r,0", [offset.raw], False))
    for row in rows:
        for line in range(0, size, 64):
            prefetch(row + hidden + line)


def clear(address: Value, size: Value) -> None:
    start, zero = builder().inttoptr(address.raw, _POINTER), constant(0, "int32").raw
    call("memset", _POINTER, start, zero, size.raw)


def allocate(size: Value) -> Value:
    return Value(builder().ptrtoint(call("malloc", _POINTER, size.raw), _WORD))


def release(address: Value) -> None:
    call("free", ir.VoidType(), builder().inttoptr(address.raw, _POINTER))
