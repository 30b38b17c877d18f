"""Each operation in standard PyTorch operations with float64 angles, for export to ONNX."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._call.request import Problem, Request
from .._call.shapes import follows_length, grid_of
from .._plan import lowering
from .._spec import Learned
from ..encodings import Rotary
from . import channels, tokens
from .state import watched

_Constant = Callable[[np.ndarray, torch.device], Tensor]


def is_exporting() -> bool:
    """Whether this thread is being traced for ONNX. Its flag alone is the whole process's."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export() and watched()


def onnx_constant(values: np.ndarray, device: torch.device) -> Tensor:
    """As ONNX's own node, for a program that is exported already and can gain no tensors."""
    if values.dtype == np.float64:  # which the node's attributes cannot hold
        fractions, exponents = np.frexp(values)
        digits, places = (
            onnx_constant(each.astype(np.int64), device).double()
            for each in (fractions * 2.0**53, exponents - 53)
        )
        return digits * torch.pow(torch.full_like(places, 2), places)
    attributes = {"value_ints": values.ravel().tolist()}
    flat = torch.onnx.ops.symbolic(
        "Constant", (), attributes, dtype=torch.int64, shape=(values.size,)
    )
    return flat.reshape(values.shape).to(device)


def _double(number: float | Tensor, device: torch.device, constant: _Constant) -> Tensor:
    if isinstance(number, Tensor):
        return number.to(device, torch.float64)
    return constant(np.array(number, np.float64), device)  # a bare float becomes float32


def _encoding(
    problem: Problem, request: Request, device: torch.device, constant: _Constant
) -> Tensor:
    options, arrays = request.options, request.arrays
    live = tokens.unmasked(problem, request, device)
    if isinstance(options.encoding, Learned):
        rows = tokens.positions(problem, request, device)
        pe: Tensor = arrays.table[rows if live is None else rows * live]
    else:
        if grid_of(options.encoding) and arrays.positions is None:
            where = tokens.cells(problem, request, device).double()
        else:
            moved = request.having(offset=request.offset + lowering.start(options))
            where = tokens.positions(problem, moved, device).double()
        waves = tokens.waves(problem, request, device, constant)
        angles = waves.angles(where if problem.coordinates else where[..., None]) + waves.shifts
        if arrays.phase is not None:
            angles = angles + arrays.phase.double().expand(arrays.table.shape[0])[waves.rows]
        # Runtimes have long had a float64 sine, but not a float64 cosine.
        pe = torch.sin(angles + _double(torch.pi / 2, device, constant))
        pe = pe * _double(lowering.amplitude(options), device, constant)
    return pe if live is None else torch.where(live[..., None], pe, torch.zeros_like(pe))


def _rotate(problem: Problem, request: Request, x: Tensor, constant: _Constant) -> Tensor:
    rotary, arrays = request.options.encoding, request.arrays
    assert isinstance(rotary, Rotary)
    if arrays.table is None:
        cosine, sine = _encoding(problem, request, x.device, constant).to(x.dtype).chunk(2, dim=-1)
    else:
        amplitude = _double(rotary.amplitude, x.device, constant).to(x.dtype)
        cosine, sine = (
            tokens.rows(problem, request, each).to(x.dtype) * amplitude
            for each in (arrays.table, -arrays.phase if request.options.backwards else arrays.phase)
        )
    a, b = channels.split(x, rotary, problem)
    return channels.join(a * cosine - b * sine, b * cosine + a * sine, x, rotary, problem)


def evaluate(request: Request, constant: _Constant = tokens.constant) -> Tensor:
    return tokens.plainly(request, lambda each: _evaluate(each, constant))


def _evaluate(request: Request, constant: _Constant) -> Tensor:
    options, arrays, problem = request.options, request.arrays, tokens.problem_of(request)
    if follows_length(options.encoding):
        raise ValueError(
            "dynamic scaling and longrope cannot be exported to ONNX: fix them with at_length()"
        )
    dtype = getattr(torch, problem.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    leader = request.leading_array()
    if isinstance(options.encoding, Rotary):
        return _rotate(problem, request, leader.to(wide), constant).to(dtype)
    pe = _encoding(problem, request, leader.device, constant).to(wide)
    if options.operation.combine == "add":
        x = leader if arrays.ids is None else torch.nn.functional.embedding(arrays.ids, leader)
        return (x.to(wide) * _double(options.scale, x.device, constant).to(wide) + pe).to(dtype)
    pe = pe.to(dtype).expand(*problem.tokens, problem.encoded)
    return torch.cat([leader, pe], dim=-1) if problem.copied else pe
