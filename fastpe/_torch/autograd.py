"""The autograd functions: one mechanism for every operation, over the rules in `derivatives`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._arrays.dtypes import short_name
from .._arrays.torch import has_kernels
from .._call import shapes, views
from .._call.names import Array
from .._call.request import Arrays, Layout, Operation, Options, Request
from .._run.pipeline import execute, execute_ready
from . import batching, derivatives, internals
from .derivatives.saved import SavedCall
from .schemas import call_operator
from .state import holds_values, needs_gradient

Context = Any  # PyTorch's, which takes any attribute


class Settings:
    """A request less its arrays, as one argument that torch.func does not look inside."""

    __slots__ = ("offset", "options")

    def __init__(self, options: Options, offset: int) -> None:
        self.options, self.offset = options, offset

    def request(self, arrays: tuple[Array, ...]) -> Request:
        return Request(self.options, Arrays(*arrays), self.offset)


def _forward(settings: Settings, *arrays: Array) -> Tensor:
    request = settings.request(arrays)
    if all(each is None or (holds_values(each) and has_kernels(each)) for each in arrays):
        result: Tensor = execute(request)
        return result
    with internals.below_autograd():
        return call_operator(request)


def _wanted(needs_input_grad: tuple[bool, ...]) -> list[str]:
    _settings, *needs = needs_input_grad
    return [field for field, needed in zip(Arrays._fields, needs, strict=False) if needed]


@functools.cache
def _kept(operation: Operation, needs_input_grad: tuple[bool, ...]) -> tuple[bool, ...]:
    """For each input, whether the backward pass needs it. Empty if it needs none."""
    keeps = derivatives.rule(operation).keeps
    names = {name for field in _wanted(needs_input_grad) for name in keeps.get(field, ())}
    return tuple(field in names for field in Arrays._fields) if names else ()


def _remember(ctx: Context, settings: Settings, arrays: tuple[Array, ...]) -> None:
    ctx.call = settings, [each if each is None else (each.shape, each.dtype) for each in arrays]
    ctx.set_materialize_grads(False)
    if kept := _kept(settings.options.operation, ctx.needs_input_grad):
        ctx.save_for_backward(*[a if k else None for a, k in zip(arrays, kept, strict=False)])


def _setup(ctx: Context, inputs: tuple[Array, ...], output: Tensor | None = None) -> None:
    settings, *arrays = inputs
    _remember(ctx, settings, tuple(arrays))
    ctx.save_for_forward(*arrays)  # released as soon as the call returns


def _layout(shape: torch.Size, dtype: torch.dtype) -> Layout:
    return Layout(tuple(shape), short_name(dtype))


def _saved_call(ctx: Context, arrays: tuple[Array, ...]) -> SavedCall:
    settings, described = ctx.call
    layouts = Arrays(*(each and _layout(*each) for each in described))
    # A backend that was forced applies to the call itself, and derivatives run where the data is.
    request = settings.request(arrays).having(backend=None)
    problem = shapes.check(request.options, layouts)
    layouts = views.layouts(layouts, problem.channel_axis)
    plain = problem._replace(shape=views.channels_last(problem.shape, problem.channel_axis))
    return SavedCall(views.plain(problem, request), plain, layouts, run)


def _backward(ctx: Context, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    found = {}
    if gradient is not None:
        saved = _saved_call(ctx, ctx.saved_tensors)
        vjp = derivatives.rule(saved.request.options.operation).vjp
        with torch.autocast("cuda" if gradient.is_cuda else "cpu", enabled=False):
            axis = saved.problem.channel_axis
            found = vjp(saved, views.last(gradient, axis), _wanted(ctx.needs_input_grad))
        if "source" in found:
            found["source"] = views.back(found["source"], axis)
        if "table" in found:
            found["table"] = found["table"].reshape(Arrays(*ctx.call[1]).table[0])
    gradients = None, *map(found.get, Arrays._fields)  # the engine casts each to its input's dtype
    return gradients[: len(ctx.needs_input_grad)]


def _jvp(ctx: Context, _settings: None, *given: Tensor | None) -> Tensor:
    # PyTorch calls this with forward mode off, which would silently zero an enclosing jvp's
    # derivative. So turn it on, with this level's own tangents taken off the inputs.
    primals = tuple(
        a if a is None else forward_ad.unpack_dual(a, level=0).primal for a in ctx.saved_tensors
    )
    tangents = Arrays(*(t if t is not None and t.is_floating_point() else None for t in given))
    on_gpu = any(each is not None and each.is_cuda for each in primals)
    with internals.forward_mode(True), torch.autocast("cuda" if on_gpu else "cpu", enabled=False):
        saved = _saved_call(ctx, primals)
        tangent = derivatives.jvp(saved, views.arrays(saved.problem, tangents))
        return views.back(tangent, saved.problem.channel_axis).contiguous()


class _Replayed(torch.autograd.Function):
    """For tensors that `is_ready`, outside forward mode, as a recording's guards have shown."""

    @staticmethod
    def forward(ctx: Context, settings: Settings, *arrays: Array) -> Array:
        _remember(ctx, settings, arrays)
        return execute_ready(settings.options, settings.offset, *arrays)

    backward = staticmethod(_backward)


class _Differentiable(torch.autograd.Function):
    """Without `setup_context`, for which `apply` would bind its arguments on every call."""

    @staticmethod
    def forward(ctx: Context, *inputs: Array) -> Tensor:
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
    def vmap(
        info: batching.Info, dims: tuple[int | None, ...], settings: Settings, *arrays: Array
    ) -> tuple[Tensor, int]:
        _settings, *of_arrays = dims
        request = settings.request(arrays)
        return batching.mapped(request, Arrays(*of_arrays), info.batch_size, run), 0


#: `(settings, *the first few of Arrays' fields)`.
apply_replayed = internals.bare_apply(_Replayed)


def differentiably(request: Request) -> Tensor:
    function = _Transformable if internals.transforms_active() else _Differentiable
    result: Tensor = function.apply(Settings(request.options, request.offset), *request.arrays)
    return result


def run(request: Request) -> Tensor:
    """A request on tensors with no `out`, by the cheapest way that all who watch it can follow."""
    if torch.compiler.is_dynamo_compiling():
        return call_operator(request)
    tensors = [each for each in request.arrays if each is not None]
    if not all(holds_values(each) and has_kernels(each) for each in tensors):
        transformed = internals.transforms_active() and not internals.is_tracing()
        return differentiably(request) if transformed else call_operator(request)
    result: Tensor = (differentiably if any(map(needs_gradient, tensors)) else execute)(request)
    return result
