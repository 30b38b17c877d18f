"""Finding the apply functions that a module calls.

An apply function, such as `apply_rotary_pos_emb(q, k, cos, sin)`, is the one with which an
attention layer rotates its queries and keys. It is recognised by name. It may be a global, be
imported inside the call, or be defined inside the call, and other libraries may have wrapped it or
the method that calls it:

    outer = used_by(LlamaAttention)["apply_rotary_pos_emb"]  # This may be a profiler's wrapper.
    (found,) = innermost(outer)  # This is the function that does the arithmetic.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

_APPLIES = re.compile(r"apply_\w*(rotary|rope|rot_)")
_TABLE = re.compile(r"^(cos|sin|freq)|(^|_)(cos|sin|emb|rope)$")

Function = Callable[..., Any]


class Nested(NamedTuple):
    """A function that `host` defines anew at each call, so that only its code lasts."""

    host: Any
    code: CodeType


def _inside(value: object) -> Iterator[object]:
    """Yields what a callable holds that may be the function which it wraps."""
    if isinstance(value, FunctionType):
        yield getattr(value, "__wrapped__", None)
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield cell.cell_contents
        for each in map(value.__globals__.get, value.__code__.co_names):
            # A wrapper may keep the method that it replaced in a global.
            if isinstance(each, FunctionType) and each.__name__ in ("forward", "__call__"):
                yield each
    elif isinstance(value, MethodType):
        yield value.__func__
    elif isinstance(value, (functools.partial, functools.partialmethod)):
        yield from (value.func, *value.args)
    elif hasattr(value, "kernel_layer_name"):
        # The `kernels` package turns a function into a module, whose `forward` calls it.
        yield getattr(type(value), "forward", None)


def unwrapped(value: object) -> list[FunctionType]:
    """Returns a callable's function and every function that it wraps, the outermost first."""
    found = [value]
    for each in found:
        found += [inner for inner in _inside(each) if not any(inner is old for old in found)]
    return [each for each in found if isinstance(each, FunctionType)]


def names_in(code: CodeType) -> list[str]:
    """Returns the globals and attributes that the code names, also in its comprehensions."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *itertools.chain(*inner)]


def _imported_by(function: FunctionType) -> dict[str, object]:
    """Returns the names that `from ... import ...` statements inside the function bind."""
    steps = [each for each in dis.get_instructions(function) if each.opname != "EXTENDED_ARG"]
    found: dict[str, object] = {}
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            package = function.__globals__.get("__package__")
            path = importlib.util.resolve_name("." * level.argval + step.argval, package)
            found |= {n: getattr(sys.modules.get(path), n, None) for n in names.argval or ()}
    return found


def _used_in(function: FunctionType) -> dict[str, Any]:
    """Returns the apply functions that one function refers to, by the names that it uses."""
    code = function.__code__
    found: dict[str, Any] = {
        each.co_name: Nested(function, each)
        for each in code.co_consts
        if isinstance(each, CodeType) and _APPLIES.search(each.co_name)
    }
    if names := list(filter(_APPLIES.search, names_in(code))):
        scope = function.__globals__ | _imported_by(function)
        found |= {name: scope[name] for name in names if callable(scope.get(name))}
    return found


def methods(cls: type) -> dict[str, object]:
    """Returns the attributes of the class and its bases, without those that every module has."""
    bases = [each for each in reversed(cls.__mro__) if each not in (object, nn.Module)]
    return {n: each for base in bases for n, each in vars(base).items() if n != "__init__"}


def used_by(*classes: type) -> dict[str, Any]:
    """Returns the apply functions that the methods of the classes refer to, by name."""
    layers = [f for cls in classes for each in methods(cls).values() for f in unwrapped(each)]
    # A method may leave the rotation to another function of its file.
    layers += [
        each
        for layer in layers
        for name in names_in(layer.__code__)
        if isinstance(each := layer.__globals__.get(name), FunctionType)
        and each.__globals__ is layer.__globals__
        and not _APPLIES.search(name)
    ]
    return {name: each for layer in layers for name, each in _used_in(layer).items()}


def classes_of(module: nn.Module) -> tuple[type, ...]:
    """Returns the module's class and, in diffusers, that of the processor that does its work."""
    processor = vars(module).get("processor", dict(module.named_children()).get("processor"))
    return (type(module),) if processor is None else (type(module), type(processor))


def innermost(value: object, outer: tuple[object, ...] = ()) -> list[FunctionType | Nested]:
    """Returns the apply functions at the end of all calls from `value`, which may be one itself.

    Only these are ever replaced, so whatever wraps them still runs. A function with a closure is
    left out, because the probe could not know when the closure's values change.
    """
    if isinstance(value, Nested):
        return [] if value.code.co_freevars else [value]
    layers = [each for each in unwrapped(value) if each not in outer]
    found: list[FunctionType | Nested] = []
    for layer in layers:
        called = [*_used_in(layer).values()] + [
            each
            for each in map(layer.__globals__.get, names_in(layer.__code__))
            if any(_APPLIES.search(inner.__code__.co_name) for inner in unwrapped(each))
        ]
        if called:
            found += [inner for each in called for inner in innermost(each, (*outer, *layers))]
        elif _APPLIES.search(layer.__code__.co_name) and not layer.__closure__:
            found.append(layer)
    return list(dict.fromkeys(found))


class ApplySignature(NamedTuple):
    """The names of an apply function's parameters, grouped by their role."""

    #: The tensors to rotate, such as `q` and `k`.
    inputs: tuple[str, ...]
    #: The parameters that take cos and sin: one for each, or one for both.
    tables: tuple[str, ...]
    #: The parameters that follow the tables, such as `unsqueeze_dim`.
    others: tuple[inspect.Parameter, ...]


def signature_of(function: Function) -> ApplySignature:
    found = inspect.signature(getattr(function, "forward", function)).parameters.values()
    named = [each for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = [each.name for each in named]
    first = next((k for k in range(1, len(names)) if _TABLE.search(names[k])), len(names))
    tables = list(itertools.takewhile(_TABLE.search, names[first : first + 2]))
    return ApplySignature(tuple(names[:first]), tuple(tables), tuple(named[first + len(tables) :]))
