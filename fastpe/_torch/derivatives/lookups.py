"""Looking up a matrix's rows by index, and its gradient, for indices that may lie outside it.

On a GPU such an index is not refused: it gives a row of NaN. It must then neither be read out of
bounds here, nor add to the gradient of a row that it never used.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..._call.request import Layout


def sum_rows(values: Tensor, rows: Tensor, like: Layout, skipped: int | None = None) -> Tensor:
    """Return the gradient of a matrix of layout `like`, given `values`, that of `matrix[rows]`.

    A row outside the matrix, which gave NaN, adds nothing. The row `skipped` gets no gradient.
    """
    count, width = like.shape
    values, rows = values.reshape(-1, width), rows.reshape(-1).long()
    if not values.is_cpu:
        values = torch.where(((rows >= 0) & (rows < count))[:, None], values, 0)
    rows = rows.clamp(0, count - 1)
    skipped = -1 if skipped is None else skipped
    return torch.ops.aten.embedding_dense_backward(values, rows, count, skipped, False)


def rows(matrix: Tensor, ids: Tensor) -> Tensor:
    return matrix[ids.long().clamp(0, matrix.shape[0] - 1)]
