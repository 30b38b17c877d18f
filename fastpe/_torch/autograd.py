"""The autograd functions, which make every operation differentiable.

A kernel writes its result through a raw address, so autograd cannot see how it depends on the
inputs. A `torch.autograd.Function` has to say so. All operations share the functions here, and
differ only in their `Rule` from `derivatives`, which has a vjp, a jvp and the inputs to save:

    x = torch.randn(2, 16, 64, requires_grad=True)
    y = fastpe.apply_rotary(x)  # The rule needs no x for x's gradient, so x is not saved.
    y.sum().backward()  # `_backward` calls the rule's vjp, which rotates the gradient back.

There are three functions, because each feature costs time at every call. `_Replayed` has only a
backward pass, `_Differentiable` adds forward mode, and `_Transformable` adds torch.func.
"""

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
from .._call.request import Arrays, Layout, Options, Request
from .._run.pipeline import execute, execute_ready
from . import batching, derivatives, internals
from .derivatives.saved import Rule, SavedCall
from .schemas import call_operator
from .state import holds_values, needs_gradient, refuse_transformed_export, watched

# The `ctx` of an autograd function. It takes any attribute, so it has no narrower type.
Context = Any


class Settings:
    """A request's options and offset, as one argument that torch.func does not look inside."""

    __slots__ = ("offset", "options")

    def __init__(self, options: Options, offset: int) -> None:
        self.options, self.offset = options, offset

    def request(self, arrays: tuple[Tensor | None, ...]) -> Request:
        return Request(self.options, Arrays(*arrays), self.offset)


def _forward(settings: Settings, *arrays: Tensor | None) -> Tensor:
    """Run the kernel, or call the operator if the tensors are traced or no kernel can read them."""
    request = settings.request(arrays)
    if all(each is None or (holds_values(each) and has_kernels(each)) for each in arrays):
        result: Tensor = execute(request)
        return result
    with internals.below_autograd():
        return call_operator(request)


def _wanted_fields(needs_input_grad: tuple[bool, ...]) -> list[str]:
    """Return the fields of `Arrays` whose gradients autograd asks for."""
    _settings, *needs = needs_input_grad
    return [field for field, needed in zip(Arrays._fields, needs, strict=False) if needed]


@functools.cache
def _inputs_to_save(rule: Rule, needs_input_grad: tuple[bool, ...]) -> tuple[bool, ...]:
    """Return whether the backward pass needs each input, or an empty tuple if it needs none."""
    keeps = rule.keeps
    names = {name for field in _wanted_fields(needs_input_grad) for name in keeps.get(field, ())}
    kept = tuple(field in names for field in Arrays._fields[: len(needs_input_grad) - 1])
    return kept if any(kept) else ()


def _save_for_backward(ctx: Context, settings: Settings, arrays: tuple[Tensor | None, ...]) -> None:
    """Save the settings, each input's shape and dtype, and the inputs that the vjp will read."""
    ctx.call = settings, [each if each is None else (each.shape, each.dtype) for each in arrays]
    ctx.set_materialize_grads(False)
    if kept := _inputs_to_save(derivatives.rule(settings.options), ctx.needs_input_grad):
        ctx.save_for_backward(*[a if k else None for a, k in zip(arrays, kept, strict=False)])


def _setup(
    ctx: Context, inputs: tuple[Settings, *tuple[Tensor | None, ...]], output: Tensor | None = None
) -> None:
    """Save what the backward pass needs, and every input for forward mode."""
    settings, *arrays = inputs
    _save_for_backward(ctx, settings, tuple(arrays))
    ctx.save_for_forward(*arrays)  # PyTorch releases these as soon as the call returns.


def _layout(shape: torch.Size, dtype: torch.dtype) -> Layout:
    return Layout(tuple(shape), short_name(dtype))


def _saved_call(ctx: Context, arrays: tuple[Tensor | None, ...]) -> SavedCall:
    """Rebuild the forward call for a rule, with its channels last. Unsaved `arrays` are None."""
    settings, described = ctx.call
    layouts = Arrays(*(each and _layout(*each) for each in described))
    # A backend that the caller named applies only to the forward call. Derivatives run where the
    # data is.
    request = settings.request(arrays).having(backend=None)
    problem = shapes.check(request.options, layouts)
    layouts = views.layouts(layouts, problem.channel_axis)
    plain = problem._replace(shape=views.channels_last(problem.shape, problem.channel_axis))
    return SavedCall(views.normalized(problem, request), plain, layouts, run)


