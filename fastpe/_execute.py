"""Running a request on real arrays: check it once, choose the backend, allocate and launch."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from fastpe_kernels import memo
from fastpe_kernels.plan import Launch

from . import _backends, _indices, _overlap, _plan, _shapes, _shortcuts, _transfer
from ._arrays import LIBRARIES, NUMPY, Library, library_of
from ._request import Array, Arrays, Options, Request
from ._shapes import Layout
from .encodings import Rotary

_checked = memo.cache()


def _place(device: int | None) -> str:
    return "the host" if device is None else f"cuda:{device}"


def follows_length(encoding: Any) -> bool:
    """Whether this is dynamic NTK scaling that has yet to be given its length."""
    scaling = encoding.scaling if isinstance(encoding, Rotary) else None
    return scaling is not None and scaling["rope_type"] == "dynamic" and "length" not in scaling


def at_its_length(problem: _shapes.Problem, request: Request) -> Request:
    length = math.floor(_indices.position_range(problem, request)[1]) + 1
    return request.having(encoding=request.options.encoding.at_length(length))


class _Checked:
    """All that follows from the options and layouts of a call, and its launches once bound."""

    def __init__(self, options: Options, given: Arrays, out: Layout | None, tensors: bool) -> None:
        self.options, self.given, self.tensors = options, given, tensors
        self.problem = problem = _shapes.check(options, given)
        leader = options.leader(given)
        self.device = device = getattr(given, leader).device
        # Anything small may come from the host; a table or an embedding matrix may not.
        bulky = ("source", "out", "table" if options.encoding is None else "")
        for field, layout in (*zip(Arrays._fields, given, strict=True), ("out", out)):
            if layout and layout.device != device and (layout.device is not None or field in bulky):
                raise ValueError(
                    f"{options.name(field)} is on {_place(layout.device)}, but "
                    f"{options.name(leader)} is on {_place(device)}: move one of them"
                )
        if out is not None:
            _shapes.check_out(problem, out)
            if _overlap.overlaps_itself(out):
                raise ValueError(
                    f"out has strides {out.strides}, so its elements share memory: pass a copy"
                )
        self.out = out or _plan.contiguous(problem.shape, problem.dtype, device)
        self.strays = [k for k, each in enumerate(given) if each and each.device != device]
        self.indexes = device is None and bool(given.ids or given.offsets or not options.encoding)
        self.launches: dict[str, Launch] = {}

    def launch(self, target: str, given: Arrays | None = None) -> Launch:
        if target not in self.launches:
            layouts = list(given or self.given)
            for k in self.strays:
                layouts[k] = _plan.contiguous(layouts[k].shape, layouts[k].dtype, self.device)
            plan = _plan.plan(self.options, self.problem, Arrays(*layouts), self.out, target)
            self.launches[target] = _backends.bind(plan, self.device, self.tensors)
        return self.launches[target]


def _target(checked: _Checked, addresses: list[int], out: int) -> str:
    """Whether `out` is the source or apart from every input."""
    options, target = checked.options, "other"
    for field, layout, address in zip(Arrays._fields, checked.given, addresses, strict=True):
        if layout is not None and _overlap.overlap(layout, address, checked.out, out):
            in_place = field == "source" and options.operation in ("add", "rotate")
            if not (in_place and _overlap.same_elements(layout, address, checked.out, out)):
                remedy = "x itself or " * in_place
                raise ValueError(
                    f"out overlaps {options.name(field)}: pass {remedy}a separate array"
                )
            target = "source"
    return target


def _launch(
    checked: _Checked, request: Request, library: Library, out: Array, target: str, at: list[int]
) -> Launch:
    """`at` holds the inputs' addresses."""
    options, arrays, problem = request.options, request.arrays, checked.problem
    stream = library.stream(getattr(arrays, options.leader(arrays)))
    given, held = None, []
    for k in checked.strays:
        held.append(constant := _transfer.resident(arrays[k], checked.out.device or 0))
        at[k] = constant.use(stream)
    if options.operation == "features":
        at[0] = at[2]  # some conventions copy the points
        if _plan.projects(options, problem, on_gpu=checked.device is not None):
            angles = library.compute(_plan.project, arrays.positions, arrays.table, arrays.phase)
            given, at[2] = (
                checked.given._replace(positions=library.layout(angles)),
                library.address(angles),
            )
    launch = checked.launch(target, given)
    launch(stream, request.offset + _plan.start(options), library.address(out), *at)
    return launch


