"""The steps of every call on arrays that hold values, in order: check, allocate, plan and launch.

`run` has the steps. It runs on a tape, and so only for the first call of its kind. Whatever must
happen in Python at every call has to go through `tape.call`, `tape.ask` or `tape.effect`.

`execute` is the entry for code that already has a request, with no gradient or trace to keep:

    execute(arguments.add(x=np.zeros((4, 8)), offset=3))
"""

from __future__ import annotations

import logging
from collections.abc import Callable

import numpy as np

from fastpe_kernels.cuda import driver
from fastpe_kernels.plan import Plan, Target
from fastpe_kernels.replay.tape import Tape, TracedObject

from .._arrays import registry
from .._arrays.base import ArrayProxy
from .._arrays.numpy import NUMPY, in_byte_order
from .._call import values
from .._call.names import Array
from .._call.request import Arrays, Layout, Options, Pair, Problem, Request, each_of
from .._plan import lowering, projection, waves
from . import backends, checks, lengths, overlap, proxies, replay, seeds, transfer

_log = logging.getLogger("fastpe.plan")
#: `fastpe warm` adds a function here, which sees each planned call and says whether to launch it.
watchers: list[Callable[[list[Request], list[Plan]], bool]] = []


def _number(array: Array) -> float:
    # PyTorch warns when `float` is given a tensor that needs a gradient.
    return float(array.detach() if registry.is_tensor(array) else array)


def _with_plain_numbers(tape: Tape, problem: Problem, request: Request) -> Request:
    """Replaces a scale or an amplitude that is a 0-d array on the host by its number."""
    factor, name = request.arrays.factor, request.options.name("factor")
    if factor is None or factor.layout.device is not None:
        return request
    value = tape.ask_real(_number, factor)
    values.check_fits(name, value, problem.dtype)
    return request.having(**{name: value}, factor=None)


def _allocate(tape: Tape, problem: Problem, request: Request) -> dict[str, TracedObject]:
    """Returns the results by their fields of `Addresses`, allocating all but a given `out`."""
    like: ArrayProxy = request.like()
    results = {
        "out": request.out or like.library.allocate(tape, problem.shape, problem.dtype, like)
    }
    # Tokens add into this result. The CPU's kernel clears it itself, a level at a time.
    scatters = request.options.operation.combine.scatters
    if scatters and (like.layout.device is not None or 0 in problem.tokens):
        like.library.clear(tape, results["out"])
    for field, layout in problem.extra:
        results[field] = like.library.allocate(tape, layout.shape, layout.dtype, like)
        like.library.clear(tape, results[field])
    return results


def _stream(tape: Tape, like: ArrayProxy) -> object:
    """Returns the CUDA stream to launch on, or 0 on the host.

    If the library's arrays can outlive a reset of the GPU, this also adds a guard, so that a
    recording is not replayed after one.
    """
    if like.layout.device is None:
        return 0
    incarnation = driver.incarnation(like.layout.device)
    if like.library.outlives_a_reset:
        tape.expect(incarnation, driver.incarnation, like.layout.device)
    return like.library.current_stream(tape, like)


def _after_other_streams(tape: Tape, request: Request, stream: object) -> None:
    """Makes the call wait for any array that may still be being written on another stream."""
    like: ArrayProxy = request.like()
    for _, each in request.given():
        is_foreign = each.library is not like.library or each.library.has_stream_in_arrays
        if is_foreign and each is not like and each.layout.device is not None:
            theirs = each.library.current_stream(tape, each)
            tape.call(transfer.wait_for_other, each.layout.device, theirs, stream)


def _target(request: Request) -> Target:
    if request.out is None:
        return Target.FRESH
    in_place = request.options.operation.in_place
    if in_place and overlap.same_elements(request.arrays.source, request.out):
        return Target.IN_PLACE
    return Target.APART


def _plan(
    tape: Tape,
    problem: Problem,
    request: Request,
    results: dict[str, TracedObject],
    decision: lengths.Decision | None,
    stream: object,
) -> Plan:
    options, arrays, device = request.options, request.arrays, request.like().layout.device

    def on_device(host: TracedObject) -> int:
        """Copies a small host array to the GPU, and returns the address of the copy."""
        copy = tape.call(transfer.resident, host, device)
        address: int = tape.ask(transfer.address_on, copy, stream)
        return address

    layouts: dict[str, Layout] = {"out": lowering.contiguous(problem.shape, problem.dtype, device)}
    addresses: dict[str, int] = {}
    for field, each in request.given():
        if field == "seed" and each.layout.device is None:
            is_unsigned = each.layout.dtype == "uint64"  # Other types need no Python to be read.
            addresses["key"] = tape.ask(seeds.key if is_unsigned else type(each.value).item, each)
        elif each.layout.device == device:
            layouts[field], addresses[field] = each.layout, each.address
        else:
            layouts[field] = lowering.contiguous(each.shape, each.layout.dtype, device)
            addresses[field] = on_device(each)
    if projection.is_needed(options, problem, on_gpu=device is not None):
        inputs = arrays.positions, arrays.fourier_weights, arrays.phase
        angles = tape.call(registry.compute, projection.project, *inputs)
        addresses["positions"], layouts["positions"] = proxies.locate(tape, angles)
    for field, result in results.items():
        if result is not request.out:
            addresses[field] = proxies.address_of(tape, result)

    plan = lowering.plan(request, problem, layouts, addresses, _target(request))
    if decision and decision.switch:
        long_rotary, flag = decision.switch
        other = request.having(encoding=long_rotary)
        plan = lowering.switched(
            plan, lowering.plan(other, problem, layouts, addresses, plan.target), flag
        )
    if decision and decision.length is not None:
        arguments = options.encoding, problem.encoded, decision.length, options.backwards
        rates = tape.call(waves.dynamic_rates, *arguments)
        plan = plan._replace(
            rates=proxies.address_of(tape, rates) if device is None else on_device(rates)
        )
    _log.debug("%s", plan)
    return plan


