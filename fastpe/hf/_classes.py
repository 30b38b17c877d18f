"""Marking the modules of one model as patched, without changing any other model in the process.

A patched module is moved to a subclass that has none of the model's code. It only notes that it is
running, for the wrapped apply functions to see, and says in `print(model)` that it is patched:

    mark(layer)  # Its class is now our subclass of `LlamaAttention`.
    unmark(layer)  # It is as it was.

Hooks could do the same, but torch.compile does not notice a module's first hook, and would run a
patched model with the graph of a plain one. It does notice the class.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from .. import _stored
from . import _angles, _forward, _functions, _wrapping
from ._tables import Angles


def _blank(base: type, _rotary: bool = False) -> nn.Module:
    """Returns an empty instance of our subclass of `base`, for pickle to fill.

    Pickle cannot import a subclass that was made at run time, so it calls this function instead.
    Pickles refer to it by name, so it must not be renamed or moved.
    """
    made: nn.Module = object.__new__(_subclass(base))
    return made


@functools.cache
def _subclass(base: Any) -> type:
    class Patched(base):
        _fastpe_base, _fastpe_active = base, True

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            before = _wrapping.RUNNING.patched_layer
            try:
                _wrapping.RUNNING.patched_layer = self._fastpe_active
                return super().__call__(*args, **kwargs)
            finally:
                _wrapping.RUNNING.patched_layer = before

        def extra_repr(self) -> str:
            ours = "patched by fastpe" if self._fastpe_active else ""
            return ", ".join(filter(None, [super().extra_repr(), ours]))

        def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
            state: Any = self.__getstate__()
            # Shortcuts hold for this process's code, so they are found anew on loading.
            return _blank, (base,), {k: v for k, v in state.items() if k != "_fastpe_shortcuts"}

        def __setstate__(self, state: dict[str, Any]) -> None:
            super().__setstate__(state)
            _restore(self)

    # transformers and PEFT find layers by the name of their class.
    for name in ("__name__", "__qualname__", "__module__"):
        setattr(Patched, name, getattr(base, name))
    return Patched


def _restore(module: Any) -> None:
    """Makes an unpickled module work in a process in which nothing has been patched yet."""
    wrap_functions(module)
    stored = _stored.rotaries_of(module).items()
    found = {kind: _angles.matching(module, rotary, kind) for kind, rotary in stored}
    angles = {kind: each for kind, each in found.items() if each}
    if angles := vars(module).pop("_fastpe_angles", angles):
        _forward.wrap(module, angles)


def wrap_functions(module: nn.Module) -> None:
    for used in _functions.used_by(*_functions.classes_of(module)).values():
        for function in _functions.innermost(used):
            _wrapping.wrap(function)


def mark(module: nn.Module, angles: dict[str | None, Angles] | None = None) -> None:
    """Patches an attention layer or, with the angles of each layer type, a rotary module."""
    cls: type = type(module)
    if not hasattr(cls, "_fastpe_base"):
        module.__class__ = _subclass(cls)
    vars(module).pop("_fastpe_active", None)
    if angles:
        _forward.wrap(module, angles)


def unmark(module: nn.Module) -> None:
    for name in ("_fastpe_angles", "_fastpe_shortcuts"):
        vars(module).pop(name, None)
    if base := vars(type(module)).get("_fastpe_base"):
        module.__class__ = base
        vars(module).pop("_fastpe_active", None)
    elif hasattr(type(module), "_fastpe_base"):
        # Another library, such as FSDP, has subclassed our subclass, so ours must stay.
        vars(module)["_fastpe_active"] = False
