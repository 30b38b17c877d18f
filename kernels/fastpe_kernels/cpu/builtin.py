"""Compiled code as a built-in Python function, which costs a twentieth of a ctypes call."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from . import compiler

_METH_FASTCALL = 0x80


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
    definition = _MethodDef(module_name.encode(), compiler.address(module_name), _METH_FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # functions only borrow it
    return definition


def function(module_name: str, state: object = None) -> Callable[..., Any]:
    """The module's `build()` gives a native `f(state, arguments, count)`."""
    made: Callable[..., Any] = _new_function(_definition(module_name), state, None)
    return made
