"""`HashGrid`, which describes the levels of a multiresolution hash grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from fastpe_kernels import plan
from fastpe_kernels.replay.tape import bits_of

from ._call import values
from ._call.names import INTERPOLATIONS, Interpolation
from ._config import tcnn
from ._spec import Spec

__all__ = ["HashGrid"]

#: A hashed level multiplies each axis of a corner by one of these.
_PRIMES = (1, 2654435761, 805459861, 3674653429)
_MOST_LEVELS = 128
#: Resolutions and indices are int32, which every backend has.
_LIMIT = 2**31


class _Level(NamedTuple):
    scale: float
    resolution: int
    #: The level's first row in `params`, and its number of rows.
    first: int
    rows: int
    hashed: bool


def _float32(number: float) -> float:
    """Rounds to float32, in arithmetic that torch.compile can trace."""
    mantissa, exponent = math.frexp(number)
    return math.ldexp(round(mantissa * 2**24), exponent - 24)


@dataclass(frozen=True, eq=False)
class HashGrid(Spec):
    """Describes Instant-NGP's multiresolution hash grid, for `hash_features`.

    `size` is the length of its `params`, and `out_dim` is the number of its features.

    Args:
        in_dim: the number of coordinates of a point, from 1 to 4.
        levels: the number of grids, from coarse to fine.
        features: the numbers that each level stores for a corner: 1, 2, 4 or 8.
        table_size: the most rows of a level. A level with more corners than that is hashed. With
            None, every level has a row for each corner.
        base_resolution: the number of corners along an axis of the coarsest level.
        finest_resolution: the same for the finest level. It is 2048 unless `growth` is given.
        growth: the ratio of one level's resolution to that of the level before.
        interpolation: "linear", or "smoothstep" for features whose slope is continuous.
        resolutions: each level's resolution, for `params` from a machine that rounded one of them
            the other way. The error for such `params` says what to pass.

    >>> grid = fastpe.HashGrid()
    >>> grid.size, grid.out_dim
    (12196240, 32)
    """

    in_dim: int = 3
    levels: int = 16
    features: int = 2
    table_size: int | None = 2**19
    base_resolution: int = 16
    finest_resolution: float | None = None
    growth: float | None = None
    interpolation: Interpolation = "linear"
    resolutions: Sequence[int] | None = None
    if TYPE_CHECKING:
        _levels: ClassVar[tuple[_Level, ...]]
    _computed = False
    _of_points = True
    _point_kernel = "hashing"

    def __post_init__(self) -> None:
        finest, growth, table, given = self.finest_resolution, self.growth, self.table_size, None
        if finest is not None and growth is not None:
            raise ValueError("finest_resolution and growth both set the levels: pass only one")
        if values.fixed("features", self.features) not in (1, 2, 4, 8):
            raise ValueError(f"features is {self.features}, but must be 1, 2, 4 or 8")
        levels = values.fixed("levels", self.levels, 1, _MOST_LEVELS)
        if self.resolutions is not None:
            entries = values.entries("resolutions", self.resolutions, "level", levels)
            given = tuple([values.fixed("resolutions", each, 1) for each in entries])
        self._settle(
            in_dim=values.fixed("in_dim", self.in_dim, 1, len(_PRIMES)),
            levels=levels,
            features=int(self.features),
            table_size=None if table is None else values.fixed("table_size", table, 1),
            base_resolution=values.fixed("base_resolution", self.base_resolution, 1, _LIMIT - 1),
            finest_resolution=None
            if finest is None
            else values.positive("finest_resolution", finest),
            growth=None if growth is None else values.positive("growth", growth),
            interpolation=values.choice("interpolation", self.interpolation, INTERPOLATIONS),
            resolutions=given,
        )
        object.__setattr__(self, "_levels", self._laid_out())
        if self.size >= _LIMIT:
            raise ValueError(
                f"this grid needs {self.size} params, but only fewer than 2**31 can be indexed: "
                "pass a smaller table_size, or fewer levels or features"
            )

    @classmethod
    def from_config(cls, in_dim: int, config: Mapping[str, Any]) -> HashGrid:
        """Returns the grid of a config of tiny-cuda-nn, with that library's defaults.

        Args:
            in_dim: the number of coordinates of a point.
            config: the encoding's dict. A key or a value that fastpe does not have is an error.

        >>> fastpe.HashGrid.from_config(2, {"otype": "HashGrid", "n_levels": 8}).out_dim
        16
        """
        return cls(in_dim, **tcnn.grid_fields(config))

    @property
    def size(self) -> int:
        """The length of `params`."""
        last = self._levels[-1]
        return (last.first + last.rows) * self.features

    @property
    def out_dim(self) -> int:
        """The number of features of a point, which is `levels * features`."""
        return self.levels * self.features

    _features = property(lambda self: self.features)

    def _rows(self, resolution: int) -> int:
        dense: int = -(-(resolution**self.in_dim) // 8) * 8
        return min(dense, self.table_size or dense)

    def _scale(self, level: int) -> float:
        """Returns the factor on a point's coordinates, with each step rounded as tiny-cuda-nn's."""
        base, growth = self.base_resolution, self.growth
        if growth is None:
            growth = ((self.finest_resolution or 2048) / base) ** (1 / max(self.levels - 1, 1))
        exponent = _float32(level * _float32(math.log2(_float32(growth))))
        scale = _float32(_float32(_float32(2.0 ** min(exponent, 64)) * _float32(base)) - 1)
        if not -1 < scale < _LIMIT - 1:
            raise ValueError(
                f"level {level} would have a resolution of {scale + 1:.3g}, but it must lie "
                "between 0 and 2**31 to be indexed: pass fewer levels, or a growth nearer to 1"
            )
        return scale

    def _laid_out(self) -> tuple[_Level, ...]:
        found, first = [], 0
        for level in range(self.levels):
            scale = self._scale(level)
            resolution = usual = math.ceil(scale) + 1
            if (
                self.resolutions is not None
                and abs((resolution := self.resolutions[level]) - usual) > 1
            ):
                raise ValueError(
                    f"resolutions[{level}] is {resolution}, but that level's is {usual}, and this "
                    "argument only corrects its rounding: set the levels with base_resolution, "
                    "and finest_resolution or growth"
                )
            rows = self._rows(resolution)
            found.append(_Level(scale, resolution, first, rows, resolution**self.in_dim > rows))
            first += rows
        return tuple(found)

    def _multipliers(self, level: _Level) -> tuple[int, ...]:
        """Returns the factor on each axis of a corner, in the corner's index."""
        return tuple(
            _PRIMES[d] if level.hashed else level.resolution**d for d in range(self.in_dim)
        )

    @functools.cached_property
    def _for_kernels(self) -> np.ndarray:
        smooth = self.interpolation == "smoothstep"
        levels = (
            plan.Level(
                bits_of(each.scale), smooth, each.first, each.rows, (2**32 - 1) // each.rows,
                each.hashed, plan.Multipliers(*self._multipliers(each)),
            )
            for each in self._levels
        )  # fmt: skip
        return np.array([list(plan.flatten(each)) for each in levels], np.int64)

    def _misfit(self, shape: Sequence[int]) -> str:
        """Returns the error message for `params` of another shape.

        Where a scale is nearly an integer, machines disagree on its ceiling. So this searches for
        the fewest such levels that explain the length.
        """
        fitting: dict[int, tuple[int, ...]] = {0: ()}
        for level in self._levels:
            near = round(level.scale)
            others = [near + 1, near + 2] if abs(level.scale - near) < 1e-5 * (near + 1) else []
            earlier, fitting = fitting, {}
            for resolution in (level.resolution, *others):
                for size, chosen in list(earlier.items())[:4096]:
                    fitting.setdefault(
                        size + self._rows(resolution) * self.features, (*chosen, resolution)
                    )
        words = f"params has shape {tuple(map(int, shape))}, but {self} needs ({self.size},)"
        if len(shape) == 1 and (chosen := fitting.get(int(shape[0]), ())):
            words += (
                ". That length fits a machine that rounded a level's resolution the other way: "
                f'pass resolutions={chosen}, or add them to the config as "resolutions"'
            )
        return words
