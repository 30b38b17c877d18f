"""A rotation's pairs as two tensors, and back."""

from __future__ import annotations

import torch
from torch import Tensor

from .._call import rotations
from .._call.request import Problem
from ..encodings import Rotary


def split(x: Tensor, rotary: Rotary, problem: Problem) -> tuple[Tensor, Tensor]:
    """The first channel of each pair, and the second."""
    runs = [x.narrow(-1, first, end - first) for first, end in rotations.runs(rotary, problem)]
    if rotary.layout != "halves":
        return runs[0][..., 0::2], runs[0][..., 1::2]
    firsts, seconds = zip(*(each.chunk(2, dim=-1) for each in runs), strict=True)
    return torch.cat(firsts, dim=-1), torch.cat(seconds, dim=-1)


def join(firsts: Tensor, seconds: Tensor, rest: Tensor, rotary: Rotary, problem: Problem) -> Tensor:
    """The inverse, with the other channels taken from `rest`."""
    if rotary.layout == "halves":
        sizes = [(end - first) // 2 for first, end in rotations.runs(rotary, problem)]
        blocks = zip(firsts.split(sizes, dim=-1), seconds.split(sizes, dim=-1), strict=True)
        turned = [half for block in blocks for half in block]
    else:
        turned = [
            torch.stack([firsts, seconds], dim=-1).reshape(*firsts.shape[:-1], problem.encoded)
        ]
    before = [rest[..., : problem.first]] if problem.first else []
    end = problem.first + problem.encoded
    return torch.cat(
        [*before, *turned, *([rest[..., end:]] if end < rest.shape[-1] else [])], dim=-1
    )
