"""The registered operators and autograd functions: one mechanism for every operation.

To join, an operation needs a `Rule` in `derivatives`. Exported programs store the operators' names
and schema, so those may only gain arguments that have defaults.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _shapes, _spec
from .._execute import execute
from .._request import Arrays, Options, Request
from . import batching, derivatives, tokens
from .library import holds_values, is_plain, needs_gradient, transforms_active

_SCHEMA = (
    "(Tensor? source, Tensor? table, Tensor? positions, Tensor? ids, Tensor? mask, "
    "Tensor? offsets, Tensor? phase, SymInt offset, str? encoding, float scale, int axis, "
    "SymInt? width, str? dtype, int order, int? padding_idx, str? backend) -> Tensor"
)
_COUNT = len(Arrays._fields)
_library = torch.library.Library("fastpe", "DEF")


def arguments(request: Request) -> tuple[Any, ...]:
    encoding = request.options.encoding
    text = None if encoding is None else encoding._text
    return (*request.arrays, request.offset, text, *request.options[2:])


def request_from(operation: str, *given: Any) -> Request:
    offset, text, *rest = given[_COUNT:]
    options = Options(operation, text and _spec.parse(text), *rest)
    return Request(options, Arrays(*given[:_COUNT]), offset)


def call_operator(request: Request) -> Tensor:
    result: Tensor = getattr(torch.ops.fastpe, request.options.operation)(*arguments(request))
    return result


class _Settings:
    """A request less its arrays, as one argument that torch.func does not look inside."""

    def __init__(self, request: Request) -> None:
        self.options, self.offset = request.options, request.offset

    def request(self, arrays: Any) -> Request:
        return Request(self.options, Arrays(*arrays), self.offset)


def _forward(settings: _Settings, *arrays: Any) -> Tensor:
    request = settings.request(arrays)
    if all(each is None or holds_values(each) for each in arrays):
        result: Tensor = execute(request)
        return result
    with torch._C._AutoDispatchBelowAutograd():
        return call_operator(request)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Any = None) -> None:
    ctx.settings, arrays = inputs[0], Arrays(*inputs[1:])
    ctx.layouts = tokens.layouts(arrays)
    ctx.set_materialize_grads(False)
    kept = derivatives.saved(ctx.settings.options.operation, _wanted(ctx))
    ctx.save_for_backward(*(a if name in kept else None for name, a in arrays._asdict().items()))
    ctx.save_for_forward(*arrays)  # released as soon as the call returns


def _wanted(ctx: Any) -> list[str]:
    return [name for name, n in zip(Arrays._fields, ctx.needs_input_grad[1:], strict=False) if n]


def _site(ctx: Any, arrays: Any) -> derivatives.Site:
    # A backend that was forced applies to the call itself, and derivatives run where the data is.
    request = ctx.settings.request(arrays).having(backend=None)
    return derivatives.Site(request, _shapes.check(request.options, ctx.layouts), ctx.layouts)


def _backward(ctx: Any, gradient: Tensor | None) -> tuple[Any, ...]:
    if gradient is None:
        return (None,) * (1 + _COUNT)
    with torch.autocast("cuda" if gradient.is_cuda else "cpu", enabled=False):
        found = derivatives.pull(_site(ctx, ctx.saved_tensors), gradient, _wanted(ctx))
    return None, *map(found.get, Arrays._fields)  # the engine casts each to its input's dtype


def _jvp(ctx: Any, _settings: None, *given: Any) -> Tensor:
    # PyTorch calls this with forward mode off, which would silently zero an enclosing jvp's
    # derivative. So turn it on, with this level's own tangents taken off the inputs.
    primals = [
        a if a is None else forward_ad.unpack_dual(a, level=0).primal for a in ctx.saved_tensors
    ]
    tangents = Arrays(*(t if t is not None and t.is_floating_point() else None for t in given))
    on_gpu = any(each is not None and each.is_cuda for each in primals)
    with (
        forward_ad._set_fwd_grad_enabled(True),
        torch.autocast("cuda" if on_gpu else "cpu", enabled=False),
    ):
        return derivatives.push(_site(ctx, primals), tangents)


class _Differentiable(torch.autograd.Function):
    """Without `setup_context`, for which `apply` would bind its arguments on every call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _setup(ctx, inputs)
        return _forward(*inputs)

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class _Transformable(torch.autograd.Function):
    forward = staticmethod(_forward)
    setup_context = staticmethod(_setup)
    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)

    @staticmethod
    def vmap(info: Any, dims: Any, settings: _Settings, *arrays: Any) -> tuple[Tensor, int]:
        return batching.mapped(settings.request(arrays), Arrays(*dims[1:]), info.batch_size), 0


def differentiably(request: Request) -> Tensor:
    function = _Transformable if transforms_active() else _Differentiable
    result: Tensor = function.apply(_Settings(request), *request.arrays)
    return result


def _kernel(operation: str, *given: Any) -> Tensor:
    result: Tensor = execute(request_from(operation, *given))
    return result


def _fake(operation: str, *given: Any) -> Tensor:
    request = request_from(operation, *given)
    problem = tokens.problem_of(request)
    like: Tensor = getattr(request.arrays, request.options.leader(request.arrays))
    return like.new_empty(problem.shape, dtype=getattr(torch, problem.dtype))


def _autograd(operation: str, *given: Any) -> Tensor:
    request = request_from(operation, *given)
    # While a graph is traced, a tensor may have a tangent that `needs_gradient` cannot see.
    varies = any(a is not None and (needs_gradient(a) or not is_plain(a)) for a in request.arrays)
    if varies and operation in derivatives.RULES:  # a pullback is only ever the last derivative
        return differentiably(request)
    with torch._C._AutoDispatchBelowAutograd():
        return call_operator(request)


def _vmap(operation: str, info: Any, dims: Any, *given: Any) -> tuple[Tensor, int]:
    request = request_from(operation, *given)
    return batching.mapped(request, Arrays(*dims[:_COUNT]), info.batch_size), 0


for _name in (*derivatives.RULES, "pullback"):
    _library.define(_name + _SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(_name, functools.partial(_kernel, _name), "CompositeExplicitAutograd")
    _library.impl(_name, functools.partial(_autograd, _name), "Autograd")
    torch.library.register_fake(f"fastpe::{_name}", functools.partial(_fake, _name), lib=_library)
    torch.library.register_vmap(f"fastpe::{_name}", functools.partial(_vmap, _name), lib=_library)
