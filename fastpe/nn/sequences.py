"""Modules that give a sequence its positions."""

# Annotations are not postponed here: an fx graph that holds one as a string cannot be pickled.
from typing import Any

import torch
from torch import Tensor, nn

from .. import _stored
from .._arrays.torch import has_kernels
from .._call import arguments, values
from .._call.names import Preset
from .._run import seeds
from .._run.dispatch import dispatcher
from .._spec import Spec
from .._torch import internals
from .._torch.state import is_exporting_onnx
from ..additive import _ADD, _EMBED
from ..encodings import Grid, Sinusoidal
from ._stored_table import is_sequence_first, mismatch
from ._tutorial_call import explained

__all__ = [
    "LearnedPositionalEncoding",
    "PositionalEmbedding",
    "PositionalEncoding",
]
__getattr__ = _stored.former_names(__name__)


def _spec_of(encoding: Sinusoidal | Grid | Preset | None) -> Spec:
    """Return the `Spec` of an encoding or a preset's name, and refuse a learned table."""
    spec, table = arguments.split_encoding(encoding)
    if table is not None:
        raise TypeError("encoding is an array: for a table, use LearnedPositionalEncoding")
    return spec


def _kernels_rate(layer: nn.Module, fused: bool, like: Tensor) -> float | None:
    """Return the probability of dropout for the kernel, or None if the layer must be called.

    A user may have given the layer hooks, or put any module in its place. On a device with no
    kernel, and in an ONNX file, the framework's own dropout is the faster one.
    """
    if type(layer) is not nn.Dropout or internals.is_hooked(layer):
        return None
    if not (layer.training and layer.p):
        return 0.0
    is_ours = fused and (not isinstance(like, Tensor) or has_kernels(like))
    return layer.p if is_ours and not is_exporting_onnx() else None


# An fx graph holds a call of `_add` or `_embed`, so its dropout still follows the layer's mode.
# Pickled graphs call them by name and with these arguments, so a new argument needs a default.
@torch.fx.wrap
def _add(
    x: Tensor, encoding: object, offset: object, positions: object, mask: object, scale: object,
    seq_axis: int | None, channel_axis: int, layer: nn.Module, fused: bool,
) -> Tensor:  # fmt: skip
    """Run `fastpe.add_positional`, and then the dropout of `layer`."""
    rate = _kernels_rate(layer, fused, x)
    result: Tensor = dispatcher()(
        _ADD,
        x=x,
        encoding=encoding,
        offset=offset,
        positions=positions,
        mask=mask,
        scale=scale,
        seq_axis=seq_axis,
        channel_axis=channel_axis,
        dropout=rate or 0.0,
        seed=seeds.as_array(None, x) if rate else None,
    )
    return layer(result) if rate is None else result


@torch.fx.wrap
def _embed(
    ids: Tensor, weight: Tensor, encoding: object, offset: object, positions: object, mask: object,
    scale: object, seq_axis: int, out: None, backend: None, padding_idx: int | None,
    dropout: float = 0.0, layer: nn.Module | None = None, fused: bool = False,
) -> Tensor:  # fmt: skip
    """Run `fastpe.embed` with a `padding_idx`. A `layer` takes the place of `dropout`."""
    rate = dropout if layer is None else _kernels_rate(layer, fused, weight)
    result: Tensor = dispatcher()(
        _EMBED,
        ids=ids,
        weight=weight,
        encoding=encoding,
        offset=offset,
        positions=positions,
        mask=mask,
        scale=scale,
        seq_axis=seq_axis,
        out=out,
        backend=backend,
        padding_idx=padding_idx,
        dropout=rate or 0.0,
        seed=seeds.as_array(None, weight, ids) if rate else None,
    )
    return layer(result) if layer is not None and rate is None else result


class _Unstated(int):
    """The type of the default `batch_first`, which tells it from a True that the caller wrote."""

    def __repr__(self) -> str:
        return "True"


_UNSTATED: Any = _Unstated(True)


