"""Numba's typing and target contexts, with only the part of Python that kernels use.

Before its first compile, Numba's own context loads its support for arrays, strings, random numbers
and SciPy's linear algebra. That takes as long as compiling a kernel, and gives the typing of each
`+` many more candidates to try. Kernels use only numbers, tuples, ranges and enums.
"""

from __future__ import annotations

from numba.core import cpu, typing
from numba.core.datamodel import models, register_default
from numba.core.typing import collections, enumdecl, templates  # noqa: F401
from numba.cpython import builtins, enumimpl, iterators, numbers, rangeobj, tupleobj  # noqa: F401

from ..dsl.bridge import NumbaType, Signature, part, types
from ..dsl.machine import Part
from ..dsl.values import where

_OVERLOADS = templates._OverloadFunctionTemplate, templates._OverloadAttributeTemplate


class Intrinsic(types.Callable, types.Dummy):  # type: ignore[misc]
    """What `numba.extending.intrinsic` makes, which would load Numba's own context when called.

    `typer(typing_context, *argument_types)` returns a call's signature and the function that emits
    its code. The object is its own Numba type.
    """

    def __init__(self, typer: Part) -> None:
        self.typer = typer
        super().__init__(typer.__name__)

    @property
    def key(self) -> Part:
        return self.typer

    def get_call_type(self, context: object, given: tuple[NumbaType, ...], _: object) -> object:
        return self.typer(context, *given)[0]

    def get_call_signatures(self) -> tuple[list[Signature], bool]:
        return [], True

    def get_impl_key(self, _: Signature) -> Part:
        return self.typer


register_default(Intrinsic)(models.OpaqueModel)


class _Typing(typing.BaseContext):
    def init(self) -> None:
        """Takes the rules that Numba has registered, except those that need `njit`."""

        def wanted(template: type) -> bool:
            return not issubclass(template, _OVERLOADS)

        kept, every = templates.Registry(), templates.builtin_registry
        kept.functions = list(filter(wanted, every.functions))
        kept.attributes = list(filter(wanted, every.attributes))
        kept.globals = [
            (value, kind)
            for value, kind in every.globals
            if all(map(wanted, getattr(kind, "templates", ())))
        ]
        self.install_registry(kept)
        self.install_registry(enumdecl.registry)

    def refresh(self) -> None:
        """No rule is added later."""

    def resolve_value_type(self, value: object) -> object:
        value = _EXTREMES[value] if value is min or value is max else value
        return value if isinstance(value, Intrinsic) else super().resolve_value_type(value)


class _Target(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        """The modules that are imported above have registered all that is needed."""

    def post_lowering(self, module: object, library: object) -> None:
        """Numba links its memory management here, which kernels do not use."""

    def get_function(self, function: object, signature: Signature, **options: bool) -> object:
        if not isinstance(function, Intrinsic):
            return super().get_function(function, signature, **options)
        _, emit = function.typer(TYPING, *signature.args)
        return lambda into, arguments, _place: emit(self, into, signature, arguments)


TYPING = _Typing()
TARGET = _Target(TYPING)


def cpu_part(function: Part) -> Part:
    return part(function, Intrinsic, TARGET)


# Numba would compile its own `min` and `max` with `njit`, and so in its own context.
_EXTREMES = {
    min: cpu_part(lambda a, b: where(a < b, a, b)),
    max: cpu_part(lambda a, b: where(a > b, a, b)),
}
