"""Making a function call a wrapper of ours, under whatever name and from wherever it is called.

Many names may refer to one function or method: globals of several modules, bound methods, pickles,
and the wrappers of other libraries. So the function object stays, as do the module and its class,
and only the function's code is exchanged, for code with the same parameters:

    def apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=1):
        return _fastpe_wrapper_0((rotate_half,), q, k, cos, sin, unsqueeze_dim)

The wrapper gets the present values of the globals that it asked for, and then the arguments. All
models share the function, so the wrapper tells ours by a *mark* among a module's attributes.
"""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

_NUMBERS = itertools.count()


class Wrapper:
    """The base of what a redirected function calls."""

    def __init__(self, own: FunctionType) -> None:
        #: A copy of the function that still has its own code.
        self.own = own


class _Redirection:
    def __init__(self, code: CodeType, wrapper: Wrapper) -> None:
        self.code, self.wrapper, self.name = code, wrapper, f"_fastpe_wrapper_{next(_NUMBERS)}"
        #: The marks that need it.
        self.marks: weakref.WeakSet[object] = weakref.WeakSet()


_redirections: dict[Any, _Redirection] = {}


def wrapper_of(function: Any) -> Any:
    """Return the wrapper that the function calls, or None if it has its own code."""
    found = _redirections.get(function)
    return found.wrapper if found and found.name in function.__code__.co_names else None


def own_code(function: Any) -> CodeType:
    code: CodeType = _redirections[function].code if wrapper_of(function) else function.__code__
    return code


def own(function: Any) -> FunctionType:
    """Return a copy of the function with its own code, whether or not it is redirected."""
    parts = own_code(function), function.__globals__, None, function.__defaults__
    copy = FunctionType(*parts, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _calling(name: str, own: FunctionType, passed: Iterable[str], like: Any) -> CodeType:
    """Return code with the parameters of `like`, which passes them all to the global `name`."""
    code = own.__code__
    signature = inspect.signature(FunctionType(like.__code__, {}, closure=like.__closure__))
    arguments = [
        f"{each.name}={each.name}" if each.kind == each.KEYWORD_ONLY else str(each)
        for each in signature.parameters.values()
    ]
    first = "".join(f"{each}, " for each in passed)
    # A function only accepts code with as many free variables as its closure has cells.
    free = ", ".join(code.co_freevars)
    source = f"""def outer({free}):
        def inner{signature}:
            {free and "nonlocal " + free}
            return {name}(({first}), {", ".join(arguments)})"""
    made = compile(source, "", "exec")
    while made.co_name != "inner":
        made = next(each for each in made.co_consts if isinstance(each, CodeType))
    # With the old file and line, `inspect` and TorchScript still find the function's own source.
    kept = ("co_name", "co_qualname", "co_filename", "co_firstlineno")
    return made.replace(**{each: getattr(code, each) for each in kept})


def redirect(
    function: Any, wrapper: Wrapper, mark: object, passed: Iterable[str] = (), like: Any = None
) -> None:
    """Make the function call the wrapper, for as long as the mark lives.

    The wrapper first gets the globals that `passed` names. With `like`, the function takes the
    parameters of that other function, and `inspect` goes on showing its own.
    """
    before = _redirections.get(function)
    if wrapper is not wrapper_of(function):
        _redirections[function] = new = _Redirection(own_code(function), wrapper)
        if before:
            new.marks = before.marks
            function.__globals__.pop(before.name, None)
        function.__globals__[new.name] = wrapper
        function.__code__ = _calling(new.name, wrapper.own, passed, like or wrapper.own)
        if like:
            vars(function).setdefault("__wrapped__", wrapper.own)
    _redirections[function].marks.add(mark)


def restore_unused() -> None:
    """Give each function that no mark needs any more its own code back."""
    for function, each in list(_redirections.items()):
        if not each.marks:
            if wrapper_of(function):
                function.__code__ = each.code
            if getattr(function, "__wrapped__", None) is each.wrapper.own:
                del function.__wrapped__
            function.__globals__.pop(each.name, None)
            del _redirections[function]
