"""Wrapping a rotary module's `forward`, so that it returns exact tables in patched models only.

Only the innermost `forward` is wrapped, so hooks and decorators still run. Among those is the one
with which transformers updates the frequencies of a scaling that follows the input's length.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any

from torch import nn

from . import _angles, _redirect, _shortcut, _tables
from ._tables import Angles


class _Wrapper:
    """What a wrapped `forward` calls. Its arguments are those that `takes_positions` allows."""

    def __init__(self, own: FunctionType) -> None:
        self.own, self.takes_layer_type = own, own.__code__.co_argcount == 4

    def __call__(self, _globals: tuple[()], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        layer_type = args[2] if self.takes_layer_type else None
        angles = getattr(module, "_fastpe_angles", {}).get(layer_type)
        if angles is None:
            return self.own(module, *args, **kwargs)
        x, positions = args[0], args[:2][-1]
        shortcut = module._fastpe_shortcuts[layer_type]
        if shortcut is not None and shortcut.forward is self.own and not kwargs:
            output = _shortcut.take(shortcut, module, x, positions)
            if output is not None:
                return output
        output = self.own(module, *args, **kwargs)
        return _tables.checked(angles, module, layer_type, positions, output)


def wrap(module: nn.Module, angles: dict[str | None, Angles]) -> None:
    """Gives the module exact angles, which are listed by layer type."""
    forward = _angles.innermost_forward(module)
    if forward is None or not _angles.takes_positions(module):
        return  # Since this module was pickled, somebody has replaced its class's `forward`.
    if (wrapper := _redirect.wrapper_of(forward)) is None:
        wrapper = _Wrapper(_redirect.with_code(forward, forward.__code__))
        _redirect.redirect(forward, wrapper, ())
    shortcuts = {k: _shortcut.find(module, wrapper.own, each, k) for k, each in angles.items()}
    vars(module).update(_fastpe_shortcuts=shortcuts, _fastpe_angles=angles)
