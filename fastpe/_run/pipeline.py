"""The steps of every call, in order: check, allocate, plan and launch.

This runs on a tape, and so only for the first call of its kind. What must happen in Python at every
call goes through `tape.call`, `tape.ask` or `tape.effect`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from fastpe_kernels.cuda import driver
from fastpe_kernels.launch import Task
from fastpe_kernels.plan import Call, Target
from fastpe_kernels.replay.tape import Held, Tape

from .._arrays import registry
from .._arrays.base import Operand
from .._call import scalings, shapes, values
from .._call.names import Array
from .._call.request import Arrays, Layout, Pair, Problem, Request, each_of
from .._plan import lowering, projection, waves
from ..encodings import Rotary
from . import backends, checks, indices, operands, transfer

Execute = Callable[[Request], Array]


class _Checked(NamedTuple):
    request: Request
    problem: Problem
    target: Target
    #: For dynamic NTK scaling beyond its trained length, this call's length.
    length: int | None = None
    #: For longrope that is decided on a GPU: its long form, and the address of the deciding bool.
    switch: tuple[Rotary, int] | None = None


def _with_its_factor(tape: Tape, job: _Checked) -> _Checked:
    """A scale or an amplitude that is an array on the host goes to the kernel as a number."""
    factor, name = job.request.arrays.factor, job.request.options.name("factor")
    if factor is None or factor.layout.device is not None:
        return job
    value = tape.ask_real(float, factor)
    values.check_finite(name, value)
    return job._replace(request=job.request.having(**{name: value}, factor=None))


def _with_their_length(tape: Tape, jobs: list[_Checked]) -> list[_Checked]:
    """For a scaling that follows the length, which is the same for all the jobs of a call.

    Each gets a rotation that stands for all lengths on this side of the trained one.
    """
    request, problem = jobs[0].request, jobs[0].problem
    rotary, positions = request.options.encoding, request.arrays.positions
    assert isinstance(rotary, Rotary) and rotary.scaling is not None
    trained = scalings.trained_length(rotary.scaling) or 0
    dynamic = rotary.scaling["rope_type"] == "dynamic"

    def fixed_at(length: int, /, **more: Any) -> list[_Checked]:
        fixed = rotary.at_length(length)
        return [job._replace(request=job.request.having(encoding=fixed), **more) for job in jobs]

    where = [each for each in (positions, request.arrays.offsets) if each is not None]
    on_gpu = any(each.layout.device is not None for each in where) and _is_launched(request)
    if on_gpu and not dynamic and request.arrays.source.library.has_operations:
        flag = operands.address_of(tape, tape.call(indices.is_longer, problem, request, trained))
        return fixed_at(trained, switch=(rotary.at_length(trained + 1), flag))
    if where:
        length = tape.ask(indices.length, problem, request)
    else:
        length = request.offset + problem.tokens[problem.counted[0]] + request.options.extra_length
    if length <= trained or not dynamic:
        return fixed_at(trained + (length > trained))
    if _is_launched(request) and (positions is None or shapes.is_integer(positions.layout.dtype)):
        return fixed_at(trained + 1, length=length)
    return fixed_at(int(length))


def _is_launched(request: Request) -> bool:
    """Whether it runs where its data is."""
    on_gpu = request.leading_array().layout.device is not None
    return request.options.backend in (None, "cuda" if on_gpu else "cpu")


def _stream(tape: Tape, like: Operand, device: int) -> Held:
    incarnation = driver.incarnation(device)
    if like.library.outlives_a_reset:
        tape.expect(incarnation, driver.incarnation, device)
    return like.library.current_stream(tape, like)


def _task(tape: Tape, job: _Checked, result: Held, stream: object) -> Task:
    request, problem, target, length, switch = job
    options, arrays, device = request.options, request.arrays, request.leading_array().layout.device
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
    if switch is not None:
        long_form, flag = switch
        other = options._replace(encoding=long_form)
        plan = lowering.switched(
            plan, lowering.plan(other, problem, Arrays(**layouts), out, target), flag
        )
    if length is not None:
        how = options.encoding, problem.encoded, length, options.backwards
        rates = tape.call(waves.dynamic_rates, *how)
        if device is None:
            plan = plan._replace(rates=operands.address_of(tape, rates))
        else:
            copy = tape.call(transfer.resident, rates, device)
            plan = plan._replace(rates=tape.ask(transfer.address_on, copy, stream))
    return Task(plan, Call(request.offset + lowering.start(options), **addresses))


def _elsewhere(tape: Tape, job: _Checked, result: Held, execute: Execute) -> None:
    request, problem = job.request, job.problem
    if request.options.backend == "reference":
        tape.effect(transfer.by_reference, problem, request, result)
    elif request.options.backend == "portable":
        tape.effect(transfer.portably, problem, request, result)
    elif request.options.backend == "cpu":
        tape.effect(transfer.through_host, request, result, execute)
    else:
        tape.effect(transfer.through_device, problem, request, result, execute)


def perform(tape: Tape, asked: Request | Pair, execute: Execute) -> Held:
    """`execute` runs what a request turns into, if it is for another place."""
    jobs = []
    for each in each_of(asked):
        each = each.having(axis=int(each.options.axis), order=int(each.options.order))
        jobs.append(_with_its_factor(tape, _Checked(each, *checks.check(tape, each))))
    if isinstance(asked, Pair):
        checks.check_alike(*asked)
        checks.check_apart(tape, *asked)
    request = jobs[0].request
    like: Operand = request.leading_array()
    device = like.layout.device
    if request.options.backend == "cuda" and device is None:
        tape.call(backends.require_cuda)

    # Allocating comes before any index is read, so that an impossible size fails at once.
    results = [
        job.request.out
        or like.library.allocate(
            tape, job.problem.shape, job.problem.dtype, job.request.leading_array()
        )
        for job in jobs
    ]
    filled = [k for k, job in enumerate(jobs) if 0 not in job.problem.shape]
    pending = [jobs[k] for k in filled]
    for job in pending:
        checks.check_indices(tape, job.problem, job.request)
    if pending and shapes.follows_length(request.options.encoding):
        pending = _with_their_length(tape, pending)
    work = [(job, results[k]) for job, k in zip(pending, filled, strict=True)]
    if not _is_launched(request):
        for job, result in work:
            _elsewhere(tape, job, result, execute)
    elif work:
        stream = 0 if device is None else _stream(tape, like, device)
        tasks = [_task(tape, job, result, stream) for job, result in work]
        backends.launch(tape, tasks, device, stream, registry.is_tensor(like.value))
    for job in jobs:
        if job.request.out is not None:
            like.library.written(tape, job.request.out)
    return tape.together(*results) if isinstance(asked, Pair) else results[0]
