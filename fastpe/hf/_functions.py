"""The functions with which transformers' attention layers apply a rotation, and their forms."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

_APPLIES = re.compile(r"apply_\w*(rotary|rope)")
_TABLES = ("cos", "sin", "freqs_cis", "freqs_ci")

Function = Callable[..., Any]


def _with_wrapped(method: object) -> Iterator[FunctionType]:
    """A method and, under its decorators, the functions that it wraps."""
    while isinstance(method, FunctionType):
        yield method
        method = getattr(method, "__wrapped__", None)


def original_class(cls: type) -> Any:
    """The model's own class, if this is our subclass of it."""
    return vars(cls).get("_fastpe_base", cls)


def key(name: str, function: Function) -> str:
    """What identifies it in any process, given the global name that it is called by."""
    return f"{function.__module__}.{name}"


def methods(cls: type) -> dict[str, FunctionType]:
    found = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    return {n: f for n, f in found.items() if isinstance(f, FunctionType) and n != "__init__"}


def used_in(function: FunctionType) -> dict[str, Function]:
    """The global names by which it calls such functions."""
    names = filter(_APPLIES.search, function.__code__.co_names)
    return {n: function.__globals__[n] for n in names if callable(function.__globals__.get(n))}


def used_by(cls: type) -> dict[str, Function]:
    layers = (
        layer for method in methods(original_class(cls)).values() for layer in _with_wrapped(method)
    )
    return {name: each for layer in layers for name, each in used_in(layer).items()}


class ApplySignature(NamedTuple):
    #: Those that are rotated, then those that take what the rotary module gave, then the rest.
    inputs: tuple[str, ...]
    tables: tuple[str, ...]
    others: tuple[str, ...]
    required: tuple[str, ...]


def signature_of(function: Function) -> ApplySignature:
    found = inspect.signature(getattr(function, "forward", function)).parameters
    names = [name for name, each in found.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    tables = [name for name in names if name in _TABLES]
    first = names.index(tables[0]) if tables else len(names)
    others = names[first + len(tables) :]
    required = [name for name in others if found[name].default is found[name].empty]
    return ApplySignature(*map(tuple, (names[:first], tables, others, required)))
