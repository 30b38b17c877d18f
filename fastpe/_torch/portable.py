"""Each operation in standard PyTorch operations with float64 angles, for export to ONNX."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _plan
from .._execute import follows_length
from .._request import Request
from .._shapes import Problem, grid_of
from . import tokens


def _double(number: float, device: torch.device) -> Tensor:
    return torch.tensor(number, dtype=torch.float64, device=device)  # a bare float becomes float32


def _code(problem: Problem, request: Request, device: torch.device) -> Tensor:
    options, arrays = request.options, request.arrays
    live = tokens.unmasked(problem, request, device)
    if options.encoding is None:
        rows = tokens.positions(problem, request, device)
        code: Tensor = arrays.table[rows if live is None else rows * live]
    else:
        if grid_of(options.encoding) and arrays.positions is None:
            where = tokens.cells(problem, request, device).double()
        else:
            moved = request.having(offset=request.offset + _plan.start(options))
            where = tokens.positions(problem, moved, device).double()
        rates, shifts, rows = tokens.waves(problem, request, device)
        if arrays.phase is not None:
            shifts = shifts + arrays.phase.double().expand(arrays.table.shape[0])[rows]
        angles = (where if problem.coordinates else where[..., None]) @ rates + shifts
        # Runtimes have long had a float64 sine, but not a float64 cosine.
        code = torch.sin(angles + _double(torch.pi / 2, device))
        code = code * _double(_plan.amplitude(options), device)
    return code if live is None else torch.where(live[..., None], code, torch.zeros_like(code))


def _rotate(x: Tensor, code: Tensor, layout: str) -> Tensor:
    width = code.shape[-1]
    cosine, sine = code[..., : width // 2], code[..., width // 2 :]
    if layout == "halves":
        a, b = x[..., : width // 2], x[..., width // 2 : width]
    else:
        a, b = x[..., 0:width:2], x[..., 1:width:2]
    pairs = [a * cosine - b * sine, b * cosine + a * sine]
    turned = torch.stack(pairs, dim=-2 if layout == "halves" else -1).flatten(-2)
    return torch.cat([turned, x[..., width:]], dim=-1)


def evaluate(request: Request) -> Tensor:
    options, arrays, problem = request.options, request.arrays, tokens.problem_of(request)
    if follows_length(options.encoding):
        raise ValueError("dynamic scaling cannot be exported to ONNX: fix it with at_length()")
    dtype = getattr(torch, problem.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    leader = getattr(arrays, options.leader(arrays))
    code = _code(problem, request, leader.device).to(wide)
    if options.operation in ("add", "embed"):
        x = leader if arrays.ids is None else torch.nn.functional.embedding(arrays.ids, leader)
        return (x.to(wide) * _double(options.scale, x.device).to(wide) + code).to(dtype)
    if options.operation == "rotate":
        return _rotate(leader.to(wide), code, options.encoding.layout).to(dtype)
    code = code.to(dtype).expand(*problem.tokens, problem.coded)
    return torch.cat([leader, code], dim=-1) if problem.copied else code
