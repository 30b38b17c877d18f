"""Everything that ties the kernels to numba.cuda and NVVM: memory access and conversions."""

from __future__ import annotations

from llvmlite import ir
from numba.cuda.descriptor import cuda_target
from numba.cuda.extending import intrinsic

from ..dsl.bridge import part
from ..dsl.machine import Machine, Part
from ..dsl.values import Value, builder, call, constant, llvm_type, vector
from ..plan import ITEMSIZE

_GLOBAL = 1  # This is NVVM's address space for global memory.
_REGISTERS = {"int16": "h", "int32": "r", "int64": "l", "float32": "f", "float64": "d"}


def _ptx(text: str, result: str, *operands: Value) -> Value:
    """Emits one instruction of inline PTX, and returns its result, whose dtype is `result`."""
    constraints = ",".join(["=" + _REGISTERS[result], *(_REGISTERS[v.dtype] for v in operands)])
    signature = ir.FunctionType(llvm_type(result), [v.raw.type for v in operands])
    return Value(builder().asm(signature, text, constraints, [v.raw for v in operands], False))


def _pointer(address: Value, to: ir.Type) -> ir.Value:
    return builder().inttoptr(address.raw, to.as_pointer(_GLOBAL))


def _pairs(value: Value) -> list[tuple[Value, Value]]:
    lanes = value.each()
    return list(zip(lanes[::2], lanes[1::2], strict=True))


class Gpu(Machine):
    def __init__(self, architecture: int, aligned: bool) -> None:
        self.architecture, self.aligned = architecture, aligned

    def part(self, function: Part) -> Part:
        return part(function, intrinsic, cuda_target.target_context)

    def load(self, address: Value, dtype: str, lanes: int = 1) -> Value:
        size = lanes * constant(0, dtype).width // 8
        if size > 16:
            count = lanes * 16 // size
            pieces = [self.load(address + at, dtype, count) for at in range(0, size, 16)]
            return vector([lane for piece in pieces for lane in piece.each()])
        words = dtype == "int16" and lanes > 1
        shape = llvm_type("int32", size // 4) if words else llvm_type(dtype, lanes)
        align = size if self.aligned else 1
        loaded = Value(builder().load(_pointer(address, shape), align=align))
        if words:
            # These moves hide the words' use. NVVM would halve the load if it saw that they hold
            # 16-bit values.
            loaded = vector([_ptx("mov.b32 $0, $1;", "int32", word) for word in loaded.each()])
        return loaded.view(dtype)

    def load_each(self, address: Value, dtype: str, lanes: int) -> Value:
        return vector([self.load(address + k * ITEMSIZE[dtype], dtype) for k in range(lanes)])

    def store(self, address: Value, value: Value) -> None:
        size = value.lanes * value.width // 8
        if size > 16:
            for k, half in enumerate(value.halves()):
                self.store(address + k * size // 2, half)
            return
        raw = value.view("int32").raw if value.width == 16 and value.lanes > 1 else value.raw
        builder().store(raw, _pointer(address, raw.type), align=size if self.aligned else 1)

    def multiply_high(self, a: Value, b: Value) -> Value:
        return _ptx("mul.hi.u64 $0, $1, $2;", "int64", a, b)

    def inverse_sqrt(self, value: Value) -> Value:
        return _ptx(f"rsqrt.approx.f{value.width} $0, $1;", value.dtype, value)

    def nearest_integer(self, value: Value) -> Value:
        text = f"cvt.rni.f{value.width}.f{value.width} $0, $1;"
        return vector([_ptx(text, value.dtype, v) for v in value.each()])

    def flip_signs(self, values: Value, flips: Value) -> Value:
        text = "lop3.b32 $0, $1, $2, 0x80000000, 0x78;"  # a ^ (b & c)
        lanes = zip(values.view("int32").each(), flips.each(), strict=True)
        return vector([_ptx(text, "int32", *each) for each in lanes]).view("float32")

    def to_int32(self, value: Value) -> Value:
        text = f"cvt.rni.s32.f{value.width} $0, $1;"
        return vector([_ptx(text, "int32", v) for v in value.each()])

    def from_float16(self, bits: Value) -> Value:
        return vector([_ptx("cvt.f32.f16 $0, $1;", "float32", half) for half in bits.each()])

    def from_bfloat16(self, bits: Value) -> Value:
        if bits.lanes == 1:
            return super().from_bfloat16(bits)
        words = bits.view("int32").each()
        return vector([half.view("float32") for w in words for half in (w << 16, w & -65536)])

    def to_float16(self, value: Value) -> Value:
        if value.lanes > 1 and self.architecture >= 80:
            return self._pack(value, "f16x2")
        return vector([_ptx("cvt.rn.f16.f32 $0, $1;", "int16", v) for v in value.each()])

    def to_bfloat16(self, value: Value) -> Value:
        if self.architecture < 80:
            return super().to_bfloat16(value)
        if value.lanes > 1:
            return self._pack(value, "bf16x2")
        return _ptx("cvt.rn.bf16.f32 $0, $1;", "int16", value)

    def _pack(self, value: Value, pair: str) -> Value:
        text = f"cvt.rn.{pair}.f32 $0, $1, $2;"
        return vector([_ptx(text, "int32", high, low) for low, high in _pairs(value)]).view("int16")


def multiply_add(a: Value, b: Value, word: Value) -> Value:
    """Returns `a * b + word` for two int32 and an int64, in one instruction. NVVM uses five."""
    return _ptx("mad.wide.s32 $0, $1, $2, $3;", "int64", a, b, word)


def atomic_add(address: Value, value: Value) -> None:
    """Adds a float to one in global memory, which other threads may be adding to as well."""
    signature = ir.FunctionType(ir.VoidType(), [address.raw.type, value.raw.type])
    text, constraints = f"red.global.add.f{value.width} [$0], $1;", f"l,{_REGISTERS[value.dtype]}"
    builder().asm(signature, text, constraints, [address.raw, value.raw], True)


def exchange(value: Value, distance: Value) -> Value:
    """Returns the value of the lane whose number is this one's xor `distance`.

    Every lane of the warp must make this call together.
    """
    result = ir.LiteralStructType([llvm_type("int32"), llvm_type("bool")])
    everyone, butterfly, last_lane = (constant(n, "int32").raw for n in (-1, 3, 31))
    words = []
    for word in value.view("int32").each():
        given = everyone, butterfly, word.raw, distance.to("int32").raw, last_lane
        found = call("llvm.nvvm.shfl.sync.i32", result, *given)
        words.append(Value(builder().extract_value(found, 0)))
    return vector(words).view(value.dtype)


def special(name: str) -> Value:
    """Reads one of PTX's special registers, such as "tid.x"."""
    return Value(call(f"llvm.nvvm.read.ptx.sreg.{name}", llvm_type("int32")))
