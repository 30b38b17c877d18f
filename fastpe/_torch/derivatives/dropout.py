"""The derivative of dropout, which applies the same mask to a gradient or a tangent.

No mask is saved. A kernel makes it again from the seed.
"""

from __future__ import annotations

import math

from torch import Tensor

from ..._call import views
from .saved import SavedCall


def dropped(saved: SavedCall, tensor: Tensor, scale: float = 1.0) -> Tensor:
    """Return `scale * tensor` under the call's mask. Both tensors have their channels last."""
    axis = saved.problem.channel_axis
    # The mask follows the result's own order of axes, and the kernel is fastest on long rows.
    rows = whole = views.move_channels_back(tensor, axis)
    if axis != -1:  # `flatten` would fail under autograd's `is_grads_batched`.
        rows = whole.reshape(*whole.shape[: axis + 1], math.prod(whole.shape[axis + 1 :]))
    return views.move_channels_last(saved.backward(rows, scale=scale).view(whole.shape), axis)
