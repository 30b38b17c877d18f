"""tiny-cuda-nn's `Encoding`. Write `from fastpe import tcnn` for `import tinycudann as tcnn`."""

# Annotations are not postponed here: an fx graph that holds one as a string cannot be pickled.
from collections.abc import Mapping
from typing import Any, NoReturn

from .nn.fields import INITIAL_SIZE, HasGrid  # This explains a missing PyTorch.

# isort: split
import torch
from torch import Tensor, nn

from ._call import arguments, values
from ._config import tcnn as configs
from ._torch.state import FLOATS
from .features import nerf_features
from .fields import hash_features, spherical_harmonics
from .hash_grid import HashGrid
from .nn.features import check_width

__all__ = ["Encoding"]

#: The options of each type that is no grid, with their defaults.
_OTHERS: dict[str, dict[str, Any]] = {
    "SphericalHarmonics": {"degree": 4},
    "Frequency": {"n_frequencies": 12},
    "Identity": {"scale": 1.0, "offset": 0.0},
}


class Encoding(HasGrid):
    """Maps `(..., n_input_dims)` inputs to `(..., n_output_dims)` features, as tiny-cuda-nn does.

    Its state dict has the one float32 parameter `params`, which is empty unless it is a grid's.
    That is made on the current GPU if there is one, as in tiny-cuda-nn, and otherwise on the CPU.

    Args:
        n_input_dims: the number of coordinates of an input.
        encoding_config: tiny-cuda-nn's dict, whose "otype" is "HashGrid", "DenseGrid", "Grid",
            "SphericalHarmonics", "Frequency" or "Identity". Any other type or option is an error.
        seed: decides the first `params`, though not as the same numbers as in tiny-cuda-nn.
        dtype: the dtype of the features, which is float32 by default.

    >>> from fastpe import tcnn
    >>> tcnn.Encoding(3, {"otype": "SphericalHarmonics", "degree": 4}).n_output_dims
    16
    """

    grid: HashGrid | None

    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Mapping[str, Any],
        seed: int = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if dtype not in (None, *FLOATS):
            raise ValueError(f"dtype is {dtype}, but must be None or a float dtype of torch")
        self.n_input_dims = self.n_output_dims = values.fixed("n_input_dims", n_input_dims, 1)
        self.seed, self.dtype = values.fixed("seed", seed), dtype or torch.float32
        self.otype = configs.otype(encoding_config, (*configs.GRIDS, *_OTHERS))
        self.encoding_config, self.grid = encoding_config, None
        if self.otype in configs.GRIDS:
            self.grid = HashGrid.from_config(n_input_dims, encoding_config)
            self.n_output_dims = self.grid.out_dim
        else:
            self._read(configs.with_defaults(encoding_config, _OTHERS[self.otype]))
        device = torch.get_default_device()
        if device.type == "cpu" and torch.cuda.is_available():
            device = torch.device("cuda")
        size = self.grid.size if self.grid else 0
        self.params = nn.Parameter(torch.empty(size, device=device, dtype=torch.float32))
        self.reset_parameters()

    def _read(self, options: dict[str, Any]) -> None:
        if self.otype == "Identity":
            self.scale, self.offset = (values.finite(k, options[k]) for k in ("scale", "offset"))
        elif self.otype == "Frequency":
            self.levels = values.fixed("n_frequencies", options["n_frequencies"], 1)
            self.n_output_dims *= 2 * len(arguments.nerf_spec(self.levels, "paper", None).levels)
        elif self.n_input_dims != 3:
            raise ValueError(f"n_input_dims is {self.n_input_dims}, but harmonics need 3")
        else:
            self.levels = arguments.harmonics_spec(values.fixed("degree", options["degree"])).levels
            self.n_output_dims = self.levels**2

    def reset_parameters(self) -> None:
        """Give `params` the values of the seed, which are the same on every device."""
        generator = torch.Generator().manual_seed(self.seed)
        drawn = torch.empty(self.params.shape, device="cpu", dtype=torch.float32)
        self.params.detach().copy_(drawn.uniform_(-INITIAL_SIZE, INITIAL_SIZE, generator=generator))

    def forward(self, x: Tensor) -> Tensor:
        """Map inputs to features. Harmonics take a unit vector v as `(v + 1) / 2`."""
        check_width("x", x, self.n_input_dims)
        x = x.to(self.params.device, torch.promote_types(self.dtype, torch.float32))
        if self.grid is not None:
            found = hash_features(x, self.params, self.grid)
        elif self.otype == "Identity":
            found = x * self.scale + self.offset
        elif self.otype == "Frequency":
            found = nerf_features(x, self.levels)
        else:
            found = spherical_harmonics(2 * x - 1, self.levels)
        return found.to(self.dtype)

    def extra_repr(self) -> str:
        return f"n_input_dims={self.n_input_dims}, encoding_config={self.encoding_config}"


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"fastpe.tcnn has only Encoding, and no {name!r}: build a network from torch.nn.Linear"
    )
