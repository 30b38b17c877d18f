"""The derivative of dropout, which applies the same mask to a gradient or a tangent.

No mask is saved. A kernel makes it again from the seed.
"""

from __future__ import annotations

import math

from torch import Tensor

from ..._call import views
from ..._call.request import Request
from .saved import SavedCall, backward, with_adjacent_columns


def _scaled_backward(request: Request, gradient: Tensor, scale: float) -> Request:
    return backward(request, gradient).having(scale=scale)


def dropped(saved: SavedCall, tensor: Tensor, scale: float = 1.0) -> Tensor:
    """Return `scale * tensor` under the call's mask. Both tensors have their channels last."""
    if (axis := saved.problem.channel_axis) == -1:
        result: Tensor = saved.derived(_scaled_backward, with_adjacent_columns(tensor), scale)
        return result
    # The mask follows the result's own order of axes, and the kernel is fastest on long rows.
    # `flatten` would fail under autograd's `is_grads_batched`.
    whole = views.move_channels_back(tensor, axis)
    rows = whole.reshape(*whole.shape[: axis + 1], math.prod(whole.shape[axis + 1 :]))
    result = saved.derived(_scaled_backward, with_adjacent_columns(rows), scale)
    return views.move_channels_last(result.view(whole.shape), axis)
