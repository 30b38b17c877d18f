"""Wraps compiled code as a built-in Python function.

Calling a built-in function takes a twentieth of the time of a call through ctypes. For example,
`function("cpu.entry")` compiles what `cpu/entry.py` builds, and returns it as a Python callable.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from . import compiler

_METH_FASTCALL, _METH_KEYWORDS = 0x80, 0x02


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _definition(module_name: str) -> _MethodDef:
    flags = _METH_FASTCALL | _METH_KEYWORDS
    definition = _MethodDef(module_name.encode(), compiler.address(module_name), flags)
    # A built-in function only borrows its definition, so the definition must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return definition


def function(module_name: str, state: object = None) -> Callable[..., object]:
    """Return a built-in function that runs the native code of a module such as "cpu.entry".

    The module's `build()` must return a function `f(state, arguments, count, names)` that follows
    CPython's vectorcall convention. `arguments` holds `count` positional arguments, and then one
    for each keyword in the tuple `names`, which is 0 if there are no keywords.
    """
    made: Callable[..., object] = _new_function(_definition(module_name), state, None)
    return made
