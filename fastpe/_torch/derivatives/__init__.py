"""Each operation's derivatives, written with differentiable operations so that they nest."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..._call.request import Arrays, Derivative, Operation
from . import features, harmonics, hashing, norm, rotation, sequences
from .dropout import dropped
from .saved import Rule, SavedCall

_RULES = {
    Derivative.SUM: sequences.SUM,
    Derivative.CONCATENATION: sequences.CONCATENATION,
    Derivative.LOOKUP: sequences.LOOKUP,
    Derivative.ROTATION: rotation.RULE,
    Derivative.NORMED_ROTATION: norm.RULE,
    Derivative.FEATURES: features.RULE,
    Derivative.HASHING: hashing.RULE,
    Derivative.HARMONICS: harmonics.RULE,
}


@functools.cache
def rule(operation: Operation) -> Rule:
    derivative = operation.derivative
    assert derivative is not None, "it is only ever the last derivative"
    return _RULES[derivative]


def jvp(saved: SavedCall, tangents: Arrays) -> Tensor:
    """Return the result's tangent, which is the sum of the terms that the rule yields."""
    some = next(each for each in tangents if each is not None)
    zero = some.new_zeros((), dtype=getattr(torch, saved.problem.dtype))
    terms = rule(saved.options.operation).jvp(saved, tangents, zero)
    # Starting from `zero` makes the sum a new tensor. If it were an input's own tangent, a later
    # in-place operation on the result would change that too.
    total: Tensor = sum(terms, zero)
    total = total.expand(saved.problem.shape)
    if saved.options.drop_below:
        total = dropped(saved, total)
    return total.to(zero.dtype).contiguous()
