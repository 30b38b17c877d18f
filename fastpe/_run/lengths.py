"""The length of a call, on which the frequencies of dynamic NTK scaling and longrope depend.

It is the greatest position plus one. A `Rotary` with such a scaling cannot be planned until it has
been fixed at a length, which `at_its_length` does by reading the positions on the host. `decide`
does the same for a call that is being recorded, so that the recording serves many lengths.
"""

from __future__ import annotations

import functools
import math
import operator
from types import ModuleType
from typing import NamedTuple

from fastpe_kernels.replay.tape import Tape

from .._arrays.registry import compute
from .._call import scalings
from .._call.names import Array
from .._call.request import Problem, Request
from .._call.shapes import is_integer, spread
from .._portable.space import cast, name_of
from ..encodings import Rotary
from . import backends, proxies
from .indices import position_range


def length(problem: Problem, request: Request) -> int:
    """One more than the greatest position."""
    greatest = position_range(problem, request)[1]
    return math.floor(greatest) + 1 + int(request.options.extra_length)


def is_longer(problem: Problem, request: Request, limit: int) -> Array:
    """Whether `length` is over the limit, as a 0-d array on x's device. The host does not wait."""
    first = limit - request.offset - request.options.extra_length
    if request.arrays.positions is None:
        first -= problem.tokens[problem.counted[0]] - 1

    def any_from_first(xp: ModuleType, _x: Array, *given: Array) -> Array:
        terms: list[Array] = []
        for field, each in zip(("positions", "offsets"), given, strict=True):
            if each is not None:  # A narrow type could wrap, in the sum or in the comparison.
                each = each if name_of(each) == "int64" else cast(each, "float64")
                each = spread(problem, field, each)
                terms.append(each[..., None] if terms and problem.coordinates else each)
        total = functools.reduce(operator.add, terms)
        beyond = total >= first
        return (beyond if name_of(total) == "int64" else beyond & xp.isfinite(total)).any()

    arrays = request.arrays
    return compute(any_from_first, arrays.source, arrays.positions, arrays.offsets)


def at_its_length(problem: Problem, request: Request) -> Request:
    """With a scaling that follows the length fixed at this call's."""
    rotary = request.options.encoding
    assert isinstance(rotary, Rotary)
    return request.having(encoding=rotary.at_length(length(problem, request)))


class Decision(NamedTuple):
    #: Fixed at a length that stands for all on the same side of the trained one.
    rotary: Rotary
    #: For dynamic NTK scaling past its trained length, the length that sets this call's rates.
    length: int | None = None
    #: For longrope on a GPU: its long form, and the address of the bool that chooses that form.
    switch: tuple[Rotary, int] | None = None


def decide(tape: Tape, problem: Problem, request: Request) -> Decision:
    """How the kernels get the frequencies. The request's arrays are proxies."""
    rotary, positions = request.options.encoding, request.arrays.positions
    assert isinstance(rotary, Rotary) and rotary.scaling is not None
    trained = scalings.trained_length(rotary.scaling) or 0
    dynamic, in_a_kernel = rotary.scaling["rope_type"] == "dynamic", backends.is_local(request)

    where = [each for each in (positions, request.arrays.offsets) if each is not None]
    on_gpu = in_a_kernel and any(each.layout.device is not None for each in where)
    if on_gpu and not dynamic and request.arrays.source.library.has_operations:
        flag = proxies.address_of(tape, tape.call(is_longer, problem, request, trained))
        return Decision(rotary.at_length(trained), switch=(rotary.at_length(trained + 1), flag))
    if where:
        found = tape.ask(length, problem, request)
    else:
        found = request.offset + problem.tokens[problem.counted[0]] + request.options.extra_length
    if found <= trained or not dynamic:
        return Decision(rotary.at_length(trained + (found > trained)))
    if in_a_kernel and (positions is None or is_integer(positions.layout.dtype)):
        return Decision(rotary.at_length(trained + 1), length=found)
    return Decision(rotary.at_length(int(found)))
