"""Running a request on arrays that hold values, with no gradient or trace to keep."""

from __future__ import annotations

from fastpe_kernels.replay.tape import Held, Tape

from .._arrays.numpy import NUMPY, in_byte_order
from .._arrays.registry import library_of
from .._call import operations
from .._call.names import Array
from .._call.request import Arrays, Options, Pair, Request
from . import pipeline
from .replay import Miss, Replayer

_OPTIONS = len(Options._fields)


def perform(tape: Tape, asked: Request | Pair) -> Held:
    return pipeline.perform(tape, asked, execute)


def _from_fields(offset: int, out: Array, *fields: Array) -> Request:
    return Request(Options(*fields[:_OPTIONS]), Arrays(*fields[_OPTIONS:]), offset, out)


def _pair_from_fields(keys: Array, out: Array, *fields: Array) -> Pair:
    return operations.paired(_from_fields(*fields), keys, out)


def serve(miss: Miss) -> Array:
    """For callers that know that nothing needs to see the call, such as an operator's kernel."""
    request = miss.request()
    if miss.parse in (_from_fields, _pair_from_fields) or miss.can_record(request):
        return miss.record(perform)
    return execute_pair(request) if isinstance(request, Pair) else execute(request)


_DIRECT = Replayer(serve)


def execute_ready(options: Options, offset: int, *arrays: Array) -> Array:
    """`execute`, for the first few of `Arrays`' fields, each of which `is_ready`."""
    return _DIRECT.call(_from_fields, offset, None, *options, *arrays)


def _fields(request: Request) -> tuple[Array, ...]:
    """For `_from_fields`, with the arrays converted that the kernels cannot use as they are."""
    options, out, like = request.options, request.out, request.leading_array()
    arrays = [
        array if array is None else library_of(array, options.name(field)).readable(array)
        for field, array in zip(Arrays._fields, request.arrays, strict=True)
    ]
    library = NUMPY if like is None else library_of(like)
    if out is not None:
        if library_of(out, "out") is not library:
            raise ValueError(
                f"out is a {library_of(out).name} array, but "
                f"{options.name(options.leader(request.arrays))} is a {library.name} one: they "
                "must be of the same library"
            )
        out = library.writable(out)
    return request.offset, out, *options, *arrays


def _as_asked(request: Request, result: Array) -> Array:
    if library_of(result) is NUMPY:
        result = in_byte_order(
            result, request.leading_array() if request.out is None else request.out
        )
    return result if request.out is None else request.out


def execute(request: Request) -> Array:
    return _as_asked(request, _DIRECT.call(_from_fields, *_fields(request)))


def execute_pair(pair: Pair) -> tuple[Array, ...]:
    _, out, *rest = _fields(pair.keys)
    results = _DIRECT.call(_pair_from_fields, rest[_OPTIONS], out, *_fields(pair.queries))
    return tuple(map(_as_asked, pair, results))
