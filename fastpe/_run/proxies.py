"""Decides which arguments can be replayed, and makes the proxies that replace them on a tape.

A recording must serve later calls with other sizes and addresses, so it cannot be made from the
arguments themselves. While a call is recorded, `proxy` replaces each number and array by a traced
value, which becomes an input of the tape:

    x=np.zeros((4, 8))  # an `ArrayProxy`, with a traced address, two sizes and two strides
    offset=3            # a `Traced` int
    scale=0.5           # a `TracedReal`
    encoding="whisper"  # unchanged: a constant is part of the key that recordings are kept under

At a replay, native code reads the same inputs from the new arguments, in the same order. `READERS`
tells it how to read each type.
"""

from __future__ import annotations

import itertools
import struct
import sys

import numpy as np

from fastpe_kernels import memo
from fastpe_kernels.replay.program import Kind, Reader
from fastpe_kernels.replay.tape import Node, Tape, Traced, TracedObject, TracedReal

from .._arrays import registry
from .._arrays.base import ArrayProxy
from .._arrays.numpy import NUMPY
from .._call.names import Array
from .._call.request import Layout, Operation, Pair, Request
from .._spec import Spec

_CONSTANTS = (bool, np.bool_, str, range, type, np.dtype, Spec, Operation)

#: How native code reads each type. An argument of any other type cannot be replayed.
READERS: dict[type, Reader] = {}
CONSTANT = Reader(Kind.CONSTANT)
#: The types that `admit` has already looked at, whether or not they can be read.
_examined_types: set[type] = {type(None)}
_tag_numbers = itertools.count()
#: A number for each pair of a dtype and a device, by which native code tells such pairs apart.
_tags: dict[tuple[str, int | None], int] = {}


def _layout_and_words(array: Array) -> tuple[Layout, tuple[int, ...]]:
    """Returns an array's layout, and the ints that a tape takes of it: address, sizes, strides."""
    library = registry.library_of(array)
    layout = library.layout(array)
    return layout, (library.address(array), *layout.shape, *layout.strides)


def _describe(array: Array) -> bytes | None:
    """Packs an array's tag, rank, address, sizes and strides for native code.

    Native code calls this for arrays that it cannot read itself. The result is None if the kernels
    cannot use the array as it is.
    """
    if not registry.library_of(array).is_ready(array):
        return None
    layout, words = _layout_and_words(array)
    tag = _tags.setdefault((layout.dtype, layout.device), next(_tag_numbers))
    return struct.pack(f"{2 + len(words)}q", tag, len(layout.shape), *words)


_DESCRIBED = Reader(Kind.DESCRIBED, describe=_describe)


def _reader_for(value: object) -> Reader | None:
    if isinstance(value, (*_CONSTANTS, getattr(sys.modules.get("torch"), "dtype", ()))):
        return CONSTANT if type(value).__hash__ is not None else None
    if isinstance(value, (int, np.integer)) and hasattr(value, "__index__"):
        return Reader(Kind.INTEGER)
    if isinstance(value, (float, np.floating)):
        return Reader(Kind.REAL)
    library = registry.find(value)
    if library is None or (library is NUMPY and type(value) is not np.ndarray):
        return None
    return library.native_reader(type(value)) or _DESCRIBED


def admit(value: object) -> bool:
    """Adds a reader for the value's type to `READERS`, if the type is new and can be read.

    Returns whether a reader was added, in which case the call is worth trying again.
    """
    if type(value) in _examined_types or type(value) in READERS:
        return False
    if (reader := _reader_for(value)) is not None:
        READERS[type(value)] = reader
    _examined_types.add(type(value))
    return reader is not None


def is_array(value: object) -> bool:
    reader = READERS.get(type(value))
    return reader is not None and reader.kind in (Kind.NUMPY, Kind.DLPACK, Kind.DESCRIBED)


def distrust(arguments: tuple[object, ...]) -> None:
    """Stops native code from reading these arguments' array types itself, after it misread one.

    From now on their adapters describe such arrays, and all recordings so far are dropped.
    """
    READERS.update({type(each): _DESCRIBED for each in arguments if is_array(each)})
    memo.forget()


def _traced(layout: Layout, sizes: list[Traced]) -> Layout:
    rank = len(layout.shape)
    return layout._replace(shape=tuple(sizes[:rank]), strides=tuple(sizes[rank:]))  # type: ignore[arg-type]


def proxy(tape: Tape, value: Array) -> object:
    """Returns the proxy for an argument, or the argument itself if it is a constant.

    The proxy's nodes become the tape's next inputs, in the order that native code reads them.
    """
    reader = READERS.get(type(value))
    if reader is None or reader.kind is Kind.CONSTANT:
        return value
    nodes: list[Node]
    if reader.kind is Kind.INTEGER:
        nodes = [Traced(tape, int(value))]
    elif reader.kind is Kind.REAL:
        nodes = [TracedReal(tape, float(value))]
    else:
        array, (layout, words) = ArrayProxy(tape, value), _layout_and_words(value)
        address, *sizes = (Traced(tape, word) for word in words)
        array.library, array.layout = registry.library_of(value), _traced(layout, sizes)
        array.address = address  # type: ignore[assignment]
        nodes = [array, address, *sizes]
    tape.inputs += nodes
    return nodes[0]


def plain_proxy(tape: Tape, array: Array) -> ArrayProxy:
    """Returns a proxy with plain ints as its address and sizes, for a call that is not recorded."""
    made, library = ArrayProxy(tape, array), registry.library_of(array)
    made.library, made.layout, made.address = library, library.layout(array), library.address(array)
    return made


def untraced(tape: Tape, asked: Request | Pair) -> Request | Pair:
    """Returns the request, or the pair of them, with a `plain_proxy` in place of each array."""
    if isinstance(asked, Pair):
        return Pair(*(untraced(tape, each) for each in asked))  # type: ignore[arg-type]
    return asked.having(**{field: plain_proxy(tape, each) for field, each in asked.given()})


def input_names(name: str, value: Array) -> list[str]:
    """Returns names for the inputs that `proxy` makes of an argument, to print a recording with."""
    if not is_array(value):
        reader = READERS.get(type(value))
        return [name] if reader is not None and reader.kind is not Kind.CONSTANT else []
    sizes = [f"{name}.{of}[{k}]" for of in ("shape", "strides") for k in range(len(value.shape))]
    return [name, f"{name}.address", *sizes]


def locate(tape: Tape, made: TracedObject) -> tuple[int, Layout]:
    """Returns the traced address and layout of an array that a step on the tape has made."""
    admit(made.value)
    layout, words = _layout_and_words(made.value)
    address, *sizes = tape.read(made, words)
    return address, _traced(layout, sizes)


def address_of(tape: Tape, made: TracedObject) -> int:
    admit(made.value)
    # Ask the adapter for the address alone, since `locate` would have it work out the layout too.
    if READERS[type(made.value)].kind is Kind.DESCRIBED:
        address: int = tape.ask(registry.library_of(made.value).address, made)
        return address
    return locate(tape, made)[0]
