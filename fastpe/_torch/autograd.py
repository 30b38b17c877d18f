"""The autograd functions, which make every operation differentiable.

A kernel writes its result through a raw address, so autograd cannot see how it depends on the
inputs. A `torch.autograd.Function` has to say so. All operations share the functions here, and
differ only in their `Rule` from `derivatives`, which has a vjp, a jvp and the inputs to save:

    x = torch.randn(2, 16, 64, requires_grad=True)
    y = fastpe.apply_rotary(x)  # The rule needs no x for x's gradient, so x is not saved.
    y.sum().backward()  # `_backward` calls the rule's vjp, which rotates the gradient back.

A backward pass is decided once for each kind of call. Its shapes are checked only once, and
each kernel that a rule asks for through `SavedCall.derived` is replayed, so no request is built.

There are three functions, because each feature costs time at every call. `Replayed` has only a
backward pass, `_Differentiable` adds forward mode, and `_Transformable` adds torch.func.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastpe_kernels.replay.tape import Tape, TracedObject

from .._arrays.dtypes import short_name
from .._arrays.torch import has_kernels
from .._call import shapes, views
from .._call.names import Array
from .._call.request import Arrays, Layout, Operation, Options, Pair, Request
from .._run import pipeline, replay
from .._run.pipeline import execute
from .._run.replay import Entry, Miss
from . import batching, derivatives, guards, internals
from .derivatives.saved import Derivation, Rule, SavedCall, is_final
from .schemas import call_operator, call_pair_operator
from .state import (
    autocast_dtype,
    holds_values,
    needs_gradient,
    refuse_transformed_export,
    watched,
)

# The `ctx` of an autograd function. It takes any attribute, so it has no narrower type.
Context = Any
#: The shape and the dtype of each input, in the order of `Arrays`.
Described = tuple[tuple[torch.Size, torch.dtype] | None, ...]
#: A call's options, its offset, its inputs, and the fields of those that need a gradient.
Call = tuple[Options, int, Described, tuple[str, ...]]
_NOTHING = Arrays()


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


def to_save(operation: Operation, wanted: Sequence[str], arrays: Arrays) -> dict[str, Array]:
    """Return the inputs that the backward pass reads for the wanted gradients, by their fields."""
    keeps = derivatives.rule(operation).keeps
    names = {name for field in wanted for name in keeps.get(field, ())}
    return {field: each for field, each in arrays.given() if field in names}


def described(arrays: Sequence[Array]) -> Described:
    return tuple([each if each is None else (each.shape, each.dtype) for each in arrays])


def _setup(
    ctx: Context, inputs: tuple[Settings, *tuple[Tensor | None, ...]], output: Tensor | None = None
) -> None:
    """Save what the backward pass needs, and every input for forward mode."""
    settings, *arrays = inputs
    wanted = tuple(itertools.compress(Arrays._fields, ctx.needs_input_grad[1:]))
    kept = to_save(settings.options.operation, wanted, Arrays(*arrays))
    ctx.call = settings.options, settings.offset, described(arrays), wanted
    ctx.fields, ctx.kept = Arrays._fields, tuple(kept)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*kept.values())
    ctx.save_for_forward(*arrays)  # PyTorch releases these as soon as the call returns.


def _run_guarded(tape: Tape, asked: Request | Pair) -> TracedObject:
    guards.guard(tape, asked)
    tape.expect(False, torch.is_grad_enabled)
    return pipeline.run(tape, asked)


def _run_each(asked: Request | Pair) -> Array:
    return call_pair_operator(*asked.joined()) if isinstance(asked, Pair) else run(asked)


def _route(miss: Miss) -> Array:
    asked = miss.request()
    return miss.record(_run_guarded) if is_final() and miss.can_record(asked) else _run_each(asked)


@functools.cache
def _entry(derivation: Derivation, count: int) -> Entry:
    """Return the entry whose arguments are `count` for the derivation, and then a request's."""

    def parse(*given: Array) -> Request | Pair:
        return derivation(
            pipeline.from_fields(given[count], None, *given[count + 1 :]), *given[:count]
        )

    return Entry(parse, _route)


def replayed(
    derivation: Derivation, options: Options, offset: int, arrays: Sequence[Array], *more: Array
) -> Array:
    """Run `derivation(request, *more)`, by a replay unless the result will be differentiated."""
    if torch.compiler.is_dynamo_compiling():
        return _run_each(derivation(Request(options, Arrays(*arrays), offset), *more))
    return replay.call(_entry(derivation, len(more)), *more, offset, *options, *arrays)


