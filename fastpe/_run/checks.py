"""Everything that a call is checked for, before anything is written. Its arrays are `Operand`s."""

from __future__ import annotations

from fastpe_kernels.plan import ITEMSIZE, Target
from fastpe_kernels.replay.program import MAX_RANK
from fastpe_kernels.replay.tape import Tape

from .._arrays.base import Operand
from .._call import shapes
from .._call.request import Arrays, Problem, Request
from .._call.values import MAX_OFFSET
from . import backends, indices, overlap


def _place(device: int | None) -> str:
    return "the host" if device is None else f"cuda:{device}"


def _check_devices(request: Request) -> None:
    options, device = request.options, request.leading_array().layout.device
    for field, each in (request.arrays._asdict() | {"out": request.out}).items():
        own = device if each is None else each.layout.device
        if own != device and (own is not None or shapes.is_bulky(options, field)):
            raise ValueError(
                f"{options.name(field)} is on {_place(own)}, but "
                f"{options.name(options.leader(request.arrays))} is on {_place(device)}: "
                "move one of them"
            )


def _target(tape: Tape, request: Request) -> Target:
    options, out, target = request.options, request.out, Target.APART
    for field, each in request.arrays._asdict().items():
        if each is None:
            continue
        in_place = field == "source" and options.operation.in_place
        if in_place and overlap.same_elements(each, out):
            target = Target.IN_PLACE
        elif overlap.overlap(tape, each, out):
            remedy = "x itself or " * in_place
            raise ValueError(f"out overlaps {options.name(field)}: pass {remedy}a separate array")
    return target


def _extremes(tape: Tape, array: Operand) -> list[int]:
    shape, dtype, strides, _ = array.layout
    kind = ITEMSIZE[dtype], int(dtype.startswith("int"))
    return tape.ask_each(backends.builtin("cpu.extremes"), array.address, *kind, *shape, *strides)


def _surely_inside(tape: Tape, problem: Problem, request: Request) -> bool:
    """Whether `indices.check` would pass, judged from each array's extremes, whatever is masked."""
    arrays, first, last = request.arrays, request.offset, request.offset
    if arrays.offsets is not None:
        least, greatest = _extremes(tape, arrays.offsets)
        if least < -MAX_OFFSET or greatest > MAX_OFFSET:
            return False
        first, last = first + least, last + greatest
    if arrays.ids is not None:
        least, greatest = _extremes(tape, arrays.ids)
        if least < 0 or greatest >= arrays.source.shape[0]:
            return False
    if not shapes.looks_up(request.options, problem, arrays):
        return True
    if arrays.positions is None:
        least, greatest = 0, problem.tokens[problem.counted[0]] - 1
    else:
        least, greatest = _extremes(tape, arrays.positions)
    return first + least >= 0 and last + greatest < arrays.table.shape[-2]


def check_pair(tape: Tape, queries: Request, keys: Request) -> None:
    """What the two must be to each other, once each has passed `check`."""
    q, k = queries.arrays.source, keys.arrays.source
    if q.library is not k.library or q.layout.device != k.layout.device:
        raise ValueError(
            f"q is a {q.library.name} array on {_place(q.layout.device)}, but k is a "
            f"{k.library.name} one on {_place(k.layout.device)}: they must be alike in both"
        )
    for out, other, clash in (
        (queries.out, k, "out[0] overlaps k"),
        (keys.out, q, "out[1] overlaps q"),
        (queries.out, keys.out, "out[0] overlaps out[1]"),
    ):
        if out is not None and other is not None and overlap.overlap(tape, out, other):
            raise ValueError(f"{clash}: pass (q, k) themselves, or separate arrays")


def check(tape: Tape, request: Request) -> tuple[Problem, Target]:
    options, out = request.options, request.out
    if out is not None:
        out.library.check_writable(tape, out)
    problem = shapes.check(options, Arrays(*(each and each.layout for each in request.arrays)))
    _check_devices(request)
    library = request.leading_array().library
    if options.backend == "portable" and not library.has_operations:
        raise backends.BackendError(
            f'backend="portable" cannot run on a {library.name} device array, which has no '
            "operations of its own: leave backend out, or pass cupy.asarray of the array"
        )
    if out is not None:
        shapes.check_out(problem, out.layout)
        if overlap.overlaps_itself(out.layout):
            raise ValueError(
                f"out has strides {out.layout.strides}, so its elements share memory: pass a copy"
            )
    shapes.check_offset(options, problem, request.offset)
    target = Target.FRESH if out is None else _target(tape, request)
    # On a GPU, reading the values would make the host wait.
    if request.leading_array().layout.device is None and 0 not in problem.tokens:
        natively = options.backend != "reference" and len(problem.tokens) <= MAX_RANK
        if not (natively and _surely_inside(tape, problem, request)):
            tape.call(indices.check, problem, request)
    return problem, target
