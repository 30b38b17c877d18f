"""A built-in Python function that runs a job on the calling thread or on an OpenMP team.

One token takes the kernel under a microsecond. A ctypes call would add as much again, and so would
asking NumPy for an array's address, so this takes arrays as well as ints and reads that itself.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

from ..plan import Launch, Word, flatten, pack, unflatten
from . import compiler
from .job import FINISHED, Job

_METH_FASTCALL = 0x80
_HEADER = object.__basicsize__  # ends with the type; a NumPy array's data pointer follows it
_WORDS = len(list(flatten(unflatten(Job, int))))


class How(NamedTuple):
    worker: Word
    #: 0: on this thread, keeping the GIL. 1: releasing it. More: on an OpenMP team of that size.
    team: Word = 0
    parallel: Word = 0  # GOMP_parallel
    int_type: Word = id(int)


def build(header: int) -> Any:
    from llvmlite import ir
    from numba import cfunc

    from ..parts.lanes import Value, builder, call, constant, llvm_type
    from .vectors import Cpu

    cpu, word = Cpu(), llvm_type("int64")

    def python(name: str, *arguments: Value) -> Value:
        return Value(call(name, word, *(argument.raw for argument in arguments)))

    @cpu.part
    def begin(state: Value) -> tuple[Any, ...]:
        """Copy the job to the stack: the state is shared between threads."""
        words = python("PyBytes_AsString", state)
        job = Value(builder().ptrtoint(builder().alloca(word, _WORDS), word))
        cpu.store(job, cpu.load(words + 8 * len(How._fields), "int64", _WORDS))
        return job, cpu.record(words, How), cpu.record(job, Job).schedule.chunks

    def invoke(function: Value, *arguments: Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [each.raw.type for each in arguments])
        pointer = builder().inttoptr(function.raw, signature.as_pointer())
        builder().call(pointer, [each.raw for each in arguments])

    @cpu.part
    def run_on_team(how: How, job: Value) -> None:
        invoke(how.parallel, how.worker, job, how.team.to("int32"), constant(0, "int32"))

    @cpu.part
    def take_gil(thread: Value) -> None:
        call("PyEval_RestoreThread", ir.VoidType(), thread.raw)

    run_here = cpu.part(lambda how, job: invoke(how.worker, job))
    load, store = cpu.part(lambda at: cpu.load(at, "int64")), cpu.part(cpu.store)
    as_word = cpu.part(lambda number: python("PyLong_AsLongLong", number))
    release_gil = cpu.part(lambda: python("PyEval_SaveThread"))
    success = cpu.part(lambda: python("PyLong_FromLongLong", constant(0, "int64")))
    out_of_memory = cpu.part(lambda: python("PyErr_NoMemory"))

    def enter(state: int, arguments: int, count: int) -> Any:
        job, how, chunks = begin(state)
        for index in range(1, count):  # the first is the stream, which a CPU does not have
            given = load(arguments + 8 * index)
            is_int = load(given + header - 8) == how.int_type
            store(job + 8 * (index - 1), as_word(given) if is_int else load(given + header))
        thread = release_gil() if how.team else 0
        if how.team > 1:
            run_on_team(how, job)
        else:
            run_here(how, job)
        if how.team:
            take_gil(thread)
        return success() if load(job + 8 * FINISHED) == chunks else out_of_memory()

    return cfunc("int64(int64, int64, int64)", error_model="numpy", forceinline=True)(enter)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.py_object
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _definition() -> _MethodDef:
    definition = _MethodDef(b"fastpe_launch", compiler.address("entry", _HEADER), _METH_FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # functions only borrow it
    return definition


def bind(how: How, job: Job, keep: object) -> Launch:
    """A `Launch` whose words are exact ints or NumPy arrays. It holds `keep` as its __module__."""
    launch: Launch = _new_function(_definition(), pack((how, job)), keep)
    return launch
