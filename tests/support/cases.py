"""One table of calls, over every operation and option, and the bound that each must meet."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import fastpe
from fastpe import Grid, HashGrid, RMSNorm, Rotary, Sinusoidal

EPSILON = {"float32": 3e-7, "float64": 2e-15}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
#: Each has dense levels and hashed ones. The second's table is no power of two.
GRID = HashGrid(levels=4, table_size=256, base_resolution=3, finest_resolution=30)
SMOOTH = HashGrid(
    2, 3, 4, table_size=100, base_resolution=4, growth=2.5, interpolation="smoothstep"
)


class Case(NamedTuple):
    name: str
    args: tuple
    kwargs: dict

    def run(self, place, **more):
        return place.call(getattr(fastpe, self.name), *self.args, **self.kwargs, **more)

    def exact(self):
        kwargs = {key: value for key, value in self.kwargs.items() if key != "dtype"}
        return getattr(fastpe.reference, self.name)(*self.args, **kwargs)

    def map(self, change):
        """With `change` applied to each array."""

        def each(value):
            return change(value) if isinstance(value, np.ndarray) else value

        return Case(
            self.name, tuple(map(each, self.args)), {k: each(v) for k, v in self.kwargs.items()}
        )


def cases(dtype, width=32, batch=5, length=37, seed=0):
    """Values lie in [-1, 1], and positions and angles within 100."""
    rng = np.random.default_rng(seed)

    def values(*shape, dtype=dtype):
        return rng.uniform(-1, 1, shape).astype(dtype)

    def case(name, *args, **kwargs):
        return Case(name, args, kwargs)

    tokens, even = (batch, length), width - width % 2
    x, heads = values(*tokens, width), values(batch, 4, length, width)
    integers, mask = rng.integers(-50, 50, tokens), rng.random(tokens) > 0.3
    reals, table = (50 * values(*tokens, dtype="f8")).astype("f4"), values(length + 70, width)
    ids, weight, offsets = rng.integers(0, 11, tokens), values(11, width), rng.integers(0, 9, batch)
    points, weights = values(*tokens, 3), 20 * values((width + 1) // 2, 3, dtype="f8")
    blocks = (width - width // 2, width // 2) if width > 1 else None
    cells, (cos, sin) = rng.integers(-50, 50, (*tokens, 3)), values(2, 51, even // 2)
    of_axes = Rotary(axes=[2])
    if width > 16:
        of_axes = Rotary(axes=[0, 1, 2] * 4, blocks=(8, 16), first=4, amplitude=0.5)
    return {
        "add": case("add_positional", x, offset=-7, scale=0.5),
        "add-sequence-first": case("add_positional", x, "musicgen", seq_axis=0),
        "add-positions": case("add_positional", x, "fairseq", positions=integers, mask=mask),
        "add-real": case("add_positional", x, Sinusoidal(amplitude=0.5), positions=reals, offset=3),
        "add-offsets": case("add_positional", x, "whisper", offset=offsets.astype("i4")),
        "add-table": case("add_positional", x, table, offset=2),
        "add-wider-table": case(
            "add_positional", x, table.astype("f8"), positions=abs(integers), mask=mask.astype("i8")
        ),
        "add-grid": case("add_positional", values(batch, 5, 7, width), Grid((5, 7), step=(0.5, 3))),
        "add-flat-grid": case(
            "add_positional",
            values(batch, 2 + 35, width),
            Grid((5, 7), "fairseq", order=(1, 0), widths=blocks, prefix=2),
        ),
        "add-real-grid": case(
            "add_positional",
            values(batch, 5, 7, width),
            Grid((5, 7)),
            positions=values(batch, 5, 7, 2, dtype="f4"),
        ),
        "add-dropout": case("add_positional", x, scale=0.5, dropout=0.3, seed=2**63 + 2**33 + 5),
        "concat": case("concat_positional", x, width + 8, "marian", offset=5),
        "embed": case("embed", ids, weight, scale=0.75),
        "embed-table": case("embed", ids.astype("i4"), weight, table, positions=abs(integers)),
        "embed-dropout": case("embed", ids, weight, table, mask=mask, dropout=0.3, seed=-7),
        "encode": case("encode", integers, width, dtype=dtype),
        "encode-timesteps": case("encode", reals, width, "stable-diffusion", dtype=dtype),
        "rotate": case("apply_rotary", heads, Rotary(dim=even), offset=9),
        "rotate-pairs": case(
            "apply_rotary", heads, Rotary(layout="interleaved", dim=even), positions=integers
        ),
        "rotate-part": case(
            "apply_rotary", x, Rotary(dim=16 if width > 16 else 2, scaling=YARN), positions=reals
        ),
        "rotate-axes": case("apply_rotary", heads, of_axes, coordinates=cells, offset=offsets),
        "rotate-given": case(
            "apply_rotary", heads, Rotary(dim=even), cos=cos, sin=sin, positions=abs(integers)
        ),
        "rotate-full-tables": case(
            "apply_rotary",
            heads,
            Rotary(blocks=of_axes.blocks, first=of_axes.first, dim=24 if width > 16 else 2),
            **dict(zip(("cos", "sin"), values(2, *tokens, 24 if width > 16 else 2), strict=True)),
        ),
        "rotate-norm": case(
            "apply_rotary", heads, Rotary(dim=even), norm=RMSNorm(), norm_weight=values(width)
        ),
        "rotate-norm-across": case(
            "apply_rotary",
            values(batch, length, 3, width),
            Rotary(layout="interleaved", dim=16 if width > 16 else 2, first=width // 32 * 8),
            positions=integers,
            seq_axis=1,
            norm=RMSNorm(0.01, -0.25, across_heads=True),
            norm_weight=values(3 * width),
        ),
        "fourier": case(
            "fourier_features", points, weights, dim=width, phase=values(len(weights), dtype="f4")
        ),
        "fourier-wide": case(
            "fourier_features", values(*tokens, 65), values(len(weights), 65), layout="interleaved"
        ),
        "nerf": case("nerf_features", points, 4),
        "nerf-with-input": case("nerf_features", points, range(-1, 5), convention="nerf-code"),
        "nerf-wide": case("nerf_features", values(*tokens, 65), 2, convention="shap-e"),
        "nerf-faded": case(
            "nerf_features",
            points,
            (0, 0.5, 2, 3.25),
            convention="nerfstudio",
            include_input=True,
            level_weights=values(4, dtype="f8"),
            # Unlike NumPy's eighth power, squares have the same bits on every processor.
            variance=np.square(np.square(np.square(values(*tokens, 3)))),
        ),
        "nerf-wide-faded": case(
            "nerf_features",
            values(*tokens, 65),
            2,
            level_weights=values(2),
            variance=values(*tokens, 65) ** 2,
        ),
        "hash": case("hash_features", points, values(GRID.size), GRID),
        "hash-smooth": case(
            "hash_features",
            values(*tokens, 2, dtype="f4"),
            values(SMOOTH.size),
            SMOOTH,
            level_weights=values(3),
        ),
        "harmonics": case(
            "spherical_harmonics", (0.57 * points).astype(dtype), 5 if width % 2 else 4
        ),
    }


NAMES = tuple(cases("float32"))


def assert_meets_contract(got, exact, gain=1.0, reach=100.0):
    """Within the encoding's error (times `gain`) of `exact`, before one rounding to the dtype.

    `reach` is the largest angle, which sets the float64 oracle's own error.
    """
    assert got.shape == exact.shape
    about = ml_dtypes.finfo(got.dtype)
    allowed = gain * (EPSILON.get(got.dtype.name, EPSILON["float32"]) + 4e-16 * reach)
    allowed = (
        allowed + float(about.eps) / 2 * (abs(exact) + allowed) + float(about.smallest_subnormal)
    )
    error = abs(got.astype(np.float64) - exact)
    assert (error <= allowed).all(), f"the largest error is {error.max():.3g}"


def _wide(array):
    return "float64" if array.dtype == "float64" else "float32"


def assert_case(case, got, portable=False):
    if portable and case.name == "fourier_features" and got.dtype != "float64":
        (points, weights), phase = case.args, case.kwargs.get("phase", 0)
        terms = (abs(points.astype("f8")) @ abs(weights.astype("f8")).T + abs(phase)).max(initial=0)
        slack = (points.shape[-1] + 3) * 6e-8 * terms  # the bound of docs/accuracy.md
        return assert_meets_contract(got, case.exact(), 1 + slack / EPSILON["float32"])
    if portable and case.name == "hash_features" and case.args[0].dtype != "float64":
        # The bound of docs/accuracy.md: a place below 32 is rounded twice, at a slope of up to 3.
        return assert_meets_contract(got, case.exact(), 2 + 3 * 2.0**-19 / EPSILON[_wide(got)])
    if case.name == "hash_features" or "variance" in case.kwargs:  # That page's bound for these.
        return assert_meets_contract(got, case.exact(), 5 / 3)
    if "dropout" in case.kwargs:  # The gain and its product are rounded too, with a sum of up to 2.
        return assert_meets_contract(got, case.exact(), 1.8 / (1 - case.kwargs["dropout"]))
    if "norm" in case.kwargs:  # The bound of docs/accuracy.md, for a pair of the largest values.
        return assert_meets_contract(got, case.exact(), 4 * abs(case.exact()).max(initial=0))
    # A rotation adds two products, each with the encoding's error, and YaRN scales them by 1.14.
    return assert_meets_contract(got, case.exact(), 2.3 if case.name == "apply_rotary" else 1.0)


def assert_same_bits(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    bits = f"u{got.itemsize}"
    np.testing.assert_array_equal(
        np.ascontiguousarray(got).view(bits), np.ascontiguousarray(expected).view(bits)
    )