def execute(request: Request, out: Array = None, settings: tuple[Any, ...] | None = None) -> Array:
    """`settings` asks for the call to be learnt as a shortcut, where that is possible."""
    options, original = request.options, request.arrays
    arrays, given, addresses = list(original), [None] * len(original), [0] * len(original)
    for k, array in enumerate(original):
        if array is not None:
            each = LIBRARIES.get(type(array)) or library_of(array, options.name(Arrays._fields[k]))
            arrays[k] = array = each.readable(array)
            given[k], addresses[k] = each.layout(array), each.address(array)  # type: ignore[call-overload]
    request = Request(options, Arrays(*arrays), request.offset)
    leader = options.leader(original)
    like = getattr(request.arrays, leader)
    library = NUMPY if like is None else library_of(like)
    if out is not None:
        if library_of(out, "out") is not library:
            raise ValueError(
                f"out is a {library_of(out).name} array, but {options.name(leader)} is a "
                f"{library.name} one: they must be of the same library"
            )
        library.check_writable(out)

    out_layout = None if out is None else library.layout(out)
    key = (options, *given, out_layout, library)
    checked = _checked.get(key)
    if checked is None:
        checked = _Checked(options, Arrays(*given), out_layout, library.name == "PyTorch")
        memo.remember(_checked, key, checked)
    problem, device, backend = checked.problem, checked.device, options.backend
    if request.offset:
        _shapes.check_offset(options, request.offset)
    target = "fresh" if out is None else _target(checked, addresses, library.address(out))
    if checked.indexes and 0 not in problem.tokens:
        _indices.check(problem, request)
    if backend == "cuda" and device is None and (reason := _backends.why_no_cuda()):
        raise _backends.BackendError(f'backend="cuda" cannot run: {reason}')
    if follows_length(options.encoding) and 0 not in problem.shape:
        return execute(at_its_length(problem, request)._replace(arrays=original), out)

    result = library.empty(problem.shape, problem.dtype, like) if out is None else out
    if library is NUMPY and not result.dtype.isnative:
        result = result.view(result.dtype.newbyteorder())
    if 0 in problem.shape:
        pass
    elif backend == "reference":
        _transfer.by_reference(problem, request, library, result)
    elif backend == "cpu" and device is not None:
        library.assign(result, execute(_transfer.on_host(request)))
    elif backend == "cuda" and device is None:
        _transfer.through_device(problem, request, library, result, execute)
    else:
        launch = _launch(checked, request, library, result, target, addresses)
        # Not if an array had to be converted or uploaded, nor with a Grid, which refuses offsets.
        same = all(map(operator.is_, original, arrays)) and not checked.strays
        if settings and same and original.offsets is None and not _shapes.grid_of(options.encoding):
            _learn(checked, request.arrays, settings, launch)
    if out is not None:
        library.written(out)
    return _in_byte_order(result, out, getattr(original, leader)) if library is NUMPY else result


def _learn(checked: _Checked, arrays: Arrays, settings: tuple[Any, ...], launch: Launch) -> None:
    options, problem, library = checked.options, checked.problem, library_of(arrays.source)
    start = _plan.start(options)
    if all(each is None for each in arrays[1:]):
        _shortcuts.learn(arrays.source, settings, launch, start)
    elif options.encoding is not None:  # else the settings hold the table itself
        readers = [each is not None and library_of(each).address for each in arrays[:5]]

        def run(given: tuple[Array, ...], offset: int) -> Array:
            if checked.indexes:
                _indices.check(problem, Request(options, Arrays(*given), offset))
            out = library.empty(problem.shape, problem.dtype, given[0])
            at = [read(each) if read else 0 for read, each in zip(readers, given, strict=True)]
            launch(library.stream(given[0]), offset + start, library.address(out), *at)
            return out

        _shortcuts.learn_with(arrays[:5], settings, run)


def _in_byte_order(result: np.ndarray, out: np.ndarray | None, like: Array) -> np.ndarray:
    """The kernels write native numbers. Swap them if `out`, or else x, is in the other order."""
    wanted = getattr(like if out is None else out, "dtype", result.dtype)
    if wanted.isnative or wanted.name != result.dtype.name:
        return result
    result.byteswap(inplace=True)
    return result.view(wanted) if out is None else out
