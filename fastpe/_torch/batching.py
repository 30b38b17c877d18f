"""The `vmap` rule of every operation: the mapped axis becomes one more axis of tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from .._call import shapes, views
from .._call.inputs import INPUTS
from .._call.names import Array
from .._call.request import Arrays, Request
from .._portable.operations import layouts
from . import tokens


class Info(Protocol):
    batch_size: int


def mapped(request: Request, dims: Arrays, size: int, run: Callable[[Request], Tensor]) -> Tensor:
    """The results for each index of the inputs' axes `dims`, along axis 0."""
    options, arrays = request.options, request.arrays
    arrays = Arrays(
        *(a if d is None else a.movedim(d, 0) for a, d in zip(arrays, dims, strict=True))
    )
    single = Arrays(
        *(
            each if dim is None else each._replace(shape=each.shape[1:])
            for each, dim in zip(layouts(arrays), dims, strict=True)
        )
    )
    problem = shapes.check(options, single)
    if options.channel_axis != -1:  # as a channels-last call, which has no default to settle
        lead = dims.source is not None
        source = arrays.source.movedim(
            options.channel_axis + (lead and options.channel_axis >= 0), -1
        )
        last = Request(
            views.options_for(problem, options), arrays._replace(source=source), request.offset
        )
        result = mapped(last, Arrays(*(each if each is None else 0 for each in dims)), size, run)
        return result.movedim(-1, problem.channel_axis % (result.ndim - 1) + 1).contiguous()
    batched = {name for name, _ in dims.given()}
    per_token = {name for name, _ in problem.axes.given()}
    if batched - per_token or (shapes.follows_length(options.encoding) and batched != {"source"}):
        # Each example has its own table, weights or frequencies, so each needs its own launch.
        results = [
            run(request.having(**{name: getattr(arrays, name)[i] for name in batched}))
            for i in range(size)
        ]
        like = getattr(arrays, options.like_field(arrays))
        dtype = getattr(torch, problem.dtype)
        return torch.stack(results) if size else like.new_empty((0, *problem.shape), dtype=dtype)

    # As a problem with a first token axis, along which the inputs that are not mapped are shared.
    axes = {
        name: (0,) * (name in batched) + tuple(k + 1 for k in getattr(problem.axes, name))
        for name in per_token
    }
    if "offsets" in batched and not problem.axes.offsets:
        arrays = arrays._replace(offsets=arrays.offsets.reshape(size))
    counted = tuple(k + 1 for k in problem.counted)
    whole = problem._replace(tokens=(size, *problem.tokens), counted=counted, axes=Arrays(**axes))
    request = request._replace(arrays=arrays)
    changes: dict[str, Array] = {
        name: shapes.spread(whole, name, getattr(arrays, name)) for name in per_token
    }
    if "offsets" in per_token:  # one per batch row no longer says what is meant
        positions = tokens.positions(whole, request, arrays.offsets.device)
        changes |= {"positions": positions, "offsets": None, "offset": 0}
    for name in per_token:  # The shape rules let only the small inputs be shared by broadcasting.
        if name == options.operation.tokens_from or INPUTS[name].bulky:
            changes[name] = changes[name].expand(size, *changes[name].shape[1:])
        elif not counted and INPUTS[name].shape == "tokens":  # The mapped axis is now counted.
            changes[name] = changes[name].expand(size)
    return run(request.having(axis=counted[-1] if counted else -1, **changes))
