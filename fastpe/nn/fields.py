"""Modules for neural fields: a hash grid that owns its table, and spherical harmonics."""

# Annotations are not postponed here: an fx graph that holds one as a string cannot be pickled.
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._call import arguments
from ..fields import hash_features, spherical_harmonics
from ..hash_grid import HashGrid

__all__ = ["HashEncoding", "SphericalHarmonics"]

#: A table starts uniform between minus and plus this.
INITIAL_SIZE = 1e-4


class HasGrid(nn.Module):
    """A base of modules with the `params` of a grid, which explains a checkpoint's other length."""

    grid: Any

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored, errors = state.get(f"{prefix}params"), rest[-1]
        if self.grid and isinstance(stored, Tensor) and stored.shape != (self.grid.size,):
            errors.append(prefix + self.grid._misfit(stored.shape))
        else:
            super()._load_from_state_dict(state, prefix, *rest)


class HashEncoding(HasGrid):
    """Maps `(..., in_dim)` points to `(..., out_dim)` features of a multiresolution hash grid.

    Its one parameter is the flat table `params`, which starts uniform in ±1e-4.

    Args:
        grid: describes the levels. The default is Instant-NGP's, for three axes.
        device: where to make `params`.
        dtype: the dtype of `params`, and so of the features.

    >>> encoding = fastpe.nn.HashEncoding(fastpe.HashGrid(in_dim=2, levels=8))
    >>> encoding(torch.rand(5, 2)).shape
    torch.Size([5, 16])
    """

    grid: HashGrid

    def __init__(
        self,
        grid: HashGrid | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.grid = HashGrid() if grid is None else arguments.checked_grid(grid)
        self.in_dim, self.out_dim = self.grid.in_dim, self.grid.out_dim
        self.params = nn.Parameter(torch.empty(self.grid.size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw `params` anew."""
        nn.init.uniform_(self.params, -INITIAL_SIZE, INITIAL_SIZE)

    def forward(self, points: Tensor, level_weights: Tensor | np.ndarray | None = None) -> Tensor:
        """Map points from 0 to 1 to features. `level_weights` has a factor for each level."""
        return hash_features(points, self.params, self.grid, level_weights=level_weights)

    def extra_repr(self) -> str:
        return repr(self.grid)


class SphericalHarmonics(nn.Module):
    """Maps `(..., 3)` unit vectors to their `(..., out_dim)` harmonics. It has no state.

    Args:
        levels: the number of degrees, from 1 to 8. `out_dim` is its square.

    >>> fastpe.nn.SphericalHarmonics(4).out_dim
    16
    """

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = arguments.harmonics_spec(levels).levels
        self.in_dim, self.out_dim = 3, self.levels**2

    def reset_parameters(self) -> None:
        """Do nothing. Code that materialises a meta model calls this on every module."""

    def forward(self, directions: Tensor) -> Tensor:
        """Map unit vectors to their harmonics."""
        return spherical_harmonics(directions, self.levels)

    def extra_repr(self) -> str:
        return f"levels={self.levels}"
