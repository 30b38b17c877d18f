"""Remembering what a probe found out about a `forward`, while all that it reads is unchanged.

The probe runs `forward` on a stand-in for the module, which notes each attribute that is read:

    memo.get(norm, kind, probe)  # This runs the probe, and returns its result.
    memo.get(norm, kind, probe)  # This only compares the attributes and the globals.
    norm.eps = 0.1
    memo.get(norm, kind, probe)  # This runs the probe again.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch.state import PLAIN_TYPES, watched
from ._functions import globals_of, is_simple

#: These describe an attribute that does not exist, and one whose changes could not be noticed.
_MISSING, _UNKNOWN = "<missing>", "<unknown>"
#: A module whose state keeps changing, as under dynamic scaling, is probed only this often.
_MOST_CASES = 32


def _described(module: nn.Module, name: str) -> object:
    """Returns a value that is equal to a later description only if the attribute is unchanged."""
    value = getattr(module, name, _MISSING)
    if isinstance(value, Tensor):
        if watched() or type(value) not in PLAIN_TYPES:
            return _UNKNOWN
        if name == "weight":  # The kernel reads its values, and its layout is part of the `kind`.
            return name
        # An edit through `.data` leaves no trace but the values. The host would have to wait for
        # those on a GPU, and a recorded program would not read them again.
        is_readable = value.is_cpu and value.ndim < 2 and not value.requires_grad
        return (value.dtype, value.tolist()) if is_readable else _UNKNOWN
    if isinstance(value, (list, tuple)) and all(map(is_simple, value)):
        return list(value)
    if isinstance(value, MethodType) and value.__self__ is module:
        return value.__func__
    return value if is_simple(value) or isinstance(value, FunctionType) else _UNKNOWN


class _Case(NamedTuple):
    kind: object
    #: The description of each attribute that was read.
    attributes: dict[str, object]
    #: The file, the name and the value of each global that the code uses.
    globals: list[tuple[ModuleType, str, object]]
    found: Any = None

    def holds(self, module: nn.Module) -> bool:
        for name, described in self.attributes.items():
            if _described(module, name) != described:
                return False
        return all(getattr(file, name, _MISSING) is value for file, name, value in self.globals)

    def note_globals(self, function: Any, libraries: tuple[str, ...]) -> None:
        """Notes what the function's code reaches, and raises if a probe could not vouch for it."""
        used = globals_of(function)
        for each in (function, *(each for each in used.values() if isinstance(each, FunctionType))):
            if each.__closure__ or not each.__globals__["__name__"].startswith(libraries):
                raise TypeError(f"{each} may do more than the probe sees")
        for (user, name), value in used.items():
            self.globals.append((sys.modules[user.__globals__["__name__"]], name, value))


class _StandIn:
    """Has copies of the module's attributes, and notes each read. A probe may set its `weight`."""

    # A `forward` that sets any other attribute fails.
    __slots__ = ("_case", "_libraries", "_module", "weight")

    def __init__(self, module: nn.Module, case: _Case, libraries: tuple[str, ...]) -> None:
        self._module, self._case, self._libraries = module, case, libraries

    def __getattr__(self, name: str) -> object:
        described = self._case.attributes[name] = _described(self._module, name)
        if described is _UNKNOWN:
            raise TypeError(f"a change of {name} could not be noticed")
        if callable(described):
            self._case.note_globals(described, self._libraries)
        value = getattr(self._module, name)
        if isinstance(value, Tensor):
            return value.detach().clone()
        return MethodType(value.__func__, self) if type(value) is MethodType else copy.copy(value)


class Memo:
    """The findings about one `forward`. All code that it reaches must be from those `libraries`."""

    def __init__(self, forward: FunctionType, libraries: tuple[str, ...] = ("",)) -> None:
        self.forward, self.libraries = forward, libraries
        self.cases: list[_Case] = []

    def get(self, module: nn.Module, kind: object, probe: Callable[..., Any], *given: Any) -> Any:
        """Returns `probe(forward, stand_in, *given)` for this kind of call, or None if it fails."""
        for case in self.cases:
            if case.kind == kind and case.holds(module):
                return case.found
        if watched() or len(self.cases) >= _MOST_CASES:
            return None
        case = _Case(kind, {}, [])
        # Whatever the model's code raises, it needs more than the stand-in has.
        with contextlib.suppress(Exception), torch.no_grad(), torch.device("cpu"):
            case.note_globals(self.forward, self.libraries)
            stand_in = _StandIn(module, case, self.libraries)
            case = case._replace(found=probe(self.forward, stand_in, *given))
        self.cases.append(case)
        return case.found
