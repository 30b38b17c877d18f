"""The module that rotates queries and keys."""

# Annotations are not postponed here: an fx graph that holds one as a string cannot be pickled.
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from .._call import arguments, tracing, values
from .._call.shapes import follows_length
from .._torch.tokens import adopt
from ..encodings import RMSNorm, Rotary
from ..rotary import apply_rotary, apply_rotary_qk

__all__ = ["RotaryEmbedding"]


def _sequence_axis(name: str, array: Tensor, k: Tensor, seq_axis: int) -> int:
    """Return the sequence axis of `array`, which `apply_rotary` has already accepted for k.

    `name` says whether it holds the positions, the coordinates, cos or sin.
    """
    token_axes = array.ndim - (name != "positions")
    return seq_axis % k.ndim if token_axes == k.ndim - 1 else token_axes - 1


def _greatest(positions: Tensor, axis: int) -> Tensor:
    """Return the greatest finite position along the axis. No other counts for a call's length."""
    if positions.is_floating_point():
        least = torch.finfo(positions.dtype).min
        return positions.detach().nan_to_num(least, least).amax(axis, keepdim=True)
    return positions.long().amax(axis, keepdim=True).to(positions.dtype)


def _rotate_ends(
    q: Tensor, k: Tensor, rotary: Rotary, seq_axis: int, **where: Any
) -> tuple[Tensor, Tensor]:
    """Rotate q and k, giving q the positions of k's last tokens.

    Pickled fx graphs refer to this function by its name, so that must not change.
    """
    if tracing.is_proxy(q, k):
        return tracing.defer(_rotate_ends, q=q, k=k, rotary=rotary, seq_axis=seq_axis, **where)
    length = q.shape[seq_axis]
    skipped = k.shape[seq_axis] - length
    if skipped < 0:
        raise ValueError(
            f'q has shape {tuple(q.shape)} and k {tuple(k.shape)}, but with align="end" q must be '
            "no longer than k"
        )
    if skipped == 0:
        return apply_rotary_qk(q, k, rotary, seq_axis=seq_axis, **where)
    norm = where.pop("norm", None)
    of_q, of_k = arguments.split_weights(where.pop("norm_weight", None))
    keys = apply_rotary(k, rotary, seq_axis=seq_axis, norm=norm, norm_weight=of_k, **where)

    offset = where.pop("offset")
    given: dict[str, Any] = {name: adopt(each) for name, each in where.items() if each is not None}
    # A matrix of cos or sin has a row for each position. Any other input has an entry for each
    # token, and must be cut down to q's tokens.
    per_token = [name for name in given if name not in ("cos", "sin") or given[name].ndim > 2]
    # Under a scaling that follows the length, q must get the length that k got. So q takes along
    # one spare token, at k's greatest position.
    spare = bool(per_token) and follows_length(rotary)
    for name in per_token:
        whole = given[name]
        axis = _sequence_axis(name, whole, k, seq_axis)
        if whole.shape[axis] == k.shape[seq_axis]:
            given[name] = whole.narrow(axis, skipped, length)
        if spare:
            given[name] = torch.cat([given[name], _greatest(whole, axis)], axis)
    if spare:
        shape = [1 if axis == seq_axis % q.ndim else n for axis, n in enumerate(q.shape)]
        q = torch.cat([q, q.new_zeros(shape)], seq_axis)
    if not per_token:
        if offset is None or isinstance(offset, np.integer):
            offset = int(offset or 0)
        offset = (offset if values.is_integer(offset) else adopt(offset).long()) + skipped
    queries = apply_rotary(
        q, rotary, seq_axis=seq_axis, offset=offset, norm=norm, norm_weight=of_q, **given
    )
    return queries.narrow(seq_axis, 0, length).contiguous(), keys


class RotaryEmbedding(nn.Module):
    """Rotates queries and keys, which may have different numbers of heads. It holds no cache.

    Args:
        rotary: a `Rotary`, which sets the frequencies and the pairs. None means `Rotary()`.
        seq_axis: -2 for `(B, H, S, D)`, 1 for `(B, S, H, D)` and 0 for packed `(T, H, D)`.
        align: if q is shorter than k, "start" gives it k's first positions, and "end" gives it k's
            last, as in cached decoding.
        norm: an `RMSNorm` to apply to each head first. The module owns no weight for it: pass the
            model's pair of weights to `forward`, as `norm_weight`.

    >>> q, k = fastpe.nn.RotaryEmbedding()(torch.ones(1, 8, 5, 64), torch.ones(1, 2, 5, 64))
    >>> torch.equal(q[:, :2], k)
    True
    """

    # A module that was pickled before these attributes existed gets these defaults.
    align = "start"
    norm: RMSNorm | None = None

    def __init__(
        self,
        rotary: Rotary | None = None,
        *,
        seq_axis: int = -2,
        align: Literal["start", "end"] = "start",
        norm: RMSNorm | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(rotary, Rotary | None):
            raise TypeError(f"rotary must be None or a Rotary, not {rotary!r}")
        self.rotary = rotary or Rotary()
        self.seq_axis = values.integer("seq_axis", seq_axis)
        self.align = values.choice("align", align, ("start", "end"))
        self.norm = arguments.checked_norm("norm", norm)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        offset: int | Tensor | None = None,
        positions: Tensor | None = None,
        coordinates: Tensor | None = None,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        norm_weight: tuple[Tensor | None, Tensor | None] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The keywords are those of `fastpe.apply_rotary_qk`, and describe k's tokens."""
        where: dict[str, Any] = {"offset": 0 if offset is None else offset, "positions": positions}
        where |= {"coordinates": coordinates, "cos": cos, "sin": sin}
        where |= {"norm": self.norm, "norm_weight": norm_weight}
        if self.align == "end":
            both = _rotate_ends(q, k, self.rotary, self.seq_axis, **where)
        else:
            both = apply_rotary_qk(q, k, self.rotary, seq_axis=self.seq_axis, **where)
        return both[0], both[1]

    def extra_repr(self) -> str:
        norm = "" if self.norm is None else f", norm={self.norm}"
        return f"{self.rotary}, seq_axis={self.seq_axis}, align={self.align!r}{norm}"
