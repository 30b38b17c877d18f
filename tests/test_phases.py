"""Real phases on each route that they can take: the CPU's, and those of both kinds of GPU."""

import mpmath
import numpy as np
import pytest

import fastpe

from .support.cases import EPSILON, assert_case, assert_same_bits, cases
from .support.emulator import emulated
from .support.marks import thorough_unless
from .support.places import Emulated, NumPy

ptx = pytest.mark.ptx


@pytest.fixture(params=["cpu", pytest.param(90, marks=ptx), pytest.param(89, marks=ptx)])
def place(request):
    if request.param == "cpu":
        yield NumPy()
    else:
        with emulated(request.param, multiprocessors=0) as emulator:
            yield Emulated(emulator)


def _mixed_points(count):
    """Neighbours differ wildly in size, so that near and far phases meet in one vector."""
    rng = np.random.default_rng(0)
    sizes = 10.0 ** rng.integers(-9, 9, (count, 1))
    return (rng.uniform(-1, 1, (count, 3)) * sizes).astype("f4")


@pytest.mark.parametrize("dim", [32, 31])  # twins, and lone columns
def test_phases_of_any_size(place, dim):
    points = _mixed_points(90)
    weights = fastpe.gaussian_weights(3, 32, 1.0, seed=0) * 4.0 ** np.arange(-8, 8)[:, None]
    phase = np.linspace(-7, 7, 16)
    with mpmath.workdps(60):
        terms = np.c_[points, np.ones(90)], np.c_[weights, phase].T
        angles = mpmath.matrix(terms[0].tolist()) * mpmath.matrix(terms[1].tolist())
        waves = [np.array(angles.apply(f).tolist(), float) for f in (mpmath.cos, mpmath.sin)]
    got = place.call(fastpe.fourier_features, points, weights, phase=phase, dim=dim)
    allowed = EPSILON["float32"] + 1e-13 * np.tile(abs(terms[0]) @ abs(terms[1]), 2)
    assert (abs(got - np.hstack(waves)[:, :dim]) <= allowed[:, :dim]).all()


def test_a_far_phase_changes_no_bit_of_its_neighbours(place):
    points, weights = _mixed_points(40), fastpe.gaussian_weights(3, 64, 1.0, seed=0)
    together = place.call(fastpe.fourier_features, points, weights)
    near = abs(points).max(1) < 10
    assert_same_bits(place.call(fastpe.fourier_features, points[near], weights), together[near])
    weights[5] *= 1e9
    others = np.arange(64) % 32 != 5
    got = place.call(fastpe.fourier_features, points, weights)
    assert_same_bits(got[:, others], together[:, others])


def test_every_part_of_a_turn(place):
    points = np.zeros((4099, 3), "f4")
    points[:, 0] = np.linspace(-4, 4, len(points))
    weights = fastpe.gaussian_weights(3, 64, 1.0, seed=0)
    got = place.call(fastpe.fourier_features, points, weights)
    assert abs(got - fastpe.reference.fourier_features(points, weights)).max() <= 2.5e-7
    np.testing.assert_array_equal(got[len(points) // 2], [1] * 32 + [0] * 32)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dim", [32, 31])
def test_what_is_not_finite_gives_nan_there_alone(place, bad, dim):
    points, weights = _mixed_points(9), fastpe.gaussian_weights(3, 32, 1.0, seed=0)
    phase = np.zeros(16)
    points[4, 1] = weights[3, 2] = phase[7] = bad
    expected = np.zeros((9, 32), bool)
    expected[4] = expected[:, 3::16] = expected[:, 7::16] = True
    got = place.call(fastpe.fourier_features, points, weights, phase=phase, dim=dim)
    np.testing.assert_array_equal(np.isnan(got), expected[:, :dim])


@ptx
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["fourier", "nerf", "nerf-with-input", "add-real-grid"])
@thorough_unless(["fourier", "float32"], ["nerf", "bfloat16"], ["add-real-grid", "float32"])
def test_the_contract_without_float64(name, dtype):
    case = cases(dtype)[name]
    with emulated(120) as emulator:
        assert_case(case, case.run(Emulated(emulator)))
        assert "cvt.rni.s32.f32" in emulator.launches[0].ptx