def _decide(options: Options, inputs: Described) -> tuple[SavedCall, Rule, bool]:
    """Return a call with no offset or arrays, its rule, and whether that needs views of them."""
    given = Arrays(*(each and Layout(tuple(each[0]), short_name(each[1])) for each in inputs))
    problem = shapes.check(options, given)
    layouts = views.layouts(given, problem.channel_axis)
    # A backend that the caller named applies only to the forward call. Derivatives run where the
    # data is.
    own = views.options_for(problem, options._replace(backend=None))
    plain = problem._replace(shape=views.channels_last(problem.shape, problem.channel_axis))
    saved = SavedCall(own, 0, _NOTHING, plain, layouts, run, replayed)
    return saved, derivatives.rule(options.operation), layouts is not given


_remembered = functools.lru_cache(maxsize=4096)(_decide)


def gradients(
    call: Call, arrays: Arrays, gradient: Tensor, ctx: Context = None
) -> dict[str, Tensor]:
    """Return the gradients of a call's inputs by their fields, given its saved `arrays`."""
    if internals.any_autocast() and autocast_dtype(gradient) is not None:
        with torch.autocast("cuda" if gradient.is_cuda else "cpu", enabled=False):
            return gradients(call, arrays, gradient, ctx)
    options, offset, inputs, wanted = call
    try:
        saved, rule, is_viewed = _remembered(options, inputs)
    except TypeError:  # A symbolic size cannot be a key.
        saved, rule, is_viewed = _decide(options, inputs)
    if arrays is not _NOTHING or type(offset) is not int or offset:
        arrays = views.arrays(saved.problem, arrays) if is_viewed else arrays
        saved = SavedCall(saved.options, offset, arrays, *saved[3:])
    if rule.is_costly and len(wanted) > 1 and not watched():
        # `torch.autograd.grad(y, points)` has no use for a table's gradient, though it needs one.
        tensors = (field for field in ctx.fields if getattr(saved.layouts, field) is not None)
        nodes = dict(zip(tensors, ctx.next_functions, strict=True))
        wanted = tuple(field for field in wanted if internals.will_run(nodes[field][0]))
    if not is_viewed:
        return rule.vjp(saved, gradient, wanted)
    axis = saved.problem.channel_axis
    found = rule.vjp(saved, views.move_channels_last(gradient, axis), wanted)
    if "source" in wanted:
        found["source"] = views.move_channels_back(found["source"], axis)
    if "table" in wanted:
        found["table"] = found["table"].reshape(Arrays(*inputs).table[0])
    return found


def _backward(ctx: Context, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    """`ctx.fields` names the function's arrays, and `ctx.kept` the saved ones."""
    found, kept = {}, ctx.kept
    if gradient is not None:
        arrays = Arrays(**dict(zip(kept, ctx.saved_tensors))) if kept else _NOTHING  # noqa: B905
        found = gradients(ctx.call, arrays, gradient, ctx)
    # The settings get no gradient. Autograd casts each of the others to its input's dtype.
    return None, *map(found.get, ctx.fields)


def _jvp(ctx: Context, _settings: None, *given: Tensor | None) -> Tensor:
    # PyTorch calls this with forward mode off, which would silently zero an enclosing jvp's
    # derivative. So turn it on, with this level's own tangents taken off the inputs.
    primals = tuple(
        a if a is None else forward_ad.unpack_dual(a, level=0).primal for a in ctx.saved_tensors
    )
    tangents = Arrays(*(t if t is not None and t.is_floating_point() else None for t in given))
    on_gpu = any(each is not None and each.is_cuda for each in primals)
    with internals.forward_mode(True), torch.autocast("cuda" if on_gpu else "cpu", enabled=False):
        options, offset, inputs, _ = ctx.call
        saved = _decide(options, inputs)[0]
        saved = saved._replace(offset=offset, arrays=views.arrays(saved.problem, Arrays(*primals)))
        tangent = derivatives.jvp(saved, views.arrays(saved.problem, tangents))
        return views.move_channels_back(tangent, saved.problem.channel_axis).contiguous()


class Replayed(torch.autograd.Function):
    """The cheapest function, which recordings call once they have launched the kernel.

    It has no jvp, since a recording's guards have shown that forward mode is off.
    """

    @staticmethod
    def forward(ctx: Context, done: tuple[Any, ...], *_: Tensor) -> Any:
        ctx.call, ctx.fields, ctx.kept, saved, result = done
        ctx.set_materialize_grads(False)
        if saved:
            ctx.save_for_backward(*saved)
        return result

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


def tied(
    call: Call, arrays: dict[str, Array], kept: dict[str, Array], result: Array
) -> tuple[Any, ...]:
    """Return the arguments with which `apply_replayed` ties a finished result to its inputs.

    They have only the inputs that need a gradient, because each argument costs half a microsecond.
    """
    *_, wanted = call
    return (call, wanted, tuple(kept), tuple(kept.values()), result), *map(arrays.get, wanted)


apply_replayed = internals.bare_apply(Replayed)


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
