"""Patching one model without changing any other model in the process.

An attention layer finds `apply_rotary_pos_emb` among the globals of its Python module, which all
models of that family share. Replacing the global would patch them all. Instead, each patched layer
is moved to a subclass, whose methods are copies of the model's own with different globals:

    move(layer, subclass(LlamaAttention, rotary=False))  # It now calls our apply function.
    move(layer, LlamaAttention)                          # It is as it was.

A rotary module is moved to a subclass too, whose `forward` returns proxies for cos and sin.
"""

from __future__ import annotations

import functools
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from . import _apply, _functions
from ._proxies import RotaryCall, proxies_for


def _rebound(function: FunctionType) -> FunctionType:
    """Returns a copy of the function that finds our apply functions among its globals.

    A decorated function is copied at each level, down to the function that the decorators wrap. If
    no level calls an apply function, the function itself is returned.
    """
    wrapped = getattr(function, "__wrapped__", None)
    inner = _rebound(wrapped) if isinstance(wrapped, FunctionType) else wrapped
    ours = {n: _apply.in_place_of(n, each) for n, each in _functions.used_in(function).items()}
    if inner is wrapped and not ours:
        return function
    scope = function.__globals__
    if ours:
        # Given a `__name__`, torch.compile would look up the globals in the module of that name,
        # and find the model's own apply function there.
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
    """Returns proxies for cos and sin, or the real tensors if the probe did not check this call."""
    arguments = (position_ids,) if layer_type is None else (position_ids, layer_type)
    # The attribute maps each layer type to its `Replacements`. Released pickles fix its name.
    replacements = self._fastpe_ways.get(layer_type)
    found = None
    if replacements is not None and position_ids is not None:
        found = proxies_for(RotaryCall(self, replacements, x, *arguments), position_ids)
    return self._fastpe_forward(x, *arguments) if found is None else found


def _blank(base: type, rotary: bool) -> nn.Module:
    """Returns an empty instance of our subclass of `base`, for pickle to fill.

    Pickle cannot import a subclass that was made at run time, so it calls this function instead.
    Released pickles refer to it by name, so it must not be renamed or moved.
    """
    made: nn.Module = object.__new__(subclass(base, rotary))
    return made


def subclass(base: type, rotary: bool) -> type:
    """Returns our subclass of a rotary module's class or, without `rotary`, an attention layer's.

    The subclass has the name of `base`, because transformers and PEFT find layers by class name.
    """
    # The apply functions are part of the cache's key. Another library may have replaced them since
    # an earlier patch, and the subclass must use the ones that the probe has just checked.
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
    """Changes the class of one module in place."""
    module.__class__ = cls
    # accelerate's hook calls a bound `forward` that it saved, which is still the old class's.
    if isinstance(vars(module).get("_old_forward"), MethodType):
        vars(module)["_old_forward"] = MethodType(cls.forward, module)  # type: ignore[attr-defined]
