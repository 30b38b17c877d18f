"""Wrapping an apply function where it lives, so that it rotates with fastpe in patched layers only.

The wrapper runs the function's own code, unless a patched layer is running in this thread, the
function's helpers are still those that the probe saw, and the probe has checked such a call.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from .._torch.state import PLAIN_TYPES
from . import _forms, _redirect
from ._functions import Nested, names_in
from ._probe import Findings, is_simple, probe


class _Running(threading.local):
    def __init__(self) -> None:
        #: Whether this thread is inside a call of a patched layer.
        self.patched_layer = False


RUNNING = _Running()


def _are_alike(tensors: Sequence[Any], device: torch.device) -> bool:
    """Returns whether they are ordinary tensors on this device, of one dtype and rank."""
    for each in tensors:
        if not isinstance(each, Tensor) or each.is_nested or each.device != device:
            return False
        # A subclass may give its own meaning to the operations that our kernel would skip.
        if not (torch.compiler.is_compiling() or type(each) in PLAIN_TYPES):
            return False
    return tensors[0].dtype == tensors[-1].dtype and tensors[0].ndim == tensors[-1].ndim


class _Wrapper:
    """What a wrapped function calls, with the present values of its helpers and its arguments."""

    def __init__(self, own: FunctionType, helpers: tuple[object, ...], findings: Findings) -> None:
        self.own, self.helpers, self.findings = own, helpers, findings

    def __call__(self, helpers: tuple[object, ...], /, *args: Any, **kwargs: Any) -> Any:
        if RUNNING.patched_layer and not kwargs and helpers == self.helpers:
            found = self._fused(args)
            if found is not None:
                return found[0] if len(found) == 1 else tuple(found)
        return self.own(*args, **kwargs)

    def _fused(self, args: tuple[Any, ...]) -> Sequence[Tensor] | None:
        """Rotates with fastpe's kernel, or returns None if the probe did not check this call."""
        count, table_count, arguments, places, calls = self.findings
        inputs, options = list(args[:count]), [args[place] for place in places]
        packing, tables = _forms.unpacked(args[count : count + table_count])
        if len(args) != arguments or len(tables) != 2 or not isinstance(x := inputs[0], Tensor):
            return None
        if not (_are_alike(inputs, x.device) and _are_alike(tables, x.device)):
            return None
        if not all(map(is_simple, options)):
            return None
        checked = calls.get((packing, x.ndim, tables[0].ndim, *options))
        if checked is None or (dtype := checked.dtypes.get((x.dtype, tables[0].dtype))) is None:
            return None
        if dtype != x.dtype:
            # The model's own function widens its result, and the key-value cache has that dtype.
            inputs = [each.to(dtype) for each in inputs]
        return _forms.rotate(checked.form, inputs, tables, _forms.fused)


def _helpers(code: CodeType, scope: dict[str, Any]) -> dict[str, object]:
    """Returns the global functions and settings that the code uses, directly or through others."""
    found: dict[str, object] = {}
    codes = [code]
    for each in codes:
        for name in names_in(each):
            if name in scope and name not in found:
                if callable(value := scope[name]) or is_simple(value):
                    found[name] = value
                if isinstance(value, FunctionType) and value.__globals__ is scope:
                    codes.append(value.__code__)
    return found


@functools.lru_cache(maxsize=256)
def _probed(function: FunctionType | Nested, code: CodeType, *helpers: object) -> _Wrapper:
    """Returns a wrapper around the function's own code, which is probed with these helpers."""
    own = _redirect.with_code(function, code)
    found = probe(own)
    # A helper with a closure is somebody's wrapper, which must run, and may change what it does.
    if any(isinstance(each, FunctionType) and each.__closure__ for each in helpers):
        found.calls.clear()
    return _Wrapper(own, helpers, found)


def _wrapper_for(function: FunctionType | Nested) -> _Wrapper:
    code, scope = _redirect.code_and_scope(function)
    present: _Wrapper | None = _redirect.wrapper_of(function)
    code = present.own.__code__ if present else code
    helpers = tuple(_helpers(code, scope).values())
    return present if present and present.helpers == helpers else _probed(function, code, *helpers)


def findings(function: FunctionType | Nested) -> Findings:
    """Returns what the probe finds out about the function as it is now, without changing it."""
    return _wrapper_for(function).findings


def wrap(function: FunctionType | Nested) -> None:
    """Makes the function call a wrapper, unless it already does or is no rotation."""
    wrapper = _wrapper_for(function)
    if wrapper is not _redirect.wrapper_of(function) and wrapper.findings.calls:
        own = wrapper.own
        _redirect.redirect(function, wrapper, _helpers(own.__code__, own.__globals__))