class _Additive(_stored.Upgraded, nn.Module):
    """The base of the modules that add an encoding to their input and then apply dropout.

    With `fused_dropout`, the kernel applies it in the same pass, with masks of its own. The `p` and
    the `training` of `dropout` still decide.
    """

    def __init__(
        self, scale: float, dropout: float, fused: bool, batch_first: bool, channel_axis: int = -1
    ) -> None:
        super().__init__()
        self.channel_axis = values.integer("channel_axis", channel_axis)
        self.scale = values.finite("scale", scale)
        self.dropout = nn.Dropout(dropout)
        self.fused_dropout = values.flag("fused_dropout", fused)
        self.batch_first = values.flag("batch_first", batch_first)

    def _encoding(self) -> object:
        return self.encoding

    # The older ONNX exporter passes every default by position, and makes a graph input of each int.
    # So no argument here is keyword-only, and `offset` defaults to None in place of 0.
    def forward(
        self,
        x: Tensor,
        offset: int | Tensor | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Return `dropout(scale * x + PE)`. The keywords are those of `fastpe.add_positional`."""
        axes = None if self.batch_first else 0, self.channel_axis
        # `self.dropout` would take a microsecond, in `nn.Module.__getattr__`.
        dropout: tuple[Any, bool] = self._modules["dropout"], self.fused_dropout
        return _add(x, self._encoding(), offset, positions, mask, self.scale, *axes, *dropout)

    def extra_repr(self) -> str:
        channels = f", channel_axis={self.channel_axis}" * (self.channel_axis != -1)
        fused = ", fused_dropout=False" * (not self.fused_dropout)
        return f"scale={self.scale}, batch_first={self.batch_first}{channels}{fused}"


class PositionalEncoding(_Additive):
    """Returns `dropout(scale * x + PE)` for x of shape `(B, S, D)`, with a sinusoidal encoding.

    It has no width, maximum length or buffer. The table that a hand-written module saved in a
    checkpoint, such as the tutorial's `pe`, is checked against the encoding and then dropped.

    Args:
        encoding: None for the Transformer paper's, a preset's name, a `Sinusoidal` or a `Grid`.
        scale: multiplies x before the encoding is added. The Transformer paper uses `D**0.5`.
        dropout: the probability of zeroing each element of the sum, in training mode.
        fused_dropout: whether the kernel applies dropout in the same pass. That is much faster on a
            CPU. With False, the masks are those that `nn.Dropout` draws.
        batch_first: whether the sequence is the second axis. With False it is the first. It must be
            given to load a checkpoint whose table is `(S, 1, D)`.
        channel_axis: the axis of x that holds the channels.

    >>> fastpe.nn.PositionalEncoding()(torch.zeros(1, 1, 4))
    tensor([[[0., 1., 0., 1.]]])
    """

    # The key of a hand-written module's table in a checkpoint. A pickle may hold another.
    _table_name = "pe"

    @explained
    def __init__(
        self,
        encoding: Sinusoidal | Grid | Preset | None = None,
        *,
        scale: float = 1.0,
        dropout: float = 0.0,
        fused_dropout: bool = True,
        batch_first: bool = _UNSTATED,
        channel_axis: int = -1,
    ) -> None:
        stated = batch_first is not _UNSTATED
        super().__init__(
            scale, dropout, fused_dropout, batch_first if stated else True, channel_axis
        )
        #: Whether `batch_first` is more than a default.
        self._knows_its_axes = stated
        self.encoding = _spec_of(encoding)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for key, stored in list(state_dict.items()):
            name = key.removeprefix(prefix)
            # An entry of a subclass's own, or of a child, is for PyTorch to load.
            is_owned = name in self._parameters or name in self._buffers or "." in name
            is_other = is_owned or name == "_extra_state" or not isinstance(stored, Tensor)
            if key.startswith(prefix) and (name == self._table_name or not is_other):
                reason = mismatch(stored, self.encoding)
                if reason is None:
                    del state_dict[key]
                    if self.batch_first and not self._knows_its_axes and is_sequence_first(stored):
                        rest[-1].append(
                            f"{key} has shape {tuple(stored.shape)}, which is a table for x of "
                            "shape (S, B, D), but this module expects (B, S, D) by default. Build "
                            "it with batch_first=False, or with batch_first=True if x is (B, S, D)"
                        )
                elif name == self._table_name:
                    del state_dict[key]
                    rest[-1].append(
                        f"{key} is not this module's encoding: {reason}. "
                        "fastpe.analysis.identify(table) finds the encoding of a sinusoidal table; "
                        "a learned one needs LearnedPositionalEncoding"
                    )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{self.encoding}, {super().extra_repr()}"


class LearnedPositionalEncoding(_Additive):
    """Returns `dropout(scale * x + weight[:S])` for x of shape `(B, S, D)`, with a trained table.

    The table `weight` starts as normal samples with a standard deviation of 0.02.

    Args:
        max_length: the number of positions in the table.
        dim: the number of channels, D.
        scale: multiplies x before the encoding is added. The Transformer paper uses `D**0.5`.
        dropout: the probability of zeroing each element of the sum, in training mode.
        fused_dropout: whether the kernel applies dropout in the same pass. That is much faster on a
            CPU. With False, the masks are those that `nn.Dropout` draws.
        batch_first: whether the sequence is the second axis. With False it is the first.
        channel_axis: the axis of x that holds the channels.
        device: where to make the parameters.
        dtype: the parameters' dtype.

    >>> fastpe.nn.LearnedPositionalEncoding(512, 8)(torch.zeros(2, 5, 8)).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        max_length: int,
        dim: int,
        *,
        scale: float = 1.0,
        dropout: float = 0.0,
        fused_dropout: bool = True,
        batch_first: bool = True,
        channel_axis: int = -1,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(scale, dropout, fused_dropout, batch_first, channel_axis)
        shape = values.integer("max_length", max_length, 1), values.integer("dim", dim, 1)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)

    def _encoding(self) -> Tensor:
        return self.weight

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, {self.weight.shape[1]}, {super().extra_repr()}"


