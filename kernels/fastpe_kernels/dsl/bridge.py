"""Lets a Numba kernel call a part, which is a Python function of `Value`s.

A kernel's loops work on Numba's numbers and tuples, whereas its arithmetic works on `Value`s and
emits LLVM instructions. `part` joins the two by wrapping the function as a Numba intrinsic:

    @cpu.part
    def double(address: Value) -> None:
        cpu.store(address, cpu.load(address, "float32", 8) * 2)

    def kernel(address: int, count: int) -> None:  # Numba compiles this function.
        for k in range(0, count, 8):
            double(address + 4 * k)

When Numba compiles `kernel`, it runs `double` with its argument wrapped as a `Value`, and the
instructions that `double` emits take the place of the call.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba.core import types as _types
from numba.core.base import BaseContext
from numba.core.typing import Signature as Signature

from .machine import Part
from .values import Value, builder, constant, emitting, vector

# The type stubs of this Numba module are incomplete.
types: Any = _types
NumbaType: TypeAlias = _types.abstract.Type


class _Lanes(NamedTuple):
    """A vector as a tuple of scalars, so that Numba code can pass it from one part to another."""

    scalars: tuple[Value, ...]


class _Field(Value):
    """A member of a tuple argument, which is extracted only where a part uses it.

    A job has about a hundred words and a part reads few of them, so extracting them all at each
    call would emit mostly dead code.
    """

    def __init__(self, whole: ir.Value, path: tuple[int, ...], kind: ir.Type) -> None:
        self._whole, self._path = whole, path
        self._describe(kind)

    @property
    def raw(self) -> ir.Value:
        return builder().extract_value(self._whole, self._path)


def _rebuild(cls: type, fields: list[object]) -> object:
    return tuple(fields) if cls is tuple else cls(*fields)


def _from_numba(numba_type: NumbaType, raw: ir.Value) -> object:
    """Convert an argument from Numba code to what a part takes: a `Value`, None or a tuple."""

    def field(of: NumbaType, kind: ir.Type, path: tuple[int, ...]) -> Any:
        if isinstance(of, types.BaseTuple):
            members = enumerate(zip(of, kind.elements, strict=True))
            fields = [field(*each, (*path, k)) for k, each in members]
            cls = getattr(of, "instance_class", tuple)
            return vector(fields[0]) if cls is _Lanes else _rebuild(cls, fields)
        if of == types.none:
            return None
        return _Field(raw, path, kind) if path else Value(raw)

    return field(numba_type, raw.type, ())


def _to_numba(
    context: BaseContext, result: Value | int | tuple[Any, ...] | None
) -> tuple[NumbaType, ir.Value]:
    """Return the Numba type and the LLVM value of a part's result."""
    if result is None:
        return types.none, context.get_dummy_value()
    if isinstance(result, int):
        result = constant(result, "int64")
    if isinstance(result, Value):
        if result.lanes == 1:
            return getattr(types, result.dtype.replace("bool", "boolean")), result.raw
        result = _Lanes(tuple(result.each()))
    fields = [_to_numba(context, field) for field in result]
    numba_type = types.BaseTuple.from_types([t for t, _ in fields], type(result))
    return numba_type, context.make_tuple(builder(), numba_type, [raw for _, raw in fields])


def with_signature_of(function: Part, typer: Part) -> Part:
    """Give an intrinsic's typer the name and the parameters of `function`."""
    names = ["_typing_context", *inspect.signature(function).parameters]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    typer.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in names])  # type: ignore[attr-defined]
    typer.__name__ = function.__name__
    return typer


def part(function: Part, intrinsic: Callable[[Part], Part], context: BaseContext) -> Part:
    """Make `function` callable from Numba kernels.

    `intrinsic` and `context` are Numba's decorator and context for the target, the CPU or CUDA. The
    function's arguments and results are `Value`s, None, and (named) tuples of those.
    """
    result_types: dict[tuple[NumbaType, ...], NumbaType] = {}

    def emit(
        into: ir.IRBuilder, argument_types: Sequence[NumbaType], raws: Sequence[ir.Value]
    ) -> tuple[NumbaType, ir.Value]:
        with emitting(into):
            return _to_numba(context, function(*map(_from_numba, argument_types, raws)))

    def typer(_typing_context: object, *given: NumbaType) -> tuple[object, Part]:
        arguments = tuple(types.unliteral(argument) for argument in given)
        if arguments not in result_types:
            # Numba needs the result's type first, so emit the part into a throwaway function.
            signature = ir.FunctionType(ir.VoidType(), map(context.get_value_type, arguments))
            trial = ir.Function(ir.Module(), signature, "trial")
            into = ir.IRBuilder(trial.append_basic_block())
            result_types[arguments] = emit(into, arguments, trial.args)[0]
        return (
            result_types[arguments](*arguments),
            lambda _context, into, _signature, raws: emit(into, arguments, raws)[1],
        )

    return intrinsic(with_signature_of(function, typer))
