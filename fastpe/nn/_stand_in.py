"""Running a hand-written `forward` on a stand-in for x, so that its arithmetic can be fused.

The module's own code runs at every call, so all its branches and settings count. But the stand-in
only notes a product with a scale, a sum with rows of a table, and then dropout:

    call = Call()
    y = dropout(call.stand_in(x, x) * 4 + table[: len(x)])  # Nothing has been computed yet.
    call.value(y)  # One kernel computes all three steps.

Anything else that is done to a stand-in first computes the noted steps, and then runs as usual.

A stand-in is no subclass of `Tensor`. Native code would take that for a tensor with other values,
where it now raises an error. The caller then runs `forward` again, on x itself.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastpe_kernels.errors import BackendError

from .._torch import internals
from .._torch.state import FLOATS, PLAIN_TYPES, in_memory_order
from ..additive import add_positional

_ADDING = (Tensor.__add__, Tensor.__radd__, Tensor.add, torch.add)
_MULTIPLYING = (Tensor.__mul__, Tensor.__rmul__, Tensor.mul, torch.mul)
#: These give the same values, so their result gets a stand-in too.
_REARRANGING: tuple[object, ...] = (
    Tensor.transpose,
    torch.transpose,
    Tensor.permute,
    torch.permute,
)
_REARRANGING += (Tensor.contiguous, Tensor.clone, torch.clone)
#: These read only the shape, the dtype or the device of their second argument.
_IMITATING = (Tensor.to, Tensor.type_as, Tensor.expand_as)
#: Python looks for these special methods only in the class. The first also have an "r" and an "i".
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OPERATORS = [prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")]
_OPERATORS += ["neg", "pos", "abs", "lt", "le", "eq", "ne", "gt", "ge", "bool"]
_OPERATORS += ["getitem", "setitem", "iter", "repr", "format"]


class Escaped(Exception):
    """Raised where only x itself would do, such as inside an autograd function."""


class StandIn:
    """Takes the place of x, or of a tensor that is still to be computed from x."""

    __slots__ = ("__weakref__", "_call", "_like", "_value")
    __hash__ = object.__hash__

    def __init__(self, call: Call, like: Tensor, value: Tensor | None) -> None:
        #: `_like` has the shape, the dtype and the device that this shows.
        self._call, self._like, self._value = call, like, value

    def size(self, *args: Any, **kwargs: Any) -> Any:
        return self._like.size(*args, **kwargs)

    def __len__(self) -> int:
        return self._like.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "device", "dim", "ndim", "is_cuda"):
            return getattr(self._like, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(method := getattr(Tensor, name, None)):
            return functools.partial(_method(method), self)
        return self._call.apply(getattr, (self, name), {})

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in args:
            if isinstance(each, StandIn):
                return each._call.apply(function, args, kwargs or {})
        raise Escaped(f"passes x to {function.__name__} by keyword or in a list")


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: args[0]._call.apply(function, args, kwargs)


for _name in (f"__{each}__" for each in _OPERATORS):
    if hasattr(Tensor, _name):
        setattr(StandIn, _name, _method(getattr(Tensor, _name)))


def sequence_axis(shape: torch.Size, rows: torch.Size) -> int | None:
    """Return the axis of x along which `rows` lie, or None if `x + rows` is no sum with a table."""
    count = len(rows)
    if not 2 <= count <= len(shape) or rows[-1] != shape[-1]:
        return None
    axes = [k for k in range(-count, -1) if rows[k] != 1]
    axes = axes or [k for k in range(-len(shape), -1) if shape[k] == 1][-1:]
    fits = len(axes) == 1 and (axes[0] < -count or rows[axes[0]] == shape[axes[0]])
    return axes[0] + len(shape) if fits else None


_remembered_axis = functools.lru_cache(maxsize=1024)(sequence_axis)


class Call:
    """The steps that one call of a module has noted, and not yet computed."""

    def __init__(self) -> None:
        self.has_gradients = torch.is_grad_enabled()
        self.stand_ins: list[weakref.ref[StandIn]] = []
        #: The tensor from which the steps start.
        self.x: Any = None
        #: Each has its term's name and value, that value's version, and the stand-in of its result.
        self.steps: list[tuple[str, Any, int, Callable[[], StandIn | None]]] = []

    def stand_in(self, like: Tensor, value: Tensor | None) -> StandIn:
        self.stand_ins.append(weakref.ref(made := StandIn(self, like, value)))
        return made

    def escaped(self) -> bool:
        """Return whether anything still holds a stand-in, such as an attribute of the module."""
        return any(each() is not None for each in self.stand_ins)

    def compute(self, x: Tensor, scale: Any = 1.0, rows: Any = None, dropout: float = 0.0) -> Any:
        if rows is None:
            return functional.dropout(x, dropout) if dropout else x * scale
        return self.add(x, rows, scale, dropout)

    def add(self, x: Tensor, rows: Tensor, scale: Any, dropout: float) -> Tensor:
        table = rows if rows.shape[-2] > 1 else rows.view(-1, rows.shape[-1])

        def run(x: Tensor, axis: int) -> Tensor:
            return add_positional(x, table, scale=scale, seq_axis=axis, dropout=dropout)

        return in_memory_order(x, _remembered_axis(x.shape, rows.shape) or 0, run)

    def settle(self) -> None:
        """Give each stand-in its value. Steps are fused if nothing holds the one between them."""
        value, steps, terms = self.x, self.steps, {}
        self.x, self.steps = None, []
        for name, term, version, result in steps:
            if isinstance(term, Tensor) and internals.version(term) != version:
                raise BackendError(
                    f"forward changed its {name} in place after using it, so this module must not "
                    "be converted"
                )
            terms[name] = term
            if (stand_in := result()) is not None:
                stand_in._value = value = self.compute(value, **terms)
                terms = {}

    def value(self, given: Any) -> Any:
        """Return the tensor that a stand-in stands for. Anything else is returned as it is."""
        if type(given) is not StandIn:
            return given
        if self.steps:
            self.settle()
        return given._value

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function that is no step, on tensors."""
        result = function(*map(self.value, args), **{k: self.value(v) for k, v in kwargs.items()})
        if function not in _REARRANGING:
            return result
        is_cut = args[0]._like.shape != args[0]._value.shape
        like = function(args[0]._like, *args[1:], **kwargs) if is_cut else result
        return self.stand_in(like, result)

    def apply(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Note a call of one of PyTorch's functions as a step if it is one, and else run it."""
        if torch.is_grad_enabled() != self.has_gradients:
            raise Escaped("changes the gradient")
        found = None
        if function is functional.dropout:
            found = self._dropout(*args, **kwargs)
        elif len(args) == 2 and not kwargs:
            x, other = args if type(args[0]) is StandIn else args[::-1]
            if function in _ADDING:
                found = self._add(x, other, in_place=False)
            elif function in _MULTIPLYING:
                found = self._multiply(x, other)
            elif x is not args[0]:
                found = function(other, x._like) if function in _IMITATING else None
            elif function is Tensor.__truediv__ and isinstance(other, (int, float)) and other:
                found = self._multiply(x, 1 / other)
            elif function is Tensor.__iadd__ and self._last_step(x) == "scale":
                found = self._add(x, other, in_place=True)
        return self.run(function, args, kwargs) if found is None else found

    def _last_step(self, x: StandIn) -> str | None:
        """Return the name of the latest step, if x is its result."""
        return self.steps[-1][0] if self.steps and self.steps[-1][3]() is x else None

    def note(self, x: StandIn, name: str, term: Any, in_place: bool = False) -> Any:
        """Add a step to those that x waits for if it can join them, and else start from x."""
        if (self._last_step(x), name) not in (("scale", "rows"), ("rows", "dropout")):
            self.x = self.value(x)
        elif in_place:
            self.steps[-1] = (*self.steps[-1][:3], lambda: None)
        result = x if in_place else self.stand_in(x._like, None)
        version = internals.version(term) if isinstance(term, Tensor) else 0
        self.steps.append((name, term, version, weakref.ref(result)))
        return result

    def _multiply(self, x: StandIn, scale: Any) -> Any:
        like = x._like
        if type(scale) in PLAIN_TYPES and scale.numel() == 1 and scale.ndim <= like.ndim:
            if (scale.dtype, scale.device) == (like.dtype, like.device):
                return self.note(x, "scale", scale.view(()))
        elif isinstance(scale, (int, float)) and type(scale) is not bool:
            return self.note(x, "scale", scale)
        return None

    def _add(self, x: StandIn, rows: Any, in_place: bool) -> Any:
        like = x._like
        if not self.fits(like, rows) or rows.dtype not in FLOATS or rows.device != like.device:
            return None
        # A wider table widens the result, as a float32 one does under autocast.
        if not in_place and (dtype := torch.promote_types(like.dtype, rows.dtype)) != like.dtype:
            x = self.stand_in(like := self.value(x).to(dtype), like)
        return self.note(x, "rows", rows, in_place)

    def fits(self, x: Tensor, rows: Any) -> bool:
        """Return whether the kernel can add these to x."""
        if type(rows) not in PLAIN_TYPES or _remembered_axis(x.shape, rows.shape) is None:
            return False
        return x.stride(-1) == 1 == rows.stride(-1)

    def _dropout(self, x: StandIn, p: float, training: bool, inplace: bool) -> Any:
        if not (training and p):
            return x
        return self.note(x, "dropout", p, inplace) if self._last_step(x) == "rows" else None
