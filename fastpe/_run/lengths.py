"""Finds the length of a call, on which the frequencies of dynamic NTK scaling and longrope depend.

The length is the greatest position plus one: 8 tokens at offset 4090 have length 4098. A `Rotary`
with such a scaling cannot be planned until it has been fixed at a length, which `at_its_length`
does by reading the positions on the host. `decide` does the same for a call that is being recorded,
in such a way that the recording serves many lengths.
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
    """Returns one more than the greatest position, plus the request's `extra_length`."""
    greatest = position_range(problem, request)[1]
    return math.floor(greatest) + 1 + int(request.options.extra_length)


def is_longer(problem: Problem, request: Request, limit: int) -> Array:
    """Returns whether `length` is over the limit, as a 0-d bool array on x's device.

    The answer is computed on that device, so the host does not wait for it.
    """
    first = limit - request.offset - request.options.extra_length
    if request.arrays.positions is None:
        first -= problem.tokens[problem.counted[0]] - 1

    def any_from_first(xp: ModuleType, _x: object, *given: Array) -> Array:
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
    """Returns the request with its `Rotary`'s scaling fixed at the length of this call."""
    rotary = request.options.encoding
    assert isinstance(rotary, Rotary)
    return request.having(encoding=rotary.at_length(length(problem, request)))


class Decision(NamedTuple):
    """How the kernels get the frequencies of a scaling that depends on the length."""

    #: The encoding to plan with. Where possible it is fixed at one length that stands for all on
    #: the same side of the trained length, so that they share a recording.
    rotary: Rotary
    #: For dynamic NTK scaling past its trained length, the length that sets this call's rates.
    length: int | None = None
    #: For longrope with positions on a GPU: the encoding with the long factors, and the address of
    #: the bool on the device that chooses it.
    switch: tuple[Rotary, int] | None = None


def decide(tape: Tape, problem: Problem, request: Request) -> Decision:
    """Decides how the kernels get this call's frequencies. Its arrays must be `ArrayProxy`s."""
    rotary, positions = request.options.encoding, request.arrays.positions
    assert isinstance(rotary, Rotary) and rotary.scaling is not None
    trained = scalings.trained_length(rotary.scaling) or 0
    dynamic, in_a_kernel = (
        rotary.scaling["rope_type"] == "dynamic",
        backends.runs_on_its_device(request),
    )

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
