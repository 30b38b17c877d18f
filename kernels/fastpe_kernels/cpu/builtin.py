"""Compiled code as a built-in Python function, which costs a twentieth of a ctypes call."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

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
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # functions only borrow it
    return definition


def function(module_name: str, state: object = None) -> Callable[..., Any]:
    """The module's `build()` gives a native `f(state, arguments, count, names)`.

    That is CPython's vectorcall convention: `count` arguments by position, and then one for each
    keyword in the tuple `names`, which is 0 if there are none.
    """
    made: Callable[..., Any] = _new_function(_definition(module_name), state, None)
    return made
