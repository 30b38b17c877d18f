"""The C structures that native code reads arrays from, and checks that they are as declared."""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from .program import Kind, Reader


class NumPyArray(ctypes.Structure):
    """The start of `PyArrayObject`."""

    _fields_ = (
        ("header", ctypes.c_char * object.__basicsize__),
        ("data", ctypes.c_void_p),
        ("rank", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("base", ctypes.c_void_p),
        ("dtype", ctypes.c_void_p),
    )


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),  # These count elements, not bytes.
        ("byte_offset", ctypes.c_uint64),
    )


class _ExchangeApi(ctypes.Structure):
    """DLPack's table of C functions for one library."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("previous", ctypes.c_void_p),
        ("allocator", ctypes.c_void_p),
        ("managed_from_object", ctypes.c_void_p),
        ("managed_to_object", ctypes.c_void_p),
        ("from_object", ctypes.c_void_p),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def numpy_reader() -> Reader | None:
    """Returns the reader for NumPy arrays, after checking `NumPyArray` against a real array.

    It returns None if this NumPy, or this Python's object header, is laid out in another way.
    """
    probe = np.empty((3, 5, 7), np.float32)[1:, ::2]
    if np.ndarray.__basicsize__ < ctypes.sizeof(NumPyArray):
        return None
    seen = NumPyArray.from_address(id(probe))
    # The pointers are followed only once the fields on both sides of them have proved right.
    known = (probe.ctypes.data, probe.ndim, id(probe.base), id(probe.dtype))
    if (seen.data, seen.rank, seen.base, seen.dtype) != known:
        return None
    same = (*seen.shape[:3], *seen.strides[:3]) == probe.shape + probe.strides
    return Reader(Kind.NUMPY) if same else None


# The cache keeps each reader alive while native code on another thread borrows it.
@functools.cache
def dlpack_reader(array_type: type) -> Reader | None:
    """Returns a reader if the type offers version 1 of DLPack's C exchange API, and else None."""
    capsule = getattr(array_type, "__dlpack_c_exchange_api__", None)
    try:
        api = _ExchangeApi.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))
    except ValueError:
        return None
    return Reader(Kind.DLPACK, api.from_object) if api.major == 1 and api.from_object else None
