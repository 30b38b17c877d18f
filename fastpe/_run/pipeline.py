"""The steps of every call, in order: check, allocate, plan and launch.

This runs on a tape, and so only for the first call of its kind. What must happen in Python at every
call goes through `tape.call`, `tape.ask` or `tape.effect`.
"""

from __future__ import annotations

from collections.abc import Callable

from fastpe_kernels.cuda import driver
from fastpe_kernels.plan import Call, Target
from fastpe_kernels.replay.tape import Held, Tape

from .._arrays import registry
from .._arrays.base import Operand
from .._call import shapes
from .._call.names import Array
from .._call.request import Arrays, Layout, Problem, Request
from .._plan import lowering, projection
from . import backends, checks, indices, operands, transfer

Execute = Callable[[Request], Array]


def _at_its_length(problem: Problem, request: Request, execute: Execute) -> Array:
    return execute(indices.at_its_length(problem, request))


def _stream(tape: Tape, like: Operand, device: int) -> Held:
    incarnation = driver.incarnation(device)
    if like.library.outlives_a_reset:
        tape.expect(incarnation, driver.incarnation, device)
    return tape.call(like.library.stream, like)


def _launch(tape: Tape, problem: Problem, request: Request, result: Held, target: Target) -> None:
    options, arrays = request.options, request.arrays
    like: Operand = request.leading_array()
    device = like.layout.device
    stream = 0 if device is None else _stream(tape, like, device)

    layouts: dict[str, Layout] = {}
    addresses: dict[str, int] = {}
    for field, each in arrays._asdict().items():
        if each is not None and each.layout.device == device:
            layouts[field], addresses[field] = each.layout, each.address
        elif each is not None:  # a small host argument beside data on a GPU
            copy = tape.call(transfer.resident, each, device)
            layouts[field] = lowering.contiguous(each.shape, each.layout.dtype, device)
            addresses[field] = tape.ask(transfer.address_on, copy, stream)
    if projection.is_needed(options, problem, on_gpu=device is not None):
        inputs = arrays.positions, arrays.table, arrays.phase
        angles = tape.call(registry.compute, projection.project, *inputs)
        addresses["positions"], layouts["positions"] = operands.locate(tape, angles)
    if lowering.copies_points(options, problem):
        addresses["source"] = addresses["positions"]

    if request.out is None:
        out = lowering.contiguous(problem.shape, problem.dtype, device)
        addresses["out"] = operands.address_of(tape, result)
    else:
        out, addresses["out"] = request.out.layout, request.out.address
    plan = lowering.plan(options, problem, Arrays(**layouts), out, target)
    call = Call(request.offset + lowering.start(options), **addresses)
    backends.launch(tape, plan, call, device, stream, registry.is_tensor(like.value))


def perform(tape: Tape, request: Request, execute: Execute) -> Held:
    """`execute` runs the request that this one turns into, if it is for another place or length."""
    request = request.having(axis=int(request.options.axis), order=int(request.options.order))
    problem, target = checks.check(tape, request)
    options, like = request.options, request.leading_array()
    on_gpu = like.layout.device is not None
    if options.backend == "cuda" and not on_gpu:
        tape.call(backends.require_cuda)
    empty = 0 in problem.shape
    if shapes.follows_length(options.encoding) and not empty:
        return tape.effect(_at_its_length, problem, request, execute)

    result: Held = request.out or like.library.allocate(tape, problem.shape, problem.dtype, like)
    if empty:
        pass
    elif options.backend == "reference":
        tape.effect(transfer.by_reference, problem, request, result)
    elif options.backend == "cpu" and on_gpu:
        tape.effect(transfer.through_host, request, result, execute)
    elif options.backend == "cuda" and not on_gpu:
        tape.effect(transfer.through_device, problem, request, result, execute)
    else:
        _launch(tape, problem, request, result, target)
    if request.out is not None:
        like.library.written(tape, request.out)
    return result
