"""Lets native code call CPython's C API, and read and write words of memory.

A Python object is represented by its address, as an int. Objects are handled only through the API's
functions, so nothing here depends on how CPython lays them out.
"""

from __future__ import annotations

import inspect

from llvmlite import ir

from ..dsl.machine import Part
from ..dsl.values import Value, builder, call, llvm_type
from . import vectors
from .routines import routine

cpu = vectors.Cpu()


def _api(name: str, parameters: str = "", result: str | None = "int64") -> Part:
    """Return a part that calls the C function `name`. `parameters` is a space-separated list."""

    def function(*arguments: Value) -> Value | None:
        returns = llvm_type(result) if result else ir.VoidType()
        raw = call(name, returns, *(each.raw for each in arguments))
        return Value(raw) if result else None

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    named = [inspect.Parameter(each, kind) for each in parameters.split()]
    function.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    return cpu.part(function)


def stack(words: int) -> Part:
    return cpu.part(lambda: vectors.stack(words))


def loader(dtype: str) -> Part:
    return cpu.part(lambda address: cpu.read(address, dtype, "int64"))


#: `get(words, k)` and `put(words, k, value)` index an array of int64.
get = cpu.part(lambda words, k: cpu.load(words + k * 8, "int64"))
put = cpu.part(lambda words, k, value: cpu.store(words + k * 8, value.to("int64")))


@cpu.part
def none() -> Value:
    module, word = builder().module, llvm_type("int64")
    found = module.globals.get("_Py_NoneStruct") or ir.GlobalVariable(
        module, word, "_Py_NoneStruct"
    )
    return Value(builder().ptrtoint(found, word))


retain = _api("Py_IncRef", "object", None)
release = _api("Py_DecRef", "object", None)
type_of = _api("PyObject_Type", "object")
vectorcall = _api("PyObject_Vectorcall", "function arguments count names")

failed = _api("PyErr_Occurred")
clear_error = _api("PyErr_Clear", "", None)
out_of_memory = _api("PyErr_NoMemory")

new_int = _api("PyLong_FromLongLong", "value")
int_value = _api("PyLong_AsLongLong", "object")
int_value_or_overflow = _api("PyLong_AsLongLongAndOverflow", "object overflow")
new_float = _api("PyFloat_FromDouble", "value")
float_value = _api("PyFloat_AsDouble", "object", "float64")
new_bytes = _api("PyBytes_FromStringAndSize", "content size")
bytes_content = _api("PyBytes_AsString", "object")
new_tuple = _api("PyTuple_New", "size")
tuple_size = _api("PyTuple_Size", "tuple")
bytes_size = _api("PyBytes_Size", "bytes")
tuple_item = _api("PyTuple_GetItem", "tuple index")
give_to_tuple = _api("PyTuple_SetItem", "tuple index item", "int32")
dict_item = _api("PyDict_GetItem", "dict key")

release_gil = _api("PyEval_SaveThread")
take_gil = _api("PyEval_RestoreThread", "thread", None)
start_thread = _api("PyThread_start_new_thread", "function argument", "int32")
new_lock = _api("PyThread_allocate_lock")
lock = _api("PyThread_acquire_lock", "lock wait", "int32")
unlock = _api("PyThread_release_lock", "lock", None)


@routine
def tuple_of(objects: int, count: int) -> int:
    """Return a new tuple of the `count` objects in an array, or 0 with an exception set."""
    result: int = new_tuple(count)
    for k in range(count if result else 0):
        retain(get(objects, k))
        give_to_tuple(result, k, get(objects, k))
    return result
