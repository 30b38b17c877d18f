"""Choosing the path of a call on tensors.

Launching a kernel directly is fastest, but autograd, torch.func, tracers and tensor subclasses
would not see it happen. So a call takes the cheapest path that all of those in use can follow:

    fastpe.add_positional(x)  # An ordinary tensor: the call is recorded, and later replayed.
    fastpe.add_positional(x.to("mps"))  # There is no kernel, so the portable backend runs it.
    torch.vmap(fastpe.add_positional)(x)  # An autograd function runs it, with its vmap rule.
    make_fx(lambda x: fastpe.add_positional(x))(x)  # The tracer sees an operator.

A call that no recording fits enters at `from_function`, or from an operator at `at_autograd` or
`below_autograd`. A call that torch.compile traces enters at `converted`. The last step,
`autograd.run`, is in that file because derivatives take it too.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._call.names import Array
from .._call.request import Pair, Request, each_of, map_requests
from .._run import pipeline
from .._run.replay import Miss
from . import autograd, internals, onnx, pairs, plain, portable, recording, schemas, tokens
from .state import holds_values, is_exporting_onnx, is_plain, needs_gradient


def from_function(miss: Miss, asked: Request | Pair) -> Array:
    """Run, and if possible record, a call of a public function."""
    if not portable.is_wanted(each_of(asked)[0]):
        if recording.can_record(miss, asked):
            return miss.record(recording.run_guarded)
        if all(holds_values(each) and not needs_gradient(each) for each in plain.tensors(asked)):
            return pipeline.execute(asked)
    return converted(run, asked)


def run(request: Request) -> Tensor:
    """Run a request on plain tensors: for ONNX, on the portable backend, or with a kernel."""
    if is_exporting_onnx():
        result: Tensor = onnx.evaluate(request)
        return result
    if portable.is_inline(request):
        return portable.evaluate(request, autograd.run)
    return autograd.run(request)


def is_one_operator(request: Request) -> bool:
    """Return whether `run` would do no more under torch.compile than call the operator."""
    # A CPU tensor always has a kernel. Testing for that first avoids reading the globals below,
    # each of which would add a guard.
    native = request.like().is_cpu and request.options.backend != "portable"
    return (native or not portable.is_inline(request)) and not internals.transforms_active()


def converted(run_one: Callable[[Request], Tensor], asked: Request | Pair) -> Array:
    """Run a request or a pair that may have an `out`, DTensors or inputs that are not tensors.

    `run_one` is `run`, or what stands for it under torch.compile. It gets only plain tensors.
    """
    exports = run_one is run and is_exporting_onnx()
    first, is_pair, sharded = each_of(asked)[0], isinstance(asked, Pair), plain.is_sharded(asked)
    inline = run_one is run and portable.is_inline(first)
    requests = plain.inputs(asked, keeps_host=inline and not (sharded or exports))
    if sharded:
        results = [plain.by_shards(each, run_one) for each in requests]
    elif is_pair and exports:
        results = list(onnx.evaluate(Pair(*requests)))
    elif is_pair and not (inline or first.options.apart) and is_one_operator(requests[0]):
        results = list(schemas.call_pair_operator(*Pair(*requests).joined()))
    else:
        results = [run_one(each) for each in requests]
    return plain.outputs(asked, results)


def at_autograd(miss: Miss) -> Tensor | tuple[Tensor, ...]:
    """Run a call that fits no recording, at the dispatcher's autograd key.

    It is recorded here if possible, so that a replay skips the second trip through the dispatcher.
    """
    asked = miss.request()
    if is_exporting_onnx():
        # A program that holds our operator is being traced again for ONNX. Without a tracer, the
        # exporter is only asking for the results' shapes.
        is_traced = get_proxy_mode() is not None or internals.is_tracing()
        result: Tensor = (
            onnx.evaluate(asked, onnx.node) if is_traced else map_requests(tokens.empty, asked)
        )
        return result
    if not portable.is_wanted(each_of(asked)[0]) and recording.can_record(miss, asked):
        return miss.record(recording.run_guarded)
    return _unrecorded_pair(asked) if isinstance(asked, Pair) else _unrecorded(asked)


def below_autograd(miss: Miss) -> Tensor | tuple[Tensor, ...]:
    """Run a call that fits no recording, below autograd. Calls in inference mode start here."""
    asked = miss.request()
    if portable.is_wanted(each_of(asked)[0]):
        return map_requests(lambda each: portable.evaluate(each, pipeline.execute), asked)
    return miss.record(pipeline.run) if miss.can_record(asked) else pipeline.execute(asked)


def _unrecorded_pair(pair: Pair) -> Tensor | tuple[Tensor, ...]:
    """Rotate q and k at the autograd key, without a recording: together if possible, else apart."""
    if portable.is_wanted(pair.queries) or not pairs.can_join(pair):
        return tuple(map(_unrecorded, pair))
    queries, keys = pair.joined()
    if any(each is not None and needs_gradient(each) for each in (keys, *queries.arrays)):
        return pairs.differentiably(pair)
    with internals.below_autograd():
        return schemas.call_pair_operator(queries, keys)


def _unrecorded(request: Request) -> Tensor:
    """Run a request at the autograd key, without a recording."""
    if portable.is_inline(request):
        return portable.evaluate(request, autograd.run)
    # While a graph is traced, a tensor may have a tangent that `needs_gradient` cannot see.
    varies = any(a is not None and (needs_gradient(a) or not is_plain(a)) for a in request.arrays)
    if varies and request.options.operation.derivative is not None:
        return autograd.differentiably(request)
    with internals.below_autograd():
        return schemas.call_operator(request)