class PositionalEmbedding(_Additive):
    """Maps `(B, S)` token ids to `dropout(scale * weight[ids] + PE)`, of shape `(B, S, D)`.

    Args:
        num_embeddings: the number of rows in `weight`, which behaves as `torch.nn.Embedding`'s
            does.
        dim: the number of channels, D.
        encoding: None for the Transformer paper's, a preset's name, a `Sinusoidal` or a `Grid`.
        padding_idx: a row of `weight` that starts at zero and gets no gradient. Padding still gets
            a position, unless `mask` says otherwise.
        max_length: if this is given, the positions are a trained table `position_weight` with that
            many rows, in place of `encoding`.
        scale: multiplies the embeddings before the encoding is added. The Transformer paper uses
            `D**0.5`.
        dropout: the probability of zeroing each element of the sum, in training mode.
        fused_dropout: whether the kernel applies dropout in the same pass. That is much faster on a
            CPU. With False, the masks are those that `nn.Dropout` draws.
        batch_first: whether the sequence is the second axis. With False it is the first.
        device: where to make the parameters.
        dtype: the parameters' dtype.

    >>> fastpe.nn.PositionalEmbedding(100, 4, padding_idx=0)(torch.tensor([[0]])).detach()
    tensor([[[0., 1., 0., 1.]]])
    """

    def __init__(
        self,
        num_embeddings: int,
        dim: int,
        encoding: Sinusoidal | Grid | Preset | None = None,
        *,
        padding_idx: int | None = None,
        max_length: int | None = None,
        scale: float = 1.0,
        dropout: float = 0.0,
        fused_dropout: bool = True,
        batch_first: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(scale, dropout, fused_dropout, batch_first)
        rows, dim = (
            values.integer("num_embeddings", num_embeddings, 1),
            values.integer("dim", dim, 1),
        )
        if (
            padding_idx is not None
            and not -rows <= values.integer("padding_idx", padding_idx) < rows
        ):
            raise ValueError(f"padding_idx is {padding_idx}, but there are only {rows} embeddings")
        if max_length is not None and encoding is not None:
            raise ValueError("max_length asks for a learned table, so encoding must be None")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        self.encoding = _spec_of(encoding) if max_length is None else None
        self.weight = nn.Parameter(torch.empty(rows, dim, device=device, dtype=dtype))
        self.position_weight: nn.Parameter | None = None
        if max_length is not None:
            length = values.integer("max_length", max_length, 1)
            self.position_weight = nn.Parameter(self.weight.new_empty(length, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)
        if self.padding_idx is not None:
            nn.init.zeros_(self.weight[self.padding_idx])
        if self.position_weight is not None:
            nn.init.normal_(self.position_weight, std=0.02)

    def forward(
        self,
        ids: Tensor,
        offset: int | Tensor | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """`ids` is `(B, S)`, or `(S, B)` if not `batch_first`. The keywords are `embed`'s."""
        encoding = self.encoding if self.position_weight is None else self.position_weight
        axis = -1 if self.batch_first else 0
        how = offset, positions, mask, self.scale, axis, None, None, self.padding_idx
        return _embed(ids, self.weight, encoding, *how, 0.0, self.dropout, self.fused_dropout)

    def extra_repr(self) -> str:
        rows, dim = self.weight.shape
        what = self.encoding or "learned"
        return f"{rows}, {dim}, {what}, padding_idx={self.padding_idx}, {super().extra_repr()}"
