"""The module that rotates queries and keys."""

# Annotations are not postponed here: an fx graph that holds one as a string cannot be pickled.
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._call import tracing, values
from ..encodings import Rotary
from ..rotary import apply_rotary, apply_rotary_qk

__all__ = ["RotaryEmbedding"]


def _rotate_ends(q: Tensor, k: Tensor, rotary: Rotary, seq_axis: int, **where: Any) -> Any:
    """With q as the last of k's tokens. Pickled fx graphs name this function."""
    if tracing.is_proxy(q, k):
        return tracing.defer(_rotate_ends, q=q, k=k, rotary=rotary, seq_axis=seq_axis, **where)
    skipped = k.shape[seq_axis] - q.shape[seq_axis]
    if skipped < 0:
        raise ValueError(
            f'q has shape {tuple(q.shape)} and k {tuple(k.shape)}, but with align="end" q must be '
            "no longer than k"
        )
    if skipped == 0:
        return apply_rotary_qk(q, k, rotary, seq_axis=seq_axis, **where)
    keys, last = apply_rotary(k, rotary, seq_axis=seq_axis, **where), dict(where)
    for name, tail in (("positions", 0), ("coordinates", 1), ("cos", 1), ("sin", 1)):
        if where[name] is not None and not (name in ("cos", "sin") and where[name].ndim == 2):
            given = torch.as_tensor(where[name], device=getattr(where[name], "device", "cpu"))
            along = seq_axis % k.ndim if given.ndim - tail == k.ndim - 1 else given.ndim - tail - 1
            last[name] = (
                given.narrow(along, skipped, q.shape[seq_axis]) if given.shape[along] > 1 else given
            )
    if all(last[name] is where[name] for name in where) and getattr(where["cos"], "ndim", 2) == 2:
        last["offset"] = where["offset"] + skipped
    return apply_rotary(q, rotary, seq_axis=seq_axis, **last), keys


class RotaryEmbedding(nn.Module):
    """Rotates queries and keys, which may have different numbers of heads. It holds no cache.

    A q shorter than its k has k's first positions, or with `align="end"` its last.

    >>> q, k = fastpe.nn.RotaryEmbedding()(torch.ones(1, 8, 5, 64), torch.ones(1, 2, 5, 64))
    >>> torch.equal(q[:, :2], k)
    True
    """

    align = "start"  # for a pickle that has none

    def __init__(
        self,
        rotary: Rotary | None = None,
        *,
        seq_axis: int = -2,
        align: Literal["start", "end"] = "start",
    ) -> None:
        super().__init__()
        if not isinstance(rotary, Rotary | None):
            raise TypeError(f"rotary must be None or a Rotary, not {rotary!r}")
        self.rotary = rotary or Rotary()
        self.seq_axis = values.integer("seq_axis", seq_axis)
        self.align = values.choice("align", align, ("start", "end"))

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        offset: int | Tensor | None = None,
        positions: Tensor | None = None,
        coordinates: Tensor | None = None,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The keywords are those of `fastpe.apply_rotary_qk`, and describe k's tokens."""
        where: dict[str, Any] = {"offset": 0 if offset is None else offset, "positions": positions}
        where |= {"coordinates": coordinates, "cos": cos, "sin": sin}
        if self.align == "end":
            both = _rotate_ends(q, k, self.rotary, self.seq_axis, **where)
        else:
            both = apply_rotary_qk(q, k, self.rotary, seq_axis=self.seq_axis, **where)
        return both[0], both[1]

    def extra_repr(self) -> str:
        return f"{self.rotary}, seq_axis={self.seq_axis}, align={self.align!r}"
