"""The module that rotates queries and keys."""

# Annotations are not postponed here: an fx graph that holds one as a string cannot be pickled.
from typing import Any

from torch import Tensor, nn

from .. import _stored
from .._call import arguments, values
from .._call.names import Align
from ..encodings import RMSNorm, Rotary
from ..rotation import apply_rotary_qk

__all__ = ["RotaryEmbedding"]
__getattr__ = _stored.former_names(__name__)


class RotaryEmbedding(_stored.Upgraded, nn.Module):
    """Rotates queries and keys, which may have different numbers of heads. It holds no cache.

    Args:
        rotary: a `Rotary`, which sets the frequencies and the pairs. None means `Rotary()`.
        seq_axis: -2 for `(B, H, S, D)`, 1 for `(B, S, H, D)` and 0 for packed `(T, H, D)`.
        align: is needed if q and k differ in length. "end" gives q the last of k's positions, as in
            cached decoding, and "start" gives it the first.
        norm: an `RMSNorm` to apply to each head first. The module owns no weight for it: pass the
            model's pair of weights to `forward`, as `norm_weight`.

    >>> q, k = fastpe.nn.RotaryEmbedding()(torch.ones(1, 8, 5, 64), torch.ones(1, 2, 5, 64))
    >>> torch.equal(q[:, :2], k)
    True
    """

    def __init__(
        self,
        rotary: Rotary | None = None,
        *,
        seq_axis: int = -2,
        align: Align | None = None,
        norm: RMSNorm | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(rotary, Rotary | None):
            raise TypeError(f"rotary must be None or a Rotary, not {rotary!r}")
        self.rotary = rotary or Rotary()
        self.seq_axis = values.integer("seq_axis", seq_axis)
        self.align = arguments.checked_align("align", align)
        self.norm = arguments.checked_norm("norm", norm)
        self._guesses = False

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
        rotate: Any = _stored.rotate_both if self._guesses else apply_rotary_qk
        both = rotate(
            q,
            k,
            rotary=self.rotary,
            offset=0 if offset is None else offset,
            positions=positions,
            coordinates=coordinates,
            cos=cos,
            sin=sin,
            seq_axis=self.seq_axis,
            align=self.align,
            norm=self.norm,
            norm_weight=norm_weight,
        )
        return both[0], both[1]

    def extra_repr(self) -> str:
        norm = "" if self.norm is None else f", norm={self.norm}"
        return f"{self.rotary}, seq_axis={self.seq_axis}, align={self.align!r}{norm}"
