"""Knowing what a rotary module's `forward` would return, so that it need not run.

`find` runs `forward` on a stand-in for the module, which notes every attribute that is read. While
those attributes and the code's globals keep their values, the tables follow from the positions:

    shortcut = find(rotary_emb, forward, angles, layer_type=None)
    take(shortcut, rotary_emb, x, position_ids)  # This returns the exact cos and sin.
    rotary_emb.inv_freq.data /= 4
    take(shortcut, rotary_emb, x, position_ids)  # This returns None, and `forward` must run.

A few positions cannot show all that unknown code may do, so only the code of transformers and
diffusers themselves is ever skipped.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch.state import PLAIN_TYPES, watched
from . import _angles, _tables
from ._functions import names_in
from ._probe import DTYPES, is_simple
from ._tables import Angles, Expected

_LIBRARIES = ("transformers", "diffusers")
_POSITION_DTYPES = (torch.int64, torch.int32, *DTYPES)
#: These describe an attribute that does not exist, and one whose changes could not be noticed.
_MISSING, _UNKNOWN = "<missing>", "<unknown>"


class _Case(NamedTuple):
    """What `forward` returns while the module is in one state."""

    #: The description of each attribute that `forward` reads.
    state: list[object]
    expected: Expected
    #: The dtype of the tables, by PyTorch's default dtype and those of x and of the positions.
    dtypes: dict[tuple[torch.dtype, torch.dtype, torch.dtype], torch.dtype]


class Shortcut(NamedTuple):
    forward: FunctionType
    angles: Angles
    #: The file, the name and the value of each global that `forward` or its helpers use.
    globals: list[tuple[ModuleType, str, object]]
    attributes: tuple[str, ...]
    #: There is a case for each dtype to which the module may be cast.
    cases: list[_Case]
    #: The axis of the positions that each axis of a table's tokens follows, or None for size 1.
    axes: tuple[int | None, ...]
    #: The type of the output, which is that of a pair, or `Tensor` for one complex table.
    packing: type


def _described(value: object, module: nn.Module) -> object:
    """Returns a value that is equal to a later description only if the attribute is unchanged."""
    if isinstance(value, Tensor):
        # An edit through `.data` leaves no trace but the values. The host would have to wait for
        # those on a GPU, and a recorded program would not read them again.
        if watched() or type(value) not in PLAIN_TYPES or not value.is_cpu:
            return _UNKNOWN
        return _UNKNOWN if value.requires_grad or value.ndim > 1 else (value.dtype, value.tolist())
    if isinstance(value, (list, tuple)) and all(map(is_simple, value)):
        return list(value)
    if isinstance(value, MethodType) and value.__self__ is module:
        return value.__func__
    return value if is_simple(value) or isinstance(value, FunctionType) else _UNKNOWN


class _StandIn:
    """Has copies of the module's attributes, as after a cast to `dtype`, and notes each read."""

    __slots__ = ("_dtype", "_module", "_read")  # So a `forward` that sets an attribute fails.

    def __init__(self, module: nn.Module, dtype: torch.dtype, read: dict[str, object]) -> None:
        self._module, self._dtype, self._read = module, dtype, read

    def __getattr__(self, name: str) -> object:
        value: Any = getattr(self._module, name, _MISSING)
        if (described := _described(value, self._module)) is _UNKNOWN:
            raise TypeError(f"a change of {name} could not be noticed")
        if callable(described):
            _globals([described])  # This refuses a user's method before it is called.
        if isinstance(value, Tensor):
            value = value.to(self._dtype if value.is_floating_point() else value.dtype, copy=True)
        self._read[name] = _described(value, self._module)
        if value is _MISSING:
            raise AttributeError(name)
        return MethodType(value.__func__, self) if type(value) is MethodType else copy.copy(value)


def _globals(functions: list[Any]) -> list[tuple[ModuleType, str, object]]:
    """Returns the globals that the functions reach, and raises if any code is not a library's."""
    found = []
    for each in functions:
        scope = each.__globals__ if isinstance(each, FunctionType) else {}
        if scope.get("__name__", "").partition(".")[0] not in _LIBRARIES or each.__closure__:
            raise TypeError(f"{each} may do more than the probe sees")
        for name in filter(scope.__contains__, dict.fromkeys(names_in(each.__code__))):
            found.append((sys.modules[scope["__name__"]], name, value := scope[name]))
            if callable(value) and not isinstance(value, type) and value not in functions:
                functions.append(value)
    return found


