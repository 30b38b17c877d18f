"""Compiles Numba functions to unoptimised LLVM code, for `compiler.py` to optimise all at once.

A kernel is made of many small functions. `njit` would optimise each one and make machine code of
it, and then do so again as part of each caller. Its `inline="always"` copies Numba's IR instead,
which is slower still. A *routine* goes through only the few Numba passes that yield LLVM code:

    @routine
    def square(n: int) -> int:
        return n * n

    def sum_of_squares(a: int, b: int) -> int:
        return square(a) + square(b)

    module = linked(sum_of_squares, "entry")  # has the C function int64 entry(int64, int64)

Those passes are private to Numba, so look here first when a release of Numba breaks a kernel.
"""

from __future__ import annotations

import functools
import inspect

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.base import BaseContext
from numba.core.codegen import CodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager

from ..dsl.bridge import NumbaType, types, with_signature_of
from ..dsl.machine import Part
from .contexts import TARGET, TYPING, Intrinsic


class _Unoptimised(CodeLibrary):
    """A code library that only keeps the LLVM modules that Numba adds, and compiles nothing."""

    def __init__(self, name: str) -> None:
        super().__init__(TARGET.codegen(), name)
        self.modules: list[ir.Module] = []
        self.callees: list[_Unoptimised] = []

    def add_ir_module(self, ir_module: ir.Module) -> None:
        self.modules.append(ir_module)

    def add_linking_library(self, library: _Unoptimised) -> None:
        self.callees.append(library)

    def finalize(self) -> None:
        pass

    def get_function(self, name: str) -> ir.Function:
        return next(each.globals[name] for each in self.modules if name in each.globals)

    def get_llvm_str(self) -> str:
        return "\n".join(map(str, self.modules))

    get_asm_str = get_llvm_str


class _Pipeline(compiler.CompilerBase):
    """The Numba passes that a routine needs.

    Most of Numba's passes are for arrays, closures, exceptions and reference counts, and routines
    have none of those.
    """

    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("fastpe")
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.DeadBranchPrune,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(each)
        passes.finalize()
        return [passes]


@functools.cache
def _lower(function: Part, arguments: tuple[NumbaType, ...]) -> compiler.CompileResult:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model = "numpy"
    pipeline = _Pipeline(
        TYPING, TARGET, _Unoptimised(function.__name__), arguments, None, flags, {}
    )
    return pipeline.compile_extra(function)


def routine(function: Part) -> Part:
    """Make a function of Numba code callable from other Numba code, into which it is inlined."""

    def typer(_typing_context: object, *given: NumbaType) -> tuple[object, Part]:
        arguments = tuple(map(types.unliteral, given))

        def call(
            context: BaseContext, into: ir.IRBuilder, _: object, raws: list[ir.Value]
        ) -> object:
            # Numba keeps this closure for ever, so it looks the code up and does not hold on to it.
            found = _lower(function, arguments)
            context.add_linking_libs([found.library])
            return context.call_internal_no_propagate(into, found.fndesc, found.signature, raws)[1]

        return _lower(function, arguments).signature, call

    made: Part = Intrinsic(with_signature_of(function, typer))
    return made


def _modules(library: _Unoptimised) -> dict[ir.Module, None]:
    """Return the LLVM modules of a library and of all that it calls, as a dict's ordered keys."""
    called = (module for each in library.callees for module in _modules(each))
    return dict.fromkeys((*library.modules, *called))


@global_compiler_lock
def linked(function: Part, name: str) -> llvm.ModuleRef:
    """Return an LLVM module that holds `function` and everything that it calls.

    The module exports it under `name`, as a C function whose arguments are all int64.
    """
    words = (types.int64,) * len(inspect.signature(function).parameters)
    found = _lower(function, words)
    module, word = found.library.create_ir_module(name), ir.IntType(64)
    returns = ir.VoidType() if found.signature.return_type == types.none else word
    entry = ir.Function(module, ir.FunctionType(returns, [word] * len(words)), name)
    into = ir.IRBuilder(entry.append_basic_block())
    _, result = TARGET.call_internal_no_propagate(into, found.fndesc, found.signature, entry.args)
    if returns is word:
        into.ret(result)
    else:
        into.ret_void()
    whole = llvm.parse_assembly(str(module))
    for each in _modules(found.library):
        whole.link_in(llvm.parse_assembly(str(each)))
    _lower.cache_clear()  # The cache holds several MiB by now.
    return whole
