"""Marking the modules of one model as patched, without changing their classes or any other model.

A patched module has a `Mark` among its attributes, and its class's `forward` calls a wrapper that
looks for one. Only the innermost `forward` is wrapped, so hooks and decorators still run, and so
does the patch when one of them calls `forward` again, as activation checkpointing does.
"""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

import torch
from torch import nn

from .._torch import redirect
from .._torch.state import FLOATS, attribute
from . import _angles, _functions, _norms, _shortcut, _tables, _wrapping
from ._reads import Memo
from ._tables import Angles

_MARK = "_fastpe"


class _Method(redirect.Wrapper):
    """What a wrapped method calls, for modules with a mark and without one."""

    def __call__(self, _globals: tuple[()], /, *args: Any, **kwargs: Any) -> Any:
        if not args or (mark := attribute(args[0], _MARK)) is None:
            return self.own(*args, **kwargs)
        if mark.wrapper is self and mark.is_norm:
            output = None if kwargs or len(args) != 2 else _norms.take(mark.memo, *args)
            return self.own(*args, **kwargs) if output is None else output
        if mark.wrapper is self and mark.angles:
            return self._tables(mark, args, kwargs)
        before = _wrapping.RUNNING.patched_layer
        try:
            _wrapping.RUNNING.patched_layer = True
            return self.own(*args, **kwargs)
        finally:
            _wrapping.RUNNING.patched_layer = before

    def _tables(self, mark: Mark, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a rotary module, whose arguments are those that `takes_positions` allows."""
        module, x, positions = args[0], args[1], args[:3][-1]
        layer_type = args[3] if self.own.__code__.co_argcount == 4 else None
        if (angles := mark.angles.get(layer_type)) is None:
            return self.own(*args, **kwargs)
        call = layer_type, module, x, positions
        if not kwargs and (output := _shortcut.take(mark.memo, angles, *call)) is not None:
            return output
        return _tables.checked(angles, module, layer_type, positions, self.own(*args, **kwargs))


class Mark:
    """Says what is patched in a module. Its functions stay wrapped for as long as this lives.

    Pickled models hold the arguments: the module's class and its processor's, the angles of each
    layer type if it is a rotary module, and whether it is a norm.
    """

    def __init__(self, classes: tuple[type, ...], angles: dict[str | None, Angles], is_norm: bool):
        self.classes, self.is_norm, self.wrapper = classes, is_norm, None
        # Since a module was pickled, somebody may have replaced its class's `forward`.
        self.angles = angles if _angles.takes_positions(classes[0]) else {}
        if forward := _functions.innermost_forward(classes[0]):
            self.wrapper = self.wrap(forward)
            self.memo = Memo(self.wrapper.own, ("",) if is_norm else _shortcut.LIBRARIES)
        for method in _functions.rotating_methods(classes[0]):
            self.wrap(method)
        for used in _functions.used_by(*classes).values():
            for function in _functions.innermost(used):
                _wrapping.wrap(function, self)
                if host := vars(function).get("host"):
                    _functions.embed(function, self.wrap(host).own)

    def wrap(self, method: FunctionType) -> Any:
        wrapper = redirect.wrapper_of(method) or _Method(redirect.own(method))
        redirect.redirect(method, wrapper, self)
        return wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, (self.classes, self.angles, self.is_norm)

    def __deepcopy__(self, _memo: object) -> Mark:
        return self


def put(module: nn.Module, mark: Mark) -> None:
    vars(module)[_MARK] = mark
    if isinstance(own := getattr(vars(module).get("forward"), "__func__", None), FunctionType):
        mark.wrap(own)  # This is a method that only this module has.
    if not mark.is_norm:
        words = filter(None, [type(module).extra_repr(module), "patched by fastpe"])
        vars(module)["extra_repr"] = functools.partial(str, ", ".join(words))
    # A compiler cannot probe. It can skip a `forward` that reads no tensor, such as Flux's.
    if None in mark.angles and not list(module.buffers()):
        for dtype in (torch.int64, torch.int32, *FLOATS):
            _shortcut.find(mark.memo, mark.angles[None], module, None, dtype, dtype)


def remove(module: nn.Module) -> None:
    if vars(module).pop(_MARK, None):
        vars(module).pop("extra_repr", None)