def _run_with_transfer(tape: Tape, problem: Problem, request: Request, out: TracedObject) -> None:
    """Runs a request on a backend that the caller named, other than the kernel for its device."""
    if request.options.backend == "reference":
        tape.effect(transfer.by_reference, problem, request, out)
    elif request.options.backend == "portable":
        tape.effect(transfer.portably, problem, request, out)
    elif request.options.backend == "cpu":
        tape.effect(transfer.through_host, request, out, execute)
    else:
        tape.effect(transfer.through_device, problem, request, out, execute)


def run(tape: Tape, asked: Request | Pair) -> TracedObject:
    """Checks and runs a request, and returns its result or a tuple of several results.

    The request's arrays must be `ArrayProxy`s.
    """
    checked = []
    for each in each_of(asked):
        each = each.having(axis=int(each.options.axis), order=int(each.options.order))
        problem = checks.check(tape, each)
        checked.append((problem, _with_plain_numbers(tape, problem, each)))
    if isinstance(asked, Pair):
        checks.check_alike(*asked)
        checks.check_apart(tape, *asked)
    first = each_of(asked)[0]
    like: ArrayProxy = first.like()
    if first.options.backend == "cuda" and like.layout.device is None:
        tape.call(backends.require_cuda)

    # Allocating comes before any index is read, so that an impossible size fails at once.
    results = [_allocate(tape, *each) for each in checked]
    work = [(p, r, made) for (p, r), made in zip(checked, results, strict=True)]
    work = [(p, r, made) for p, r, made in work if 0 not in (*p.tokens, p.encoded + p.copied)]
    for problem, request, _ in work:
        checks.check_indices(tape, problem, request)
    decision = None
    if work and first.options.encoding._follows_length:
        decision = lengths.decide(tape, *work[0][:2])  # A call has one length, also for q and k.
        work = [(p, r.having(encoding=decision.rotary), made) for p, r, made in work]

    if not backends.runs_on_its_device(first):
        for problem, request, made in work:
            _run_with_transfer(tape, problem, request, made["out"])
    elif work:
        stream = _stream(tape, like)
        for _, request, _ in work:
            _after_other_streams(tape, request, stream)
        plans = [_plan(tape, *each, decision, stream) for each in work]
        if all(watch([request for _, request, _ in work], plans) for watch in watchers):
            backends.launch(tape, plans, like, stream)
    for each in each_of(asked):
        if each.out is not None:
            like.library.written(tape, each.out)
    arrays = [array for made in results for array in made.values()]
    return tape.together(*arrays) if len(arrays) > 1 else arrays[0]


def from_fields(offset: int, out: object, *fields: Array) -> Request:
    """Rebuilds a request that was passed field by field, because native code reads no tuples."""
    count = len(Options._fields)
    return Request(Options(*fields[:count]), Arrays(*fields[count:]), offset, out)


def _fields(request: Request) -> tuple[object, ...]:
    return request.offset, request.out, *request.options, *request.arrays


def _pair_from_fields(*fields: Array) -> Pair:
    half = len(fields) // 2
    return Pair(from_fields(*fields[:half]), from_fields(*fields[half:]))


_SINGLE = replay.Entry(from_fields, lambda miss: miss.record(run))
_PAIR = replay.Entry(_pair_from_fields, lambda miss: miss.record(run))


def _readable(request: Request) -> Request:
    """Converts each of a request's inputs that the kernels cannot use as it is, such as a list."""
    options, like = request.options, request.like()
    converted = {
        field: registry.library_of(each, options.name(field)).readable(each)
        for field, each in request.arrays.given()
    }
    if request.out is not None:
        library = NUMPY if like is None else registry.library_of(like)
        if (own := registry.library_of(request.out, "out")) is not library:
            raise ValueError(
                f"out is a {own.name} array, but {options.like_name(request.arrays)} is "
                f"a {library.name} one: they must be of the same library"
            )
        return Request(options, Arrays(**converted), request.offset, library.writable(request.out))
    return Request(options, Arrays(**converted), request.offset)


def _result_for_caller(request: Request, result: Array) -> Array:
    """Returns the caller's own `out`, or else the result, in the caller's byte order."""
    if isinstance(result, np.ndarray):
        result = in_byte_order(result, request.like() if request.out is None else request.out)
    return result if request.out is None else request.out


def execute(asked: Request | Pair) -> Array:
    """Returns the result of a request on lists or arrays of any library, by replay if it can."""
    if isinstance(asked, Request):
        return _result_for_caller(asked, replay.call(_SINGLE, *_fields(_readable(asked))))
    results = replay.call(_PAIR, *_fields(_readable(asked[0])), *_fields(_readable(asked[1])))
    return tuple(map(_result_for_caller, asked, results))
