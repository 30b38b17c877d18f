"""A built-in Python function that runs a small job on the calling thread.

One token takes the kernel 0.3 us. A ctypes call would add as much again, and asking NumPy for an
array's address from Python 1 us, so this takes arrays as well as ints and reads the address itself.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any

from ..plan import Launch, flatten, unflatten
from . import compiler
from .job import FINISHED, Job

_METH_FASTCALL = 0x80
_HEADER = object.__basicsize__  # ends with the type; a NumPy array's data pointer follows it
_WORDS = len(list(flatten(unflatten(Job, int))))


def build(header: int) -> Any:
    from llvmlite import ir
    from numba import cfunc

    from ..parts.lanes import Value, builder, call, constant, llvm_type
    from .vectors import Cpu

    cpu, word = Cpu(), llvm_type("int64")

    def python(name: str, *arguments: Value) -> Value:
        return Value(call(name, word, *(argument.raw for argument in arguments)))

    @cpu.part
    def begin(state: Value) -> tuple[Value, ...]:
        """Copy the job to the stack: the state is shared between threads."""
        words = python("PyBytes_AsString", state)
        job = Value(builder().ptrtoint(builder().alloca(word, _WORDS), word))
        cpu.store(job, cpu.load(words + 16, "int64", _WORDS))
        return job, cpu.load(words, "int64"), cpu.load(words + 8, "int64")

    @cpu.part
    def run(worker: Value, job: Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [word]).as_pointer()
        builder().call(builder().inttoptr(worker.raw, signature), [job.raw])

    load, store = cpu.part(lambda at: cpu.load(at, "int64")), cpu.part(cpu.store)
    as_word = cpu.part(lambda number: python("PyLong_AsLongLong", number))
    success = cpu.part(lambda: python("PyLong_FromLongLong", constant(0, "int64")))
    out_of_memory = cpu.part(lambda: python("PyErr_NoMemory"))

    def enter(state: int, arguments: int, count: int) -> Any:
        job, worker, int_type = begin(state)
        for index in range(1, count):  # the first is the stream, which a CPU does not have
            given = load(arguments + 8 * index)
            is_int = load(given + header - 8) == int_type
            store(job + 8 * (index - 1), as_word(given) if is_int else load(given + header))
        run(worker, job)
        return success() if load(job + 8 * FINISHED) else out_of_memory()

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


def bind(worker: int, job: bytes, keep: object) -> Launch:
    """A `Launch` of a one-chunk job, whose words are exact ints or NumPy arrays."""
    state = struct.pack("2q", worker, id(int)) + job
    launch: Launch = _new_function(_definition(), state, keep)  # holds `keep` as its __module__
    return launch
