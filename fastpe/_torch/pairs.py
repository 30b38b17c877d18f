"""The autograd function of `apply_rotary_qk`.

Queries and keys are rotated in one launch. With an autograd function for each, the backward pass
would take two. So one function returns both results, and rotates both gradients back in one launch.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from .._call import operations
from .._call.names import Array
from .._call.request import Arrays, Pair, Request
from .._portable.operations import layouts, problem_of
from .._run.pipeline import execute
from . import autograd, derivatives, internals
from .autograd import Context, Settings
from .derivatives.saved import SavedCall
from .schemas import call_pair_operator
from .state import holds_values, needs_gradient

_VARYING = ("source", "norm_weight", "key_norm_weight")


def constants(arrays: Arrays) -> list[Array]:
    """Return the inputs for which the autograd function gives no gradient."""
    return [each for field, each in arrays.given() if field not in _VARYING]


def can_join(pair: Pair) -> bool:
    """Return whether one autograd function can serve both q and k.

    It gives only the gradients of q, k and their norms' weights. So no other input may need one,
    and neither forward mode nor a torch.func transform may be active. Nor may q have positions of
    its own.
    """
    if (
        pair.queries.options.apart
        or internals.transforms_active()
        or internals.forward_level() >= 0
    ):
        return False
    return not any(
        isinstance(a, Tensor) and needs_gradient(a) for a in constants(pair.queries.arrays)
    )


def _wanted(ctx: Context) -> list[list[str]]:
    """Return the fields of q's request, and of k's, whose gradients autograd asks for."""
    _, of_keys, *needs = ctx.needs_input_grad
    of = Arrays(*needs)
    both = (of.source, of.norm_weight), (of_keys, of.key_norm_weight)
    return [list(itertools.compress(_VARYING, each)) for each in both]


def _with_norm(request: Request, gradient: Tensor | None, wanted: list[str]) -> dict[str, Tensor]:
    if gradient is None or not wanted:
        return {}
    saved = SavedCall(
        request.having(backend=None), problem_of(request), layouts(request.arrays), autograd.run
    )
    with torch.autocast("cuda" if gradient.is_cuda else "cpu", enabled=False):
        return derivatives.rule(request.options).vjp(saved, gradient, wanted)


class _Both(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, settings: Settings, keys: Tensor, *arrays: Tensor | None
    ) -> tuple[Tensor, ...]:
        pair = operations.paired(request := settings.request(arrays), keys)
        ctx.settings = settings, *[Settings(each.options, each.offset) for each in pair]
        ctx.set_materialize_grads(False)
        # A plain rotation's gradient does not depend on q and k, but that of a norm does.
        sources = (None, None) if request.options.norm is None else (keys, arrays[0])
        ctx.save_for_backward(*sources, *arrays[1:])
        if all(each is None or holds_values(each) for each in (keys, *arrays)):
            results = execute(pair)
        else:
            with internals.below_autograd():
                results = call_pair_operator(request, keys)
        of_queries, of_keys = map(bool, _wanted(ctx))
        if not (of_queries and of_keys):
            # The results are (q, k), so this index picks the one whose inputs need no gradient.
            ctx.mark_non_differentiable(results[of_queries])
        return results

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # Activation checkpointing lets the saved tensors be read only once.
        keys, queries, *saved = ctx.saved_tensors
        joined, *apart = ctx.settings
        if keys is not None:
            pair = operations.paired(joined.request((queries, *saved)), keys)
            of_q, of_k = map(_with_norm, pair, gradients, _wanted(ctx))
            found = Arrays(**of_q, key_norm_weight=of_k.get("norm_weight"))
            return None, of_k.get("source"), *found[: 1 + len(saved)]
        requests = (each.request((None, *saved)).having(backend=None) for each in apart)
        undone = [
            r.options.operation.backward(r, g) for r, g in zip(requests, gradients, strict=True)
        ]
        of_queries, of_keys = gradients
        if of_queries is None or of_keys is None:
            of_queries, of_keys = (
                None if each.arrays.source is None else autograd.run(each) for each in undone
            )
        else:
            of_queries, of_keys = call_pair_operator(*Pair(*undone).joined())
        return None, of_keys, of_queries, *[None] * len(saved)


#: This is called as `apply(settings, keys, *arrays)` with the queries' arrays, for a pair that
#: `can_join` accepts.
apply = internals.bare_apply(_Both)
