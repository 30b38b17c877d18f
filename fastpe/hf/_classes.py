"""Subclasses that single instances are moved to, so that no other model in the process changes."""

from __future__ import annotations

import functools
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from . import _apply, _functions
from ._proxies import RotaryCall, proxies_for


def _rebound(function: FunctionType) -> FunctionType:
    """A copy that finds our apply functions among its globals, under any decorators."""
    wrapped = getattr(function, "__wrapped__", None)
    inner = _rebound(wrapped) if isinstance(wrapped, FunctionType) else wrapped
    ours = {n: _apply.in_place_of(n, each) for n, each in _functions.used_in(function).items()}
    if inner is wrapped and not ours:
        return function
    scope = function.__globals__
    if ours:  # with a `__name__`, torch.compile would look the globals up in that module
        scope = {name: each for name, each in scope.items() if name != "__name__"} | ours
    cells = tuple(
        CellType(inner) if wrapped is not None and cell.cell_contents is wrapped else cell
        for cell in function.__closure__ or ()
    )
    # torch.compile keeps its cache on the code, which must therefore not be shared.
    copy = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    vars(copy).pop("__wrapped__")
    vars(copy).update({"__wrapped__": inner} if wrapped else {})
    return copy


def _rotary_forward(
    self: Any, x: Tensor, position_ids: Tensor | None = None, layer_type: str | None = None
) -> Any:
    arguments = (position_ids,) if layer_type is None else (position_ids, layer_type)
    replacements = self._fastpe_ways.get(layer_type)
    found = None
    if replacements is not None and position_ids is not None:
        found = proxies_for(RotaryCall(self, replacements, x, *arguments), position_ids)
    return self._fastpe_forward(x, *arguments) if found is None else found


def _blank(base: type, rotary: bool) -> nn.Module:
    """Pickled models name this function."""
    made: nn.Module = object.__new__(subclass(base, rotary))
    return made


def subclass(base: type, rotary: bool) -> type:
    """It keeps the name, by which transformers and PEFT find layers."""
    # Another library may have replaced the functions since, and they are what the probe has seen.
    return _subclass(base, rotary, *_functions.used_by(base).values())


@functools.cache
def _subclass(base: Any, rotary: bool, *_applied: object) -> type:
    if rotary:
        own = {"forward": _rotary_forward, "_fastpe_forward": base.forward}
    else:
        methods = _functions.methods(base)
        own = {name: new for name, old in methods.items() if (new := _rebound(old)) is not old}

    def reduce(self: nn.Module, _protocol: int) -> tuple[object, ...]:
        return _blank, (base, rotary), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(
        base.__name__, (base,), own | names | {"_fastpe_base": base, "__reduce_ex__": reduce}
    )


def move(module: nn.Module, cls: type) -> None:
    module.__class__ = cls
    if isinstance(vars(module).get("_old_forward"), MethodType):  # what accelerate's hook calls
        vars(module)["_old_forward"] = MethodType(cls.forward, module)  # type: ignore[attr-defined]