def _in_use(ctx: Context, saved: SavedCall, wanted: list[str]) -> list[str]:
    """Return those of the wanted gradients that the running backward pass goes on to use.

    `torch.autograd.grad(y, points)` has no use for that of a table, though the table requires one.
    """
    if watched():
        return wanted
    nodes = dict(zip(dict(saved.layouts.given()), ctx.next_functions, strict=True))
    return [field for field in wanted if internals.will_run(nodes[field][0])]


def _backward(ctx: Context, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    found = {}
    if gradient is not None:
        saved = _saved_call(ctx, ctx.saved_tensors)
        rule, wanted = derivatives.rule(saved.request.options), _wanted_fields(ctx.needs_input_grad)
        if rule.is_costly and len(wanted) > 1:
            wanted = _in_use(ctx, saved, wanted)
        with torch.autocast("cuda" if gradient.is_cuda else "cpu", enabled=False):
            axis = saved.problem.channel_axis
            found = rule.vjp(saved, views.move_channels_last(gradient, axis), wanted)
        if "source" in found:
            found["source"] = views.move_channels_back(found["source"], axis)
        if "table" in found:
            found["table"] = found["table"].reshape(Arrays(*ctx.call[1]).table[0])
    # The settings get no gradient. Autograd casts each of the others to its input's dtype.
    gradients = None, *map(found.get, Arrays._fields)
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
        return views.move_channels_back(tangent, saved.problem.channel_axis).contiguous()


class _Replayed(torch.autograd.Function):
    """The cheapest function, which recordings call. It has no jvp, and converts no input.

    The recording's guards have already shown that forward mode is off, and that the kernels can use
    each tensor as it is.
    """

    @staticmethod
    def forward(ctx: Context, settings: Settings, *arrays: Tensor | None) -> Tensor:
        _save_for_backward(ctx, settings, arrays)
        return execute_ready(settings.options, settings.offset, *arrays)

    backward = staticmethod(_backward)


class _Differentiable(torch.autograd.Function):
    """The function for backward and forward mode outside torch.func.

    It has no `setup_context`, because that would make `apply` bind its arguments on every call.
    """

    @staticmethod
    def forward(ctx: Context, *inputs: Array) -> Tensor:
        _setup(ctx, inputs)
        return _forward(*inputs)

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class _Transformable(torch.autograd.Function):
    """The function for torch.func's transforms, which need `setup_context` and a `vmap` rule."""

    forward = staticmethod(_forward)
    setup_context = staticmethod(_setup)
    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)

    @staticmethod
    def vmap(
        info: batching.Info,
        dims: tuple[int | None, ...],
        settings: Settings,
        *arrays: Tensor | None,
    ) -> tuple[Tensor, int]:
        _settings, *of_arrays = dims
        request = settings.request(arrays)
        return batching.mapped(request, Arrays(*of_arrays), info.batch_size, run), 0


#: This is called as `apply_replayed(settings, *arrays)`. The arrays are in the order of the fields
#: of `Arrays`, and any trailing Nones may be left out.
apply_replayed = internals.bare_apply(_Replayed)


def differentiably(request: Request) -> Tensor:
    """Run a request through the autograd function that suits the active transforms."""
    refuse_transformed_export()
    function = _Transformable if internals.transforms_active() else _Differentiable
    result: Tensor = function.apply(Settings(request.options, request.offset), *request.arrays)
    return result


def run(request: Request) -> Tensor:
    """Run a request on tensors with no `out`, by the cheapest path that PyTorch can follow.

    A tracer gets the operator, autograd and torch.func get an autograd function, and any other call
    goes straight to the kernel.
    """
    if torch.compiler.is_dynamo_compiling():
        return call_operator(request)
    tensors = [each for each in request.arrays if each is not None]
    if not all(holds_values(each) and has_kernels(each) for each in tensors):
        transformed = internals.transforms_active() and not internals.is_tracing()
        return differentiably(request) if transformed else call_operator(request)
    result: Tensor = (differentiably if any(map(needs_gradient, tensors)) else execute)(request)
    return result
