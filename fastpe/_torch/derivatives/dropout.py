"""The derivative of dropout, which applies the same mask to a gradient or a tangent.

No mask is saved. A kernel makes it again from the seed, as an add that has no encoding.
"""

from __future__ import annotations

import math

from torch import Tensor

from ..._call import views
from ..._call.operations import ADD
from ..._call.request import Arrays, Options, Request
from ..._spec import LEARNED
from .saved import SavedCall


def dropped(saved: SavedCall, tensor: Tensor, scale: float = 1.0) -> Tensor:
    """Return `scale * tensor` under the call's mask. Both tensors have their channels last."""
    (options, arrays, *_), axis = saved.request, saved.problem.channel_axis
    # The mask follows the result's own order of axes, and the kernel is fastest on long rows.
    rows = whole = views.move_channels_back(tensor, axis)
    if axis != -1:  # `flatten` would fail under autograd's `is_grads_batched`.
        rows = whole.reshape(*whole.shape[: axis + 1], math.prod(whole.shape[axis + 1 :]))
    if rows.stride(-1) != 1:
        rows = rows.contiguous()
    options = Options(ADD, LEARNED, scale=scale, axis=-2, threshold=options.threshold)
    result = saved.run(Request(options, Arrays(source=rows, seed=arrays.seed)))
    return views.move_channels_last(result.view(whole.shape), axis)
