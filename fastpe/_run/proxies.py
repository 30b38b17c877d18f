"""Which arguments can be replayed, and the proxies that replace them while a call is recorded."""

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
_judged: set[type] = {type(None)}
_numbers = itertools.count()
_tags: dict[tuple[str, int | None], int] = {}


def _words(array: Array) -> tuple[Layout, tuple[int, ...]]:
    library = registry.library_of(array)
    layout = library.layout(array)
    return layout, (library.address(array), *layout.shape, *layout.strides)


def _describe(array: Array) -> bytes | None:
    if not registry.library_of(array).is_ready(array):
        return None
    layout, words = _words(array)
    tag = _tags.setdefault((layout.dtype, layout.device), next(_numbers))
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
    """Whether its type has only now become one that can be read."""
    if type(value) in _judged or type(value) in READERS:
        return False
    if (reader := _reader_for(value)) is not None:
        READERS[type(value)] = reader
    _judged.add(type(value))
    return reader is not None


def is_array(value: object) -> bool:
    reader = READERS.get(type(value))
    return reader is not None and reader.kind in (Kind.NUMPY, Kind.DLPACK, Kind.DESCRIBED)


def distrust(arguments: tuple[object, ...]) -> None:
    """Native code misread one of these, so from now on their libraries are asked instead."""
    READERS.update({type(each): _DESCRIBED for each in arguments if is_array(each)})
    memo.forget()


def _traced(layout: Layout, sizes: list[Traced]) -> Layout:
    rank = len(layout.shape)
    return layout._replace(shape=tuple(sizes[:rank]), strides=tuple(sizes[rank:]))  # type: ignore[arg-type]


def proxy(tape: Tape, value: Array) -> object:
    """An argument as the next inputs of a tape, in the order that native code reads them."""
    reader = READERS.get(type(value))
    if reader is None or reader.kind is Kind.CONSTANT:
        return value
    nodes: list[Node]
    if reader.kind is Kind.INTEGER:
        nodes = [Traced(tape, int(value))]
    elif reader.kind is Kind.REAL:
        nodes = [TracedReal(tape, float(value))]
    else:
        operand, (layout, words) = ArrayProxy(tape, value), _words(value)
        address, *sizes = (Traced(tape, word) for word in words)
        operand.library, operand.layout = registry.library_of(value), _traced(layout, sizes)
        operand.address = address  # type: ignore[assignment]
        nodes = [operand, address, *sizes]
    tape.inputs += nodes
    return nodes[0]


def plain_proxy(tape: Tape, array: Array) -> ArrayProxy:
    """A proxy whose address and sizes are plain ints, for a call that leaves no recording."""
    made, library = ArrayProxy(tape, array), registry.library_of(array)
    made.library, made.layout, made.address = library, library.layout(array), library.address(array)
    return made


def untraced(tape: Tape, asked: Request | Pair) -> Request | Pair:
    """The same with a `plain_proxy` for each array."""
    if isinstance(asked, Pair):
        return Pair(*(untraced(tape, each) for each in asked))  # type: ignore[arg-type]
    return asked.having(**{field: plain_proxy(tape, each) for field, each in asked.given()})


def input_names(name: str, value: Array) -> list[str]:
    """What to call the inputs that `proxy` makes of an argument, when a recording is printed."""
    if not is_array(value):
        reader = READERS.get(type(value))
        return [name] if reader is not None and reader.kind is not Kind.CONSTANT else []
    sizes = [f"{name}.{of}[{k}]" for of in ("shape", "strides") for k in range(len(value.shape))]
    return [name, f"{name}.address", *sizes]


def locate(tape: Tape, made: TracedObject) -> tuple[int, Layout]:
    """The address and layout of an array that a step on the tape has made."""
    admit(made.value)
    layout, words = _words(made.value)
    address, *sizes = tape.read(made, words)
    return address, _traced(layout, sizes)


def address_of(tape: Tape, made: TracedObject) -> int:
    admit(made.value)
    if READERS[type(made.value)].kind is Kind.DESCRIBED:  # which would work out its layout too
        address: int = tape.ask(registry.library_of(made.value).address, made)
        return address
    return locate(tape, made)[0]
