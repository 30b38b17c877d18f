"""The `vmap` rule of every operation: the mapped axis becomes one more axis of tokens.

`torch.vmap` asks for a call's result on each of many examples, and a loop would launch a kernel for
each. The kernels take any number of token axes, so one launch can usually serve them all:

    x, positions = torch.randn(5, 16, 64), torch.randint(100, (5, 16))
    torch.vmap(lambda x, p: fastpe.add_positional(x, positions=p))(x, positions)

This runs as `add_positional(x, positions=positions)`. The rule loops only where the examples differ
in an input that a launch has just one of, such as a learned table, and for dropout.
"""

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
    """The part of the record that PyTorch gives a `vmap` rule which is read here."""

    batch_size: int


def mapped(request: Request, dims: Arrays, size: int, run: Callable[[Request], Tensor]) -> Tensor:
    """Return the results of all `size` examples, stacked along axis 0.

    `dims` has each input's mapped axis, or None for an input that all examples share. `run` runs a
    request that has no mapped axis left.
    """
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
    batched = {name for name, _ in dims.given()}
    per_token = {name for name, _ in problem.axes.given()}
    own_rates = options.encoding._follows_length and batched != {"source"}
    # An x with no axis for the heads would take the mapped axis for them.
    headless = options.norm is not None and options.norm.across_heads and problem.heads is None
    sums = options.operation.combine.scatters
    if batched - per_token or own_rates or headless or sums or options.drop_below:
        # Each example has its own table, weights, frequencies, mean or sums, or counts its elements
        # from 0 for dropout. So each needs its own launch.
        results = [
            run(request.having(**{name: getattr(arrays, name)[i] for name in batched}))
            for i in range(size)
        ]
        like = getattr(arrays, options.like_field(arrays))
        dtype = getattr(torch, problem.dtype)
        return torch.stack(results) if size else like.new_empty((0, *problem.shape), dtype=dtype)
    # Make it a channels-last call, whose `seq_axis` is explicit, and move the channels back after.
    if options.channel_axis != -1:
        is_mapped = dims.source is not None
        source = arrays.source.movedim(
            options.channel_axis + (is_mapped and options.channel_axis >= 0), -1
        )
        last = Request(
            views.options_for(problem, options), arrays._replace(source=source), request.offset
        )
        result = mapped(last, Arrays(*(each if each is None else 0 for each in dims)), size, run)
        return result.movedim(-1, problem.channel_axis % (result.ndim - 1) + 1).contiguous()

    # Describe the whole batch as one problem, whose first token axis is the mapped one. The inputs
    # that are not mapped are shared along that axis.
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
    # Offsets have one entry for each batch row, but the mapped axis now comes before the batch
    # axis. So they are added into explicit positions.
    if "offsets" in per_token:
        positions = tokens.positions(whole, request, arrays.offsets.device)
        changes |= {"positions": positions, "offsets": None, "offset": 0}
    # The shape rules broadcast only small inputs, so the others are expanded over the mapped axis.
    for name in per_token:
        if name == options.operation.tokens_from or INPUTS[name].bulky:
            changes[name] = changes[name].expand(size, *changes[name].shape[1:])
        elif not counted and INPUTS[name].shape == "tokens":
            # Each example is one token, so the mapped axis becomes the sequence axis, along which
            # no input may be shared.
            changes[name] = changes[name].expand(size)
    return run(request.having(axis=counted[-1] if counted else -1, **changes))
