"""The autograd function of `apply_rotary_qk`.

Queries and keys are rotated in one launch. With an autograd function for each, the backward pass
would take two. So one function returns both results, and rotates both gradients back in one launch.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._call import operations
from .._call.request import Pair
from .._run.pipeline import execute
from . import autograd, internals
from .autograd import Context, Settings
from .schemas import call_pair_operator
from .state import holds_values, needs_gradient


def can_join(pair: Pair) -> bool:
    """Return whether one autograd function can serve both q and k.

    It gives only the gradients of q and k. So no other input may need one, and neither forward mode
    nor a torch.func transform may be active.
    """
    if internals.transforms_active() or internals.forward_level() >= 0:
        return False
    return not any(isinstance(a, Tensor) and needs_gradient(a) for a in pair.queries.arrays[1:])


class _Both(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, settings: Settings, keys: Tensor, *arrays: Tensor | None
    ) -> tuple[Tensor, ...]:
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
            # The results are (q, k), so this index picks the one whose input needs no gradient.
            ctx.mark_non_differentiable(results[of_queries])
        return results

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # Activation checkpointing lets the saved tensors be read only once.
        saved = ctx.saved_tensors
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


#: This is called as `apply(settings, keys, *arrays)` with the queries' arrays, for a pair that
#: `can_join` accepts.
apply = internals.bare_apply(_Both)
