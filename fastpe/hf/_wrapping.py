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
from typing import Any

import torch
from torch import Tensor

from .._torch import redirect
from .._torch.state import PLAIN_TYPES
from . import _forms
from ._functions import globals_of, is_simple
from ._probe import Findings, probe


class _Running(threading.local):
    def __init__(self) -> None:
        #: Whether this thread is inside a call of a patched layer.
        self.patched_layer = False


RUNNING = _Running()


class _Wrapper(redirect.Wrapper):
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
    (*shapes, cos, sin), strides, (*dtypes, of_cos, of_sin), devices = zip(*tensors)  # noqa: B905
    if any(each != devices[0] for each in devices) or len(shapes[-1]) != len(shapes[0]):
        return None
    if dtypes[-1] != dtypes[0] or of_sin != of_cos or sin != cos:
        return None
    checked = wrapper.findings.calls.get((packing, len(shapes[0]), len(cos), *options))
    if checked is None or (dtype := checked.dtypes.get((dtypes[0], of_cos))) is None:
        return None
    # This says whether `(B, H, S, D)` lies in memory as `(B, S, H, D)`. One head of k fits either.
    transposed = all(
        len(n) == 4 and n[2] > 1 and (0 < strides[k][1] <= strides[k][2] or (k > 0 and n[1] == 1))
        for k, n in enumerate(shapes)
    )
    call = _forms.planned(checked.form, shapes, cos, transposed)
    if call is not None and dtype != dtypes[0]:
        # The model's own function widens its result, and the key-value cache has that dtype.
        call.for_inputs.insert(0, lambda each: each.to(dtype))
    return call


_remembered = functools.lru_cache(maxsize=256)(_planned)


def _helpers(function: FunctionType) -> dict[str, object]:
    """Returns the functions and settings of its own file that the function uses."""
    return {
        name: value
        for (user, name), value in globals_of(function).items()
        if user.__globals__ is function.__globals__ and (callable(value) or is_simple(value))
    }


@functools.lru_cache(maxsize=256)
def _probed(function: FunctionType, _code: CodeType, *helpers: object) -> _Wrapper:
    """Returns a wrapper around the function's own code, which is probed with these helpers."""
    found = probe(own := redirect.own(function))
    # A helper with a closure is somebody's wrapper, which must run, and may change what it does.
    if any(isinstance(each, FunctionType) and each.__closure__ for each in helpers):
        found.calls.clear()
    return _Wrapper(own, helpers, found)


def wrapper_for(function: FunctionType) -> _Wrapper:
    """Returns a wrapper with the probe's findings about the function as it is now."""
    return _probed(function, redirect.own_code(function), *_helpers(function).values())


def wrap(function: FunctionType, mark: object) -> None:
    """Makes the function call a wrapper for as long as the mark lives, unless it is no rotation."""
    if (wrapper := wrapper_for(function)).findings.calls:
        redirect.redirect(function, wrapper, mark, _helpers(function))
