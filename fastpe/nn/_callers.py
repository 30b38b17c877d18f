"""Whether the modules above a hand-written encoding use more of it than a call.

A model cannot be run without its inputs, so this reads the bytecode of its methods. It goes by
names alone: `anything.pe` counts as a use of a table named `pe`, unless it is `self.pe`. It may
therefore see a use where there is none, and the module is then left alone.
"""

import dis
import inspect
import itertools
from collections.abc import Collection, Iterator
from types import CodeType

from torch import nn

from ._report import Doubt


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _methods(module: nn.Module) -> Iterator[CodeType]:
    """Yield the code of the methods that are not PyTorch's, except `__init__`, which has run."""
    for cls in type(module).__mro__:
        for name, member in () if cls.__module__.startswith("torch.") else vars(cls).items():
            # A property holds its functions under the first two names, a cached property under
            # the third, and a class method or a static method under the last.
            held = [getattr(member, each, None) for each in ("fget", "fset", "func", "__func__")]
            for function in filter(inspect.isfunction, [member, *held]):
                bare = inspect.unwrap(function)
                if name != "__init__" and inspect.isfunction(bare):
                    yield from _with_nested(bare.__code__)


def _uses(code: CodeType, lost: Collection[str], kept: Collection[str]) -> Iterator[str]:
    """Yield the lost names that the code mentions, and the kept names that it assigns to."""
    if not any(name in code.co_names or name in code.co_consts for name in (*lost, *kept)):
        return
    steps = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for before, step in itertools.pairwise(steps):
        # From Python 3.13 on, one instruction may load two variables.
        loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        is_attribute = step.opname.endswith(("_ATTR", "_METHOD"))
        if is_attribute and loaded == ("self",):
            continue
        # A global may be the module's class, and a string may be meant for `getattr`.
        is_name = is_attribute or step.opname in ("LOAD_GLOBAL", "LOAD_CONST")
        watched = (*lost, *kept) if step.opname == "STORE_ATTR" else lost
        if is_name and isinstance(step.argval, str) and step.argval in watched:
            yield step.argval


def check_callers(
    model: nn.Module, module: nn.Module, lost: Collection[str], kept: Collection[str]
) -> None:
    """Refuse a module if one above it uses a `lost` name, or assigns to a `kept` one.

    The replacement has the kept attributes, but they no longer decide what it does.
    """
    for parent in model.modules():
        if parent is module or not any(each is module for each in parent.modules()):
            continue
        for name, value in vars(parent).items():
            if inspect.ismethod(value) and value.__self__ is module:
                raise Doubt(f"{type(parent).__name__}.{name} holds one of its methods")
        for code in _methods(parent):
            for name in _uses(code, lost, kept):
                raise Doubt(f"{code.co_qualname} may rely on {name}")