def _trials(angles: Angles) -> Iterator[tuple[Tensor, bool]]:
    """Yields near, far, and negative real positions, each with whether autocast is to be on."""
    near, far = (
        _angles.arranged(_angles.coordinates(angles.axis_count, limit), angles.order)
        for limit in (64, 2**30)
    )
    yield from ((near, False), (far, True), (-near / 4, False))


def _shortcut_for(
    dtype: torch.dtype,
    module: nn.Module,
    forward: FunctionType,
    angles: Angles,
    layer_type: str | None,
) -> Shortcut | None:
    """Returns a shortcut with one case, for the module as it would be after a cast to `dtype`."""
    _globals([forward])  # This refuses a user's code before it is called.
    read: dict[str, object] = {}
    count = forward.__code__.co_argcount - 1

    def run(positions: Tensor, of_x: torch.dtype) -> Any:
        given = (torch.zeros((), dtype=of_x), positions, layer_type)
        return forward(_StandIn(module, dtype, read), *(given[:count] if count > 1 else given[1:2]))

    candidates = angles.expected
    for positions, autocast in _trials(angles):
        with torch.autocast("cpu", enabled=autocast):
            tables = _tables.tables_in(output := run(positions, torch.float32))
        if (where := _tables.coordinates(angles, positions, tables)) is None:
            return None
        if tables[0].dtype.itemsize < 4:
            return None  # Autocast or a cast has changed the tables' dtype, which x should decide.
        candidates = tuple(e for e in candidates if _tables.explains(angles, e, where, tables))
    if not candidates:
        return None
    dtypes = {
        (torch.get_default_dtype(), x, of): _tables.tables_in(run(positions.to(of), x))[0].dtype
        for of in _POSITION_DTYPES
        for x in (DTYPES if count > 1 else [of])
    }
    # The sizes of the test positions' axes of tokens differ, so a size tells its axis.
    sizes = {size: k for k, size in enumerate(positions.shape) if angles.order[k] != "n"}
    axes = tuple(None if size == 1 else sizes[size] for size in tables[0].shape[:-1])
    used = _globals([forward, *filter(callable, read.values())])
    case = _Case(list(read.values()), candidates[0], dtypes)
    return Shortcut(forward, angles, used, tuple(read), [case], axes, type(output))


def find(
    module: nn.Module, forward: FunctionType, angles: Angles, layer_type: str | None
) -> Shortcut | None:
    """Returns the shortcut for one layer type, or None if `forward` always has to run."""
    if watched():
        return None
    found: list[Shortcut] = []
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        for dtype in DTYPES if list(module.buffers()) else DTYPES[:1]:
            # Whatever the model's code raises, it needs more than the stand-in has.
            with contextlib.suppress(Exception):
                found += filter(None, [_shortcut_for(dtype, module, forward, angles, layer_type)])
    return found[0]._replace(cases=[each.cases[0] for each in found]) if found else None


def take(shortcut: Shortcut, module: nn.Module, x: Tensor, positions: Tensor) -> Any:
    """Returns the module's output with exact angles, or None if `forward` has to run.

    If `forward` takes only positions, as Flux's does, they also stand for x.
    """
    angles = shortcut.angles
    if not (_tables.is_ordinary(positions) and isinstance(x, Tensor)):
        return None
    if positions.ndim != len(angles.order) or positions.device != x.device:
        return None
    if angles.axis_count > 1 and positions.shape[angles.order.index("n")] != angles.axis_count:
        return None
    state = []
    for name in shortcut.attributes:
        if (described := _described(getattr(module, name, _MISSING), module)) is _UNKNOWN:
            return None
        state.append(described)
    for file, name, value in shortcut.globals:
        if getattr(file, name, _MISSING) is not value:
            return None
    for case in shortcut.cases:
        dtype = case.dtypes.get((torch.get_default_dtype(), x.dtype, positions.dtype))
        if dtype is not None and state == case.state:
            shape = [1 if axis is None else positions.shape[axis] for axis in shortcut.axes]
            where = _tables.by_token(angles, positions, angles.axis_count)
            tables = _tables.exact(angles, case.expected, where, shape, dtype)
            return _tables.packed(shortcut.packing, tables)
    return None
