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
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from .._torch.redirect import own_code

_APPLIES = re.compile(r"apply_\w*(rotary|rope|rot_)")
_TABLE = re.compile(r"^(cos|sin|freq)|(^|_)(cos|sin|emb|rope)$")

Function = Callable[..., Any]


def is_simple(value: object) -> bool:
    """Returns whether the value is of a type that cannot change, and so can be part of a key."""
    return value is None or isinstance(value, (int, float, str))


def _inside(value: object) -> Iterator[object]:
    """Yields what a callable holds that may be the function which it wraps."""
    if isinstance(value, (FunctionType, functools.partial)):
        yield getattr(value, "__wrapped__", None)
    if isinstance(value, FunctionType):
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield cell.cell_contents
        for each in map(value.__globals__.get, own_code(value).co_names):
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


def globals_of(function: FunctionType) -> dict[tuple[FunctionType, str], object]:
    """Returns each global that the function uses, directly or through others, by user and name."""
    found, functions = {}, [function]
    for each in functions:
        for name in filter(each.__globals__.__contains__, names_in(own_code(each))):
            found[each, name] = value = each.__globals__[name]
            is_near = each.__globals__ is function.__globals__
            if is_near and isinstance(value, FunctionType) and value not in functions:
                functions.append(value)
    return found


def _imported_by(function: FunctionType) -> dict[str, object]:
    """Returns the names that `from ... import ...` statements inside the function bind."""
    steps = [
        each for each in dis.get_instructions(own_code(function)) if each.opname != "EXTENDED_ARG"
    ]
    found: dict[str, object] = {}
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            package = function.__globals__.get("__package__")
            path = importlib.util.resolve_name("." * level.argval + step.argval, package)
            found |= {n: getattr(sys.modules.get(path), n, None) for n in names.argval or ()}
    return found


@functools.cache
def _nested(host: FunctionType, code: CodeType) -> FunctionType:
    """Returns a lasting function in place of the one that `host` defines anew at each call."""
    cells = tuple(CellType() for _ in code.co_freevars)
    function = FunctionType(code, host.__globals__, closure=cells)
    vars(function)["host"] = host
    return function


def embed(nested: FunctionType, host: FunctionType) -> None:
    """Makes a copy of its host define the nested function with the code that that has now."""
    new, outer = nested.__code__, host.__code__
    constants = (
        new if getattr(each, "co_qualname", None) == new.co_qualname else each
        for each in outer.co_consts
    )
    host.__code__ = outer.replace(co_consts=tuple(constants))


def _used_in(function: FunctionType) -> dict[str, Any]:
    """Returns the apply functions that one function refers to, by the names that it uses."""
    code = own_code(function)
    found: dict[str, Any] = {
        each.co_name: _nested(function, each)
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


def _reached(method: FunctionType) -> dict[str, Any]:
    """Returns the apply functions of a method, and of the functions of its file that it calls."""
    layers = [method] + [
        each
        for name in names_in(own_code(method))
        if isinstance(each := method.__globals__.get(name), FunctionType)
        and each.__globals__ is method.__globals__
        and not _APPLIES.search(name)
    ]
    return {name: each for layer in layers for name, each in _used_in(layer).items()}


def rotating_methods(*classes: type) -> list[FunctionType]:
    found = (f for cls in classes for each in methods(cls).values() for f in unwrapped(each))
    return list(filter(_reached, found))


def used_by(*classes: type) -> dict[str, Any]:
    """Returns the apply functions that the methods of the classes refer to, by name."""
    return {
        n: each for method in rotating_methods(*classes) for n, each in _reached(method).items()
    }


def innermost_forward(cls: type) -> FunctionType | None:
    """Returns the class's `forward`, from beneath any wrappers."""
    layers = unwrapped(methods(cls).get("forward"))
    named = [each for each in layers if each.__code__.co_name == "forward"]
    return named[-1] if named else next(iter(layers), None)


def classes_of(module: nn.Module) -> tuple[type, ...]:
    """Returns the module's class and, in diffusers, that of the processor that does its work."""
    processor = vars(module).get("processor", dict(module.named_children()).get("processor"))
    cls = nn.utils.parametrize.type_before_parametrizations(module)
    return (cls,) if processor is None else (cls, type(processor))


def innermost(value: object, outer: tuple[object, ...] = ()) -> list[FunctionType]:
    """Returns the apply functions at the end of all calls from `value`, which may be one itself.

    Only these are ever replaced, so whatever wraps them still runs. A function with a closure is
    left out, because the probe could not know when the closure's values change.
    """
    layers = [each for each in unwrapped(value) if each not in outer]
    found: list[FunctionType] = []
    for layer in layers:
        called = [*_used_in(layer).values()] + [
            each
            for each in map(layer.__globals__.get, names_in(own_code(layer)))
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
