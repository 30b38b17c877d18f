"""The accuracy contract, against arithmetic with 60 digits."""

import mpmath
import numpy as np
import pytest

import fastpe
from fastpe import Rotary, Sinusoidal
from fastpe.encodings import _PRESETS

from .support import exact
from .support.cases import EPSILON
from .support.marks import thorough_unless

DELTA = {"float32": 1e-13, "float64": 1e-15}
FAR = [0, 1, 31, 512, 131_071, 2**20 + 3, 2**24 + 1, 2**31 + 17, -(2**31), 2**40 - 1, -(2**40)]
ENCODINGS = [*_PRESETS.values(), Sinusoidal(0.5, cos_first=True, freq_shift=-0.5, start=-3)]
both = pytest.mark.parametrize("dtype", EPSILON)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("width", [1, 2, 3, 5, 16])
def test_the_oracle(encoding, width):
    positions = [0, 1, -2, 7.25, 100]
    expected = exact.sinusoidal(positions, width, encoding)
    np.testing.assert_allclose(
        fastpe.reference.encode(positions, width, encoding), expected, 0, 1e-13
    )


@both
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("width", [1, 3, 64])
@thorough_unless("numpy", "torch", ["float32", 64])
def test_far_integer_positions(place, dtype, encoding, width):
    got = place.call(fastpe.encode, np.array(FAR), width, encoding, dtype=dtype)
    allowed = EPSILON[dtype] + 2e-19 * abs(np.array(FAR))[:, None]
    assert (abs(got - exact.sinusoidal(FAR, width, encoding)) <= allowed).all()


@both
def test_far_offsets(place, dtype):
    for offset in (2**40, -(2**40), 10**9):
        got = place.call(fastpe.add_positional, np.zeros((3, 32), dtype), offset=offset)
        expected = exact.sinusoidal(range(offset, offset + 3), 32, Sinusoidal())
        assert abs(got - expected).max() <= EPSILON[dtype] + 2e-19 * abs(offset)


def test_a_million_values_in_float32(place):
    positions = np.random.default_rng(0).integers(0, 10**6, 2048)
    got = place.call(fastpe.encode, positions, 512)
    assert abs(got - fastpe.reference.encode(positions, 512)).max() <= EPSILON["float32"]


@both
def test_real_positions(place, dtype):
    positions = np.array([0.1, -999.75, 123456.789, 3e9 + 0.5, 1e300])
    got = place.call(fastpe.encode, positions, 32, dtype=dtype)
    angles = abs(positions[:4, None]) * 1e4 ** -(np.arange(32) // 2 / 16)
    error = abs(got[:4] - exact.sinusoidal(positions[:4], 32, Sinusoidal()))
    assert (error <= EPSILON[dtype] + DELTA[dtype] * angles).all()
    assert (abs(got[4]) <= 1).all()


@both
@pytest.mark.parametrize("in_dim", [3, 8, 65])
@thorough_unless(["float32", 8], ["float32", 65], ["float64", 3])
def test_fourier_features_on_both_routes(place, dtype, in_dim):
    points = np.random.default_rng(0).uniform(-9, 9, (6, in_dim)).astype(dtype)
    weights = fastpe.gaussian_weights(in_dim, 32, 1000.0, seed=0)
    with mpmath.workdps(60):
        angles = mpmath.matrix(points.tolist()) * mpmath.matrix(weights.T.tolist())
        expected = np.hstack(
            [np.array(angles.apply(f).tolist(), float) for f in (mpmath.cos, mpmath.sin)]
        )
    allowed = EPSILON[dtype] + DELTA[dtype] * np.tile(abs(points) @ abs(weights.T), 2)
    assert (abs(place.call(fastpe.fourier_features, points, weights) - expected) <= allowed).all()


@both
@pytest.mark.parametrize("convention", ["paper", "nerf-code"])
def test_nerf_at_24_levels(place, dtype, convention):
    points = np.random.default_rng(0).uniform(-1, 1, (9, 1)).astype(dtype)
    with mpmath.workdps(60):
        unit = mpmath.pi if convention == "paper" else 1
        angles = [[mpmath.mpf(p) * unit * 2**k for k in range(24)] for [p] in points.tolist()]
        expected = [[float(f(a)) for a in row for f in (mpmath.sin, mpmath.cos)] for row in angles]
    got = place.call(fastpe.nerf_features, points, 24, convention=convention)[:, -48:]
    allowed = EPSILON[dtype] + DELTA[dtype] * abs(np.array(angles, float)).repeat(2, axis=1)
    assert (abs(got - expected) <= allowed).all()


@both
def test_a_rotated_product_depends_only_on_distance(place, dtype):
    q, k = np.random.default_rng(0).uniform(-1, 1, (2, 1, 64)).astype(dtype)
    expected = (fastpe.reference.apply_rotary(q, offset=17) * k).sum()
    for start in (0, 131_072, 10**9):
        turned_q = place.call(fastpe.apply_rotary, q, offset=start + 17).astype("f8")
        turned_k = place.call(fastpe.apply_rotary, k, offset=start)
        # The frequencies' own rounding cancels, so the bound does not grow with the position.
        assert abs((turned_q * turned_k).sum() - expected) <= 16 * EPSILON[dtype]


@both
def test_position_zero_is_exact(place, dtype):
    x = np.random.default_rng(0).uniform(-1, 1, (1, 32)).astype(dtype)
    np.testing.assert_array_equal(place.call(fastpe.apply_rotary, x, Rotary()), x)
    np.testing.assert_array_equal(place.call(fastpe.add_positional, 0 * x), [[0, 1] * 16])


def test_the_widest_encoding():
    got = fastpe.encode([10**6], 65536)
    assert abs(got - fastpe.reference.encode([10**6], 65536)).max() <= EPSILON["float32"]


@pytest.mark.parametrize(("width", "across"), [(64, False), (128, False), (128, True)])
def test_a_normed_rotation(place, width, across):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 40, 50, width)) * 10 ** rng.uniform(-3, 6, (50, 1))
    x, weight = x.astype("f4"), rng.uniform(-2, 2, width).astype("f4")
    how = {"norm": fastpe.RMSNorm(1e-6, 1, across), "norm_weight": weight}
    exact = fastpe.reference.apply_rotary(x, **how)
    length = np.tile(np.hypot(*np.split(exact, 2, axis=-1)), 2)  # A rotation keeps a pair's length.
    error = abs(place.call(fastpe.apply_rotary, x, **how) - exact) / length
    assert error.max() < 6e-7
