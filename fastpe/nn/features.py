"""Modules that map points to Fourier features. Each tells its output width as `out_dim`."""

# Annotations are not postponed here: an fx graph that holds one as a string cannot be pickled.
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from .. import _stored
from .._call import arguments, tracing, values
from .._call.names import Array, ArrayLike, ColumnLayout, Convention, Like
from .._portable.operations import problem_of
from .._torch import internals
from .._torch.tokens import adopt
from ..features import fourier_features, nerf_features
from ..weights import gaussian_weights

__all__ = ["FourierEmbedding", "NerfEncoding", "RandomFourierFeatures"]


def _widest(device: torch.device) -> torch.dtype:
    """Return the most precise dtype that the device has."""
    return torch.float32 if device.type == "mps" else torch.float64


def check_width(name: str, points: Tensor, width: int) -> None:
    """Refuse points with another number of coordinates, unless a tracer hides their shape."""
    sizeless = not torch.compiler.is_compiling() and (
        internals.is_tracing() or tracing.is_proxy(points)
    )
    if not sizeless and (points.ndim == 0 or points.shape[-1] != width):
        raise ValueError(f"{name} has shape {tuple(points.shape)}, but needs (..., {width})")


class FourierEmbedding(_stored.Upgraded, nn.Module):
    """Maps points of shape `(..., in_dim)` to Fourier features of shape `(..., out_dim)`.

    `weights` is in the state dict, as a float64 buffer (float32 on MPS) or a float32 parameter.
    Casting the module leaves it at least that precise, because in bfloat16 a frequency of 100 would
    be off by a quarter of a radian per unit. The output has the dtype of the points.

    Args:
        weights: a `(rows, in_dim)` matrix in radians, or a function `(in_dim, dim) -> matrix`.
        in_dim: the number of coordinates of a point. A matrix implies it.
        dim: the number of features. By default, a matrix gives `2 * rows` of them.
        trainable: whether `weights` is a parameter.
        amplitude: multiplies the features.
        layout: "halves" puts all the cosines before all the sines, and "interleaved" alternates
            them.
        cos_first: whether the cosines come first.

    >>> fastpe.nn.FourierEmbedding(fastpe.power2_weights, 2, 16)(torch.rand(5, 2)).shape
    torch.Size([5, 16])
    """

    weights: Tensor
    #: `reset_parameters` restores these weights, if they are known.
    _initial: Tensor | None

    def __init__(
        self,
        weights: ArrayLike | Callable[[int, int], Array],
        in_dim: int | None = None,
        dim: int | None = None,
        *,
        trainable: bool = False,
        amplitude: float = 1.0,
        layout: ColumnLayout = "halves",
        cos_first: bool = True,
    ) -> None:
        super().__init__()
        if callable(weights):
            weights = weights(values.integer("in_dim", in_dim, 1), values.integer("dim", dim, 1))
        device = weights.device if isinstance(weights, Tensor) else torch.get_default_device()
        matrix = adopt(weights).detach()
        if in_dim is None:
            in_dim = matrix.shape[-1] if matrix.ndim else 1
        point = torch.empty(values.integer("in_dim", in_dim, 1), device="meta")
        request = arguments.fourier(
            point, dim, layout, cos_first, weights=matrix, amplitude=amplitude
        )
        self.in_dim, self.out_dim = in_dim, problem_of(request).encoded
        self.amplitude, self.layout, self.cos_first = amplitude, layout, cos_first
        self._initial = None if matrix.is_meta else matrix.cpu().to(torch.float64, copy=True)
        if trainable:
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
            self.weights = nn.Parameter(matrix.to(device, dtype, copy=True))
        else:
            self.register_buffer("weights", matrix.to(_widest(device)).to(device, copy=True))

    def reset_parameters(self) -> None:
        """Restore the matrix that it was built with, as is needed after `to_empty`."""
        if self._initial is not None:
            self.weights.detach().copy_(self._initial.to(self.weights.dtype))
        elif not self.weights.is_meta:
            raise RuntimeError(
                "this module does not know its first weights, because they were a meta tensor or "
                "an older fastpe pickled it: load them with load_state_dict()"
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move or cast the module as PyTorch does, but keep `weights` from losing precision."""
        least = torch.float32 if isinstance(self.weights, nn.Parameter) else torch.float64

        def keeping_precision(tensor: Tensor) -> Tensor:
            target = fn(tensor.new_empty(0, dtype=torch.float32)).device
            if tensor.dtype == torch.float64 and _widest(target) != torch.float64:
                tensor = tensor.float()
            result = fn(tensor)
            if result.dtype == tensor.dtype or result.dtype.itemsize >= least.itemsize:
                return result
            return tensor.to(result.device)

        super()._apply(keeping_precision, recurse)
        return self

    def forward(self, points: Tensor) -> Tensor:
        """Map points of shape `(..., in_dim)` to features of shape `(..., out_dim)`."""
        return fourier_features(
            points,
            self.weights,
            dim=self.out_dim,
            amplitude=self.amplitude,
            layout=self.layout,
            cos_first=self.cos_first,
        )

    def extra_repr(self) -> str:
        return (
            f"in_dim={self.in_dim}, out_dim={self.out_dim}, trainable={self.weights.requires_grad}"
        )


class RandomFourierFeatures(FourierEmbedding):
    """Maps `(..., in_dim)` points to `(..., dim)` cosines and sines at random frequencies.

    Args:
        in_dim: the number of coordinates of a point.
        dim: the number of features.
        sigma: the standard deviation of the frequencies, in cycles per unit. A larger one suits
            finer detail.
        seed: fixes the frequencies. By default it is drawn from PyTorch's generator.
        trainable: whether the frequencies are a parameter.

    >>> fastpe.nn.RandomFourierFeatures(3, 256, sigma=10.0).out_dim
    256
    """

    def __init__(
        self, in_dim: int, dim: int, sigma: float, seed: int | None = None, trainable: bool = False
    ) -> None:
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        weights = gaussian_weights(in_dim, dim, sigma, seed=seed)
        super().__init__(weights, in_dim, dim, trainable=trainable)


class NerfEncoding(_stored.Upgraded, nn.Module):
    """Maps `(..., in_dim)` points to NeRF's `(..., out_dim)` features. It has no state.

    Args:
        in_dim: the number of coordinates of a point.
        levels: the number of frequencies, or a sequence of their exponents.
        convention: one of those that `fastpe.nerf_features` describes.
        include_input: whether the result also has the point. None follows the convention.

    >>> fastpe.nn.NerfEncoding(3, 10, convention="nerf-code").out_dim
    63
    """

    def __init__(
        self,
        in_dim: int,
        levels: int | range | Sequence[float] | Like[object],
        *,
        convention: Convention = "paper",
        include_input: bool | None = None,
    ) -> None:
        super().__init__()
        self.in_dim = values.integer("in_dim", in_dim, 1)
        spec = arguments.nerf_spec(levels, convention, include_input)
        self.levels = levels if isinstance(levels, (int, range)) else spec.levels
        self.convention, self.include_input = convention, include_input
        self.out_dim = self.in_dim * (2 * len(spec.levels) + spec._keeps_input)

    def reset_parameters(self) -> None:
        """Do nothing. Code that materialises a meta model calls this on every module."""

    def forward(
        self,
        points: Tensor,
        level_weights: Tensor | np.ndarray | None = None,
        variance: Tensor | None = None,
    ) -> Tensor:
        """Map points to features. `fastpe.nerf_features` describes the other arguments."""
        check_width("points", points, self.in_dim)
        return nerf_features(
            points,
            self.levels,
            convention=self.convention,
            include_input=self.include_input,
            level_weights=level_weights,
            variance=variance,
        )

    def extra_repr(self) -> str:
        words = f"in_dim={self.in_dim}, levels={self.levels}, convention={self.convention!r}"
        return words + f", include_input={self.include_input}" * (self.include_input is not None)
