"""The gradients of queries and keys that were rotated together, in one launch as well."""

from __future__ import annotations

import torch
from torch import Tensor

from .._call import operations
from .._call.names import Array
from .._call.request import Pair
from .._run.pipeline import execute
from . import autograd, internals
from .autograd import Context, Settings
from .schemas import call_pair_operator
from .state import holds_values, needs_gradient


def can_join(pair: Pair) -> bool:
    """Whether nothing is asked for but the results, and perhaps the gradients of q and k."""
    if internals.transforms_active() or internals.forward_level() >= 0:
        return False
    return not any(isinstance(a, Tensor) and needs_gradient(a) for a in pair.queries.arrays[1:])


class _Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, settings: Settings, keys: Tensor, *arrays: Array) -> Array:
        pair = operations.paired(request := settings.request(arrays), keys)
        ctx.settings = [Settings(each.options, each.offset) for each in pair]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arrays[1:])
        if all(each is None or holds_values(each) for each in (keys, *arrays)):
            results = execute(pair)
        else:
            with internals.below_autograd():
                results = call_pair_operator(request, keys)
        _, of_keys, of_queries, *_ = ctx.needs_input_grad
        if not (of_queries and of_keys):
            ctx.mark_non_differentiable(results[of_queries])
        return results

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # which a checkpoint gives only once
        requests = (s.request((g, *saved)) for s, g in zip(ctx.settings, gradients, strict=True))
        undone = [r.having(backwards=not r.options.backwards, backend=None) for r in requests]
        of_queries, of_keys = gradients
        if of_queries is None or of_keys is None:
            of_queries, of_keys = (
                None if each.arrays.source is None else autograd.run(each) for each in undone
            )
        else:
            of_queries, of_keys = call_pair_operator(undone[0], of_keys)
        return None, of_keys, of_queries, *[None] * len(saved)


#: `(settings, keys, *the queries' arrays)`, for a pair that `can_join`.
apply = internals.bare_apply(_Both)
