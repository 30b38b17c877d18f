"""Checking the table that a hand-written module left in a checkpoint against an encoding."""

from typing import Any

import torch
from torch import Tensor

from ..additive import encode


def mismatch(stored: Tensor, encoding: Any) -> str | None:
    """Return why `stored` is not a table of the encoding, or None if it is one.

    A table has shape (S, D), (1, S, D) or (S, 1, D).
    """
    shape = tuple(stored.shape)
    if not stored.is_floating_point() or not (
        len(shape) == 2 or (len(shape) == 3 and 1 in shape[:2])
    ):
        return f"a {stored.dtype} tensor of shape {shape} is not a table of positions"
    if stored.is_meta or stored.numel() == 0:
        return None
    table = stored.detach().reshape(-1, shape[-1]).cpu().double()
    try:
        exact = torch.from_numpy(encode(len(table), shape[-1], encoding, dtype="float64"))
    except ValueError as error:
        return str(error)
    # The tolerance allows for float32 angles, with which such tables are made, and for the rounding
    # of a table that has been cast to a 16-bit type since.
    rounding = 0.0
    for dtype in (torch.float16, torch.bfloat16):
        if torch.equal(table.to(dtype).double(), table):
            rounding = torch.finfo(dtype).eps
    position = torch.arange(len(table), device="cpu")[:, None] + abs(getattr(encoding, "start", 0))
    allowed = (rounding + 1e-6 + 4e-7 * position) * exact.abs().max()
    wrong = ~((table - exact).abs() <= allowed)
    if not wrong.any():
        return None
    row, column = wrong.nonzero()[0].tolist()
    return (
        f"row {row}, column {column} holds {table[row, column]:.6f}, but {encoding} gives "
        f"{exact[row, column]:.6f}. fastpe.analysis.identify(table) finds the encoding of a "
        "sinusoidal table; a learned one needs LearnedPositionalEncoding"
    )
