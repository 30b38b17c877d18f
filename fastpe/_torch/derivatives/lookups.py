"""Looking up a matrix's rows by index, and its gradient, for indices that may lie outside it.

On a GPU such an index is not refused: it gives a row of NaN. It must then neither be read out of
bounds here, nor add to the gradient of a row that it never used.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._call.request import Layout

_sum_rows: Callable[..., Tensor] = torch.ops.aten.embedding_dense_backward.default


def sum_rows(
    values: Tensor, rows: Tensor, like: Layout, skipped: int | None = None, checked: bool = False
) -> Tensor:
    """Return the gradient of a matrix of layout `like`, given `values`, that of `matrix[rows]`.

    The row `skipped` gets no gradient. Unless the forward pass has `checked` that no row lies
    outside the matrix, such rows add to a spare one after its last.
    """
    count, skipped = like.shape[0], -1 if skipped is None else skipped
    rows = rows if rows.dtype == torch.int64 else rows.long()
    if checked:
        return _sum_rows(values, rows, count, skipped, False)
    return _sum_rows(values, rows.clamp(-1, count) % (count + 1), count + 1, skipped, False)[:count]


def rows(matrix: Tensor, ids: Tensor) -> Tensor:
    return matrix[ids.long().clamp(0, matrix.shape[0] - 1)]
