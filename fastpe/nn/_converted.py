"""The `forward` of a converted module, which runs the module's own on a stand-in for x."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from fastpe_kernels.errors import BackendError

from .._arrays.torch import has_kernels
from .._torch import internals, redirect
from .._torch.state import FLOATS, attribute, holds_values, watched
from ._extended import ExtendedCall, Table
from ._stand_in import Call

#: A converted module has its `Conversion` in an attribute of this name.
MARK = "_fastpe_conversion"
#: A stand-in may reach only such layers, because other code may need a real tensor.
PLAIN_LAYERS = (nn.Dropout, nn.Identity, nn.Embedding)
#: Outside training there is no dropout to save, and a stand-in costs about 30 us. The kernel earns
#: that back from this many bytes of x, by saving a pass if there is a scale or else by huge pages.
LEAST_BYTES = {True: 2 << 20, False: 32 << 20}


class Conversion:
    """The mark of a converted module. Pickled models hold it."""

    def __init__(self, cls: type[nn.Module], argument: str, table: Table | None, scales: bool):
        """`argument` is the name of x in `forward`. Extended calls need a `table`."""
        self.cls, self.argument, self.table, self.scales = cls, argument, table, scales
        self.wrapper = redirect.wrapper_of(cls.forward) or _Forward(redirect.own(cls.forward))
        redirect.redirect(cls.forward, self.wrapper, self, like=lambda self, *args, **kwargs: None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Conversion, (self.cls, self.argument, self.table, self.scales)


def _can_defer(module: nn.Module, x: Tensor) -> bool:
    if not (holds_values(x) and has_kernels(x) and x.dtype in FLOATS):
        return False
    for layer in module._modules.values():
        if layer is not None and (type(layer) not in PLAIN_LAYERS or internals.is_hooked(layer)):
            return False
    return bool(module.__dict__.get("fused_dropout", True))


class _Forward(redirect.Wrapper):
    def __call__(self, _globals: tuple[()], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        conversion = attribute(module, MARK)
        if conversion is None or conversion.wrapper is not self:  # This may be a base's `forward`.
            return self.own(module, *args, **kwargs)
        if not args and conversion.argument in kwargs:
            args = (kwargs.pop(conversion.argument),)
        if not args or not isinstance(args[0], Tensor):
            return self.own(module, *args, **kwargs)
        x, table = args[0], conversion.table
        if table is None:
            return self._usual(module, conversion, x, args[1:], kwargs)
        if len(args) > 1 or kwargs:
            where = _keywords_of_forward(*args[1:], **kwargs)
            if where:
                return self._extended(module, x, table, where)
        # A compiler cannot recover from the error that an x beyond the table gives.
        if table.layout.is_bounded and is_compiling() and table.is_outgrown(module, x):
            return self._extended(module, x, table, {})
        try:
            return self._usual(module, conversion, x, (), {})
        except Exception:
            if not table.is_outgrown(module, x):
                raise
        return self._extended(module, x, table, {})

    def _usual(
        self, module: nn.Module, conversion: Conversion, x: Tensor, args: Any, kwargs: Any
    ) -> Any:
        least = 0 if module.training else LEAST_BYTES[conversion.scales]
        if not watched() and x.numel() * x.element_size() >= least and _can_defer(module, x):
            attributes, call = module.__dict__.copy(), Call()
            try:
                result = call.value(self.own(module, call.stand_in(x, x), *args, **kwargs))
                if not call.escaped():
                    return result
            except BackendError:
                raise
            except Exception:  # If the stand-in is not to blame, x itself gives the same error.
                pass
            module.__dict__.update(attributes)
        return self.own(module, x, *args, **kwargs)

    def _extended(self, module: nn.Module, x: Tensor, table: Table, where: dict[str, Any]) -> Any:
        call = ExtendedCall(module, table, where, _can_defer(module, x))
        return call.finish(self.own(module, call.start(x)))


def _keywords_of_forward(
    offset: Any = None, positions: Any = None, mask: Any = None
) -> dict[str, Any]:
    """Return those of the keywords that are given."""
    named = {"offset": offset, "positions": positions, "mask": mask}
    return {name: each for name, each in named.items() if each is not None}


def keep_table(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Let a checkpoint lack a sinusoidal table, as one of `PositionalEncoding` does.

    Pickled models refer to this hook by its name.
    """
    table = vars(module)[MARK].table
    if table and prefix + (name := table.layout.name) not in state and table.encoding(module):
        own = module.state_dict(keep_vars=True)
        state.update({prefix + name: own[name]} if name in own else {})
