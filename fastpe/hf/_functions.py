"""Finding the apply functions that a class calls, and reading their signatures.

An apply function, such as `apply_rotary_pos_emb(q, k, cos, sin)`, is the global function with which
an attention layer of transformers rotates its queries and keys. It is recognised by name.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

_APPLIES = re.compile(r"apply_\w*(rotary|rope)")
#: The names of the parameters that take the results of the rotary module.
_TABLES = ("cos", "sin", "freqs_cis", "freqs_ci")

Function = Callable[..., Any]


def _with_wrapped(method: object) -> Iterator[FunctionType]:
    """Yields a method and, if it is decorated, each function that the decorators wrap."""
    while isinstance(method, FunctionType):
        yield method
        method = getattr(method, "__wrapped__", None)


def original_class(cls: type) -> Any:
    """Returns the model's own class if `cls` is our subclass of it, and otherwise `cls`."""
    return vars(cls).get("_fastpe_base", cls)


def key(name: str, function: Function) -> str:
    """Returns a name for an apply function that stays valid when a model is unpickled."""
    return f"{function.__module__}.{name}"


def methods(cls: type) -> dict[str, FunctionType]:
    """Returns the Python methods of the class, including inherited ones, except `__init__`."""
    found = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    return {n: f for n, f in found.items() if isinstance(f, FunctionType) and n != "__init__"}


def used_in(function: FunctionType) -> dict[str, Function]:
    """Returns the apply functions that the function refers to, by their global names."""
    names = filter(_APPLIES.search, function.__code__.co_names)
    return {n: function.__globals__[n] for n in names if callable(function.__globals__.get(n))}


def used_by(cls: type) -> dict[str, Function]:
    """Returns the apply functions that the methods of the class refer to, by global name."""
    layers = (
        layer for method in methods(original_class(cls)).values() for layer in _with_wrapped(method)
    )
    return {name: each for layer in layers for name, each in used_in(layer).items()}


class ApplySignature(NamedTuple):
    """The names of an apply function's parameters, grouped by their role."""

    #: The tensors to rotate, such as `q` and `k`.
    inputs: tuple[str, ...]
    #: The results of the rotary module, such as `cos` and `sin`.
    tables: tuple[str, ...]
    #: The parameters that follow the tables, such as `unsqueeze_dim`.
    others: tuple[str, ...]
    #: The names in `others` that have no default.
    required: tuple[str, ...]


def signature_of(function: Function) -> ApplySignature:
    found = inspect.signature(getattr(function, "forward", function)).parameters
    names = [name for name, each in found.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    tables = [name for name in names if name in _TABLES]
    first = names.index(tables[0]) if tables else len(names)
    others = names[first + len(tables) :]
    required = [name for name in others if found[name].default is found[name].empty]
    return ApplySignature(*map(tuple, (names[:first], tables, others, required)))
