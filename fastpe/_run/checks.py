"""All the checks that a call must pass before anything is written.

The requests here hold an `ArrayProxy` for each array, so each comparison becomes a guard.
"""

from __future__ import annotations

from fastpe_kernels.plan import ITEMSIZE
from fastpe_kernels.replay.program import MAX_RANK
from fastpe_kernels.replay.tape import Tape

from .._arrays.base import ArrayProxy
from .._call import shapes
from .._call.request import Arrays, Problem, Request
from .._call.values import MAX_OFFSET
from . import backends, indices, overlap

Fields = tuple[str, ...]


def _place(array: ArrayProxy) -> str:
    return shapes.HOST if array.layout.device is None else f"cuda:{array.layout.device}"


def check_out_memory(tape: Tape, request: Request) -> None:
    """Refuses an `out` that cannot be written, or whose writing would disturb an input."""
    options, out = request.options, request.out
    if out is None:
        return
    out.library.check_writable(tape, out)
    if overlap.overlaps_itself(out.layout):
        raise ValueError(
            f"out has strides {out.layout.strides}, so its elements share memory: pass a copy"
        )
    for field, each in request.arrays.given():
        in_place = field == "source" and options.operation.in_place
        if not (in_place and overlap.same_elements(each, out)) and overlap.overlap(tape, each, out):
            remedy = "x itself or " * in_place
            raise ValueError(f"out overlaps {options.name(field)}: pass {remedy}a separate array")


def _extremes(tape: Tape, array: ArrayProxy) -> list[int]:
    """Returns the least and the greatest value of an integer host array, found by native code."""
    shape, dtype, strides, _ = array.layout
    kind = ITEMSIZE[dtype], int(dtype.startswith("int"))
    return tape.ask_each(backends.builtin("cpu.extremes"), array.address, *kind, *shape, *strides)


def _surely_inside(tape: Tape, problem: Problem, request: Request, hidden: Fields) -> bool:
    """Whether `indices.check` is sure to pass, judging by each array's least and greatest value.

    This is the fast test, which a replay runs without Python. It ignores the mask, so False means
    only that the exact check is needed.
    """
    arrays = request.arrays._replace(**dict.fromkeys(hidden))
    first = last = request.offset
    if arrays.offsets is not None:
        least, greatest = _extremes(tape, arrays.offsets)
        if least < -MAX_OFFSET or greatest > MAX_OFFSET:
            return False
        first, last = first + least, last + greatest
    if arrays.ids is not None:
        least, greatest = _extremes(tape, arrays.ids)
        if least < 0 or greatest >= request.arrays.source.shape[0]:
            return False
    if not shapes.looks_up(problem, request.arrays) or "positions" in hidden or "mask" in hidden:
        return True
    if arrays.positions is None:
        least, greatest = 0, problem.tokens[problem.counted[0]] - 1
    else:
        least, greatest = _extremes(tape, arrays.positions)
    rows: int = request.arrays.rows.shape[-2]
    if "offsets" in hidden:
        return arrays.positions is not None or greatest < rows
    return first + least >= 0 and last + greatest < rows


def check_alike(queries: Request, keys: Request) -> None:
    """Refuses q and k unless they are of the same library and on the same device."""
    q, k = queries.arrays.source, keys.arrays.source
    if q.library is not k.library or q.layout.device != k.layout.device:
        raise ValueError(
            f"q is a {q.library.name} array on {_place(q)}, but k is a {k.library.name} one on "
            f"{_place(k)}: they must be alike in both"
        )


def check_apart(tape: Tape, queries: Request, keys: Request) -> None:
    """Refuses an `out` of q or k that overlaps the source or the `out` of the other."""
    for out, other, clash in (
        (queries.out, keys.arrays.source, "out[0] overlaps k"),
        (keys.out, queries.arrays.source, "out[1] overlaps q"),
        (queries.out, keys.arrays.norm_weight, "out[0] overlaps norm_weight[1]"),
        (keys.out, queries.arrays.norm_weight, "out[1] overlaps norm_weight[0]"),
        (queries.out, keys.out, "out[0] overlaps out[1]"),
    ):
        if out is not None and other is not None and overlap.overlap(tape, out, other):
            raise ValueError(f"{clash}: pass (q, k) themselves, or separate arrays")


def check(tape: Tape, request: Request) -> Problem:
    """Returns the call's `Problem`, after checking everything but the arrays' values.

    `check_indices` checks those.
    """
    options, given = request.options, dict(request.given())
    problem = shapes.check(options, Arrays(*(each and each.layout for each in request.arrays)))
    places = {field: _place(each) for field, each in given.items()}
    shapes.check_places(options, places, options.like_field(request.arrays))
    library = request.like().library
    if options.backend == "portable" and not library.has_operations:
        raise backends.BackendError(
            f'backend="portable" cannot run on a {library.name} device array, which has no '
            "operations of its own: leave backend out, or pass cupy.asarray of the array"
        )
    if request.out is not None:
        shapes.check_out(problem, request.out.layout)
    shapes.check_offset(options, problem, request.offset)
    for field, each in given.items():
        each.library.guard_memory(tape, each, options.name(field))
    check_out_memory(tape, request)
    return problem


def check_indices(tape: Tape, problem: Problem, request: Request) -> None:
    """Refuses ids, positions and offsets that are out of range.

    Values that are on a GPU are not checked, because reading them would make the host wait.
    """
    hidden = tuple(name for name, a in request.arrays.given() if a.layout.device is not None)
    natively = backends.runs_on_its_device(request) and len(problem.tokens) <= MAX_RANK
    if not (natively and _surely_inside(tape, problem, request, hidden)):
        tape.call(indices.check, problem, request, hidden)
