"""The autograd function of `apply_rotary_qk`.

Queries and keys are rotated in one launch. With an autograd function for each, the backward pass
would take two. So one function returns both results, and rotates both gradients back in one launch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._call import operations
from .._call.names import Array
from .._call.request import Arrays, Layout, Options, Pair, Request
from . import autograd, internals
from .autograd import Call, Context, Described
from .derivatives.saved import backward
from .schemas import call_pair_operator
from .state import needs_gradient, traced

#: These name the source and the norm's weight of q, and those of k.
_OWN = ("source", "norm_weight"), ("keys", "key_norm_weight")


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
    others = (each for field, each in pair.queries.arrays.given() if field not in _OWN[0])
    return not any(isinstance(each, Tensor) and needs_gradient(each) for each in others)


def _apart(options: Options, inputs: Described, wanted: tuple[str, ...]) -> list[Call]:
    """Split a call whose first input is k into the calls of q and of k, from an offset of 0."""
    keys, *arrays = (each and Layout(*each) for each in inputs)  # type: ignore[arg-type]
    pair, calls = operations.paired(Request(options, Arrays(*arrays)), keys), []
    for request, names in zip(pair, _OWN, strict=True):
        own = tuple(field for field, name in zip(_OWN[0], names, strict=True) if name in wanted)
        calls.append(
            (request.options, request.offset, tuple(a and a[:2] for a in request.arrays), own)
        )
    return calls


_remembered = functools.lru_cache(maxsize=4096)(_apart)


def _rotated_back(request: Request, of_queries: Tensor, of_keys: Tensor) -> Pair:
    return operations.paired(backward(request.having(backend=None), of_queries), of_keys)


class _Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, done: tuple[Any, ...], *_: Tensor) -> tuple[Tensor, ...]:
        results: tuple[Tensor, ...] = autograd.Replayed.forward(ctx, done)
        for result, (source, weight) in zip(results, _OWN, strict=True):
            if source not in ctx.fields and weight not in ctx.fields:
                ctx.mark_non_differentiable(result)
        return results

    @staticmethod
    def backward(ctx: Context, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        options, offset, inputs, wanted = ctx.call
        saved = dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
        has_both = len(wanted) == 2 and given[0] is not None and given[1] is not None
        # With a norm, q and k go back in a launch each. A GPU's kernel for both would have too few
        # registers: it needs 253 and spills, where that for one needs 185 (bfloat16, sm_90).
        if options.norm is None and has_both:
            return None, *autograd.replayed(_rotated_back, options, offset, Arrays(**saved), *given)
        found: dict[str, Tensor | None] = {}
        owns = [[saved.pop(name, None) for name in names] for names in _OWN]
        calls = (_apart if traced() else _remembered)(options, inputs, wanted)
        for (own, more, layouts, fields), (x, weight), names, gradient in zip(
            calls, owns, _OWN, given, strict=True
        ):
            if gradient is not None and fields:
                arrays = Arrays(x, norm_weight=weight, **saved)
                each = autograd.gradients((own, offset + more, layouts, fields), arrays, gradient)
                found |= zip(names, map(each.get, _OWN[0]), strict=True)
        return None, *map(found.get, wanted)


apply = internals.bare_apply(_Both)


def tied(pair: Pair, varies: Callable[[Array], bool], results: Array) -> tuple[Any, ...]:
    """Return the arguments with which `apply` ties a pair's finished results to its inputs."""
    (options, arrays, offset, _), keys = pair.joined()
    given = dict(arrays.given()) | {"keys": keys}
    wanted = tuple(name for name in (*_OWN[0], *_OWN[1]) if name in given and varies(given[name]))
    # A plain rotation's gradient does not depend on q and k, but that of a norm does.
    unused = ("source", "keys") if options.norm is None else ()
    kept = {name: each for name, each in given.items() if name not in unused}
    call = options, offset, autograd.described([keys, *arrays]), wanted
    return autograd.tied(call, given, kept, results)


def differentiably(pair: Pair) -> Array:
    """Rotate a pair that `can_join` accepts by its operator, and tie the results to the inputs."""
    with internals.below_autograd():
        results = call_pair_operator(*pair.joined())
    return apply(*tied(pair, needs_gradient, results))
