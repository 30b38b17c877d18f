"""Wrapping an apply function where it lives, so that it rotates with fastpe in patched layers only.

The wrapper runs the function's own code, unless a patched layer is running in this thread, the
function's helpers are still those that the probe saw, and the probe has checked such a call.
Under torch.compile it also runs that code, except for complex tables, which Inductor cannot fuse.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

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


class _Described(NamedTuple):
    """The properties of a tensor that decide how it is rotated.

    `_Wrapper` collects them in a plain tuple at each call, because that is quicker to build.
    """

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device


def _is_transposed(x: _Described) -> bool:
    """Returns whether `(B, H, S, D)` lies in memory as `(B, S, H, D)`, with several tokens."""
    return len(x.shape) == 4 and x.shape[2] > 1 and 0 < x.strides[1] <= x.strides[2]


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
        """Rotates with fastpe's kernel, or returns None if the probe did not check this call.

        Between two calls, a model's weights push this code out of the processor's caches, and each
        line then costs several times as much. So all decisions are made once for each kind of call.
        """
        count, table_count, arguments, places, _ = self.findings
        if len(args) != arguments:
            return None
        packing, tables = _forms.unpacked(args[count : count + table_count])
        inputs, described = args[:count], []
        compiling = torch.compiler.is_compiling()
        if compiling and packing != "complex" and torch.compiler.is_dynamo_compiling():
            # Inductor fuses real arithmetic with its neighbours, which beats a call of our kernel.
            # Export also counts as compiling, but by default runs no Dynamo, and keeps the kernel.
            return None
        for each in (*inputs, *tables):
            # A subclass may give its own meaning to the operations that our kernel would skip.
            is_plain = isinstance(each, Tensor) if compiling else type(each) in PLAIN_TYPES
            if not is_plain or each.is_nested:
                return None
            described.append((each.shape, each.stride(), each.dtype, each.device))
        options: tuple[object, ...] = ()
        for place in places:
            if not is_simple(args[place]):
                return None
            options += (args[place],)
        call = (_planned if compiling else _remembered)(self, options, packing, *described)
        return None if call is None else _forms.rotate(call, inputs, tables)


def _planned(
    wrapper: _Wrapper, options: tuple[object, ...], packing: str, *tensors: tuple[Any, ...]
) -> _forms.Call | None:
    """Returns the call for the inputs, cos and sin that are described, if the probe checked one."""
    if len(tensors) != wrapper.findings.inputs + 2:
        return None
    *inputs, cos, sin = described = [_Described(*each) for each in tensors]
    x = inputs[0]
    if any(each.device != x.device for each in described) or len(inputs[-1].shape) != len(x.shape):
        return None
    if inputs[-1].dtype != x.dtype or sin.dtype != cos.dtype or sin.shape != cos.shape:
        return None
    checked = wrapper.findings.calls.get((packing, len(x.shape), len(cos.shape), *options))
    if checked is None or (dtype := checked.dtypes.get((x.dtype, cos.dtype))) is None:
        return None
    shapes, transposed = [each.shape for each in inputs], all(map(_is_transposed, inputs))
    call = _forms.planned(checked.form, shapes, cos.shape, transposed)
    if call is not None and dtype != x.dtype:
        # The model's own function widens its result, and the key-value cache has that dtype.
        call.for_inputs.insert(0, lambda each: each.to(dtype))
    return call


_remembered = functools.lru_cache(maxsize=256)(_planned)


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
