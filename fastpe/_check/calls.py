"""The calls that are checked, by operation.

Each new kind of call compiles a kernel or two, so a call tries several things at once.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from types import ModuleType

import numpy as np

from .._call.names import Array
from ..encodings import RMSNorm, Rotary


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A call of a public function. Its real arrays are float64 here, and run as `dtype`."""

    function: str
    dtype: str
    arrays: Mapping[str, np.ndarray]
    options: Mapping[str, object]
    #: No angle exceeds this many radians. The reference's own error grows with it.
    reach: float = 100.0
    #: How many values of the encoding, each with its own error, add up to one of the result.
    products: int = 1
    #: Whether to check the gradient of each real array. That would take too long for a wide one.
    backward: bool = True

    def run(self, module: ModuleType, **arguments: object) -> tuple[Array, ...]:
        """Returns the results of the function in `module`, which is fastpe or its reference."""
        results = getattr(module, self.function)(**arguments, **self.options)
        return results if isinstance(results, tuple) else (results,)

    def __str__(self) -> str:
        arrays = [f"{name}=<{'x'.join(map(str, a.shape))}>" for name, a in self.arrays.items()]
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        return f"{self.function}({', '.join(arrays + options)})"


def by_operation() -> dict[str, list[Call]]:
    """Returns the calls of each row of the table. They are the same on every machine."""
    rng = np.random.default_rng(0)

    def values(*shape: int) -> np.ndarray:
        return rng.uniform(-1, 1, shape)

    # Five rows leave one over from the CPU's groups of four. The odd widths leave a part of a
    # vector over, and the even ones take a GPU's 16-byte loads.
    tokens = (5, 37)
    # A float32 cannot hold the first of these offsets, nor an int32 the second.
    far, farther = 10**8 + 1, 2**32 + 5
    # This result has over 4 MiB, from which size NumPy arrays get a second thread.
    large = {"x": values(5, 401, 528)}
    learned = {
        "x": values(*tokens, 19),
        "encoding": values(7, 19),
        "positions": rng.integers(0, 7, tokens),
        "mask": rng.random(tokens) > 0.3,
    }
    words = {"ids": rng.integers(0, 7, tokens, "int32"), "weight": values(7, 20)}
    pair = {
        "q": values(2, 6, 37, 32),
        "k": values(2, 2, 37, 32),
        "positions": rng.integers(-50, 50, (2, 37)),
    }
    normed = {"x": values(2, 5, 7, 40), "norm_weight": values(40)}
    projected = {"points": values(*tokens, 3), "weights": 8 * values(18, 3), "phase": values(18)}
    add = "add_positional"
    return {
        "add": [
            Call(add, "float32", {"x": values(*tokens, 67)}, {"offset": far, "scale": 0.5}, far),
            Call(add, "float32", large, {}, reach=401, backward=False),
            Call(add, "float32", {"x": values(5, 48, 83)}, {"channel_axis": 1}, backward=False),
            Call(add, "float32", learned, {}),
        ],
        "concat": [
            Call(
                "concat_positional",
                "float16",
                {"x": values(*tokens, 19)},
                {"dim": 41, "encoding": "marian", "offset": -7},
            )
        ],
        "embed": [Call("embed", "float64", words, {"scale": 0.5})],
        "dropout": [
            Call(
                add, "float32", {"x": values(*tokens, 68)}, {"dropout": 0.5, "seed": 7}, products=2
            )
        ],
        "encode": [Call("encode", "float32", {"positions": 50 * values(37)}, {"dim": 67})],
        "rotary": [
            Call(
                "apply_rotary",
                "bfloat16",
                {"x": values(2, 5, 37, 64)},
                {"offset": farther},
                reach=farther,
                products=2,
            )
        ],
        "rotary q, k": [
            Call(
                "apply_rotary_qk",
                "float32",
                pair,
                {"rotary": Rotary(layout="interleaved")},
                products=2,
            )
        ],
        "rotary, norm": [Call("apply_rotary", "float32", normed, {"norm": RMSNorm()}, products=8)],
        "fourier": [Call("fourier_features", "float32", projected, {"dim": 35})],
        "nerf": [Call("nerf_features", "float32", {"points": values(*tokens, 3)}, {"levels": 5})],
    }
