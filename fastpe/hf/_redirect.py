"""Making a function call a wrapper of ours, under whatever name and from wherever it is called.

All models of a family share their functions, and many names may refer to one: globals of several
modules, imports inside calls, pickles, and the wrappers of other libraries. So the function object
stays, and only its code is exchanged, for code with the same parameters:

    def apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=1):
        return _fastpe_wrapper_0((rotate_half,), q, k, cos, sin, unsqueeze_dim)

The wrapper gets the present values of the globals that it asked for, and then the arguments.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from ._functions import Nested

_PREFIX = "_fastpe_wrapper_"
_NUMBERS = itertools.count()


def code_and_scope(function: FunctionType | Nested) -> tuple[CodeType, dict[str, Any]]:
    if isinstance(function, Nested):
        return function.code, function.host.__globals__
    return function.__code__, function.__globals__


def wrapper_of(function: FunctionType | Nested) -> Any:
    """Returns the wrapper that the function calls, or None if it still has its own code."""
    code, scope = code_and_scope(function)
    names = [name for name in code.co_names if name.startswith(_PREFIX)]
    return scope[names[0]] if names else None


def with_code(function: FunctionType | Nested, code: CodeType) -> FunctionType:
    """Returns a copy of the function that runs this code."""
    if isinstance(function, Nested):
        return FunctionType(code, function.host.__globals__)
    return FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )


def _calling(name: str, own: FunctionType, passed_globals: Iterable[str]) -> CodeType:
    """Returns code with the parameters of `own`, which passes them all to the global `name`."""
    code = own.__code__
    signature = inspect.signature(FunctionType(code, {}, closure=own.__closure__))
    passed = [
        f"{each.name}={each.name}" if each.kind == each.KEYWORD_ONLY else str(each)
        for each in signature.parameters.values()
    ]
    first = "".join(f"{each}, " for each in passed_globals)
    # A function only accepts code with as many free variables as its closure has cells.
    free = ", ".join(code.co_freevars)
    source = f"""def outer({free}):
        def {code.co_name}{signature}:
            {free and "nonlocal " + free}
            return {name}(({first}), {", ".join(passed)})"""
    made = compile(source, "", "exec")
    while made.co_name != code.co_name:
        made = next(each for each in made.co_consts if isinstance(each, CodeType))
    # With the old file and line, `inspect` and TorchScript still find the function's own source.
    return made.replace(
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
        co_qualname=code.co_qualname,
    )


def redirect(function: FunctionType | Nested, wrapper: Any, passed_globals: Iterable[str]) -> None:
    """Makes the function call the wrapper, whose attribute `own` has the function's own code."""
    code, scope = code_and_scope(function)
    scope[name := f"{_PREFIX}{next(_NUMBERS)}"] = wrapper
    new = _calling(name, wrapper.own, passed_globals)
    if isinstance(function, Nested):
        outer = function.host.__code__
        constants = tuple(new if each is code else each for each in outer.co_consts)
        function.host.__code__ = outer.replace(co_consts=constants)
    else:
        function.__code__ = new
