"""Spherical harmonics, and what NeRF's encoding takes for mip-NeRF, nerfstudio and BARF."""

import json
from pathlib import Path

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastpe

from .support.cases import assert_case, assert_meets_contract, assert_same_bits, cases
from .support.marks import thorough_unless

THEIRS = json.loads((Path(__file__).parent / "data/tiny-cuda-nn.json").read_text("utf-8"))


def unit_vectors(count):
    found = np.random.default_rng(0).normal(size=(count, 3))
    found[:3] = np.eye(3)
    return found / np.linalg.norm(found, axis=-1, keepdims=True)


def test_the_oracles_harmonics_are_mpmaths_and_tiny_cuda_nns():
    for x, y, z in (directions := unit_vectors(6)):
        expected = []
        for n in range(8):
            ys = [
                complex(mpmath.spherharm(n, m, mpmath.acos(z), mpmath.atan2(y, x)))
                for m in range(n + 1)
            ]
            expected += [2**0.5 * each.imag for each in ys[:0:-1]]
            expected += [ys[0].real] + [2**0.5 * each.real for each in ys[1:]]
        assert_allclose(fastpe.reference.spherical_harmonics([x, y, z], 8), expected, 0, 1e-14)
    directions = 2 * np.array(THEIRS["harmonics"]["points"]) - 1
    found = fastpe.reference.spherical_harmonics(directions, 8)
    assert_allclose(found, THEIRS["harmonics"]["features"], 0, 2e-6)


@pytest.mark.parametrize("levels", range(1, 9))
@thorough_unless(["numpy", 1], ["numpy", 3], ["numpy", 8], ["ptx", 8])
def test_harmonics_of_every_level(place, levels):
    directions = unit_vectors(1003).astype("f4")
    found = place.call(fastpe.spherical_harmonics, directions, levels)
    exact = fastpe.reference.spherical_harmonics(directions, levels)
    assert_meets_contract(found, exact, 1 if levels <= 4 else 4)  # The bounds of docs/accuracy.md


def test_nerfstudios_usual_encoder():
    """Its `NeRFEncoding` has all sines, then the sines a quarter turn on, and then the point."""
    points, exponents = unit_vectors(5), np.linspace(0, 8, 10)
    angles = (2 * np.pi * points[..., None] * 2**exponents).reshape(5, 30)
    expected = np.concatenate([np.sin(angles), np.sin(angles + np.pi / 2), points], -1)
    for function in (fastpe.nerf_features, fastpe.reference.nerf_features):
        found = function(points, exponents, convention="nerfstudio", include_input=True)
        assert_allclose(found, expected, 0, 1e-12)


def test_a_variance_gives_the_mean_over_a_gaussian():
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    samples = fastpe.reference.nerf_features(0.3 + 0.2 * nodes[:, None], 4, convention="mip-nerf")
    found = fastpe.reference.nerf_features([0.3], 4, convention="mip-nerf", variance=[0.04])
    assert_allclose(found, weights @ samples / weights.sum(), 0, 1e-14)
    with_point = fastpe.reference.nerf_features([0.3], 4, convention="shap-e", variance=[0.04])
    assert_array_equal(with_point, [0.3, *found])


def test_extreme_variances(place):
    case = cases("float32")["nerf-faded"]
    variance = case.kwargs["variance"]
    variance[0, :6, 0] = 0, np.inf, 1e30, 1e-40, -1e-5, 0.02
    assert_case(case, found := case.run(place))
    assert not found[0, 1:3, :4].any()
    assert not ((found != 0) & (abs(found) < 1e-37)).any()
    variance[0, 0, 0] = np.nan
    assert np.isnan(case.run(place)[0, 0]).sum() == 8  # These are the first coordinate's columns.


@pytest.mark.parametrize("order", [(2, 0, 1), (0, 2, 1)])
@thorough_unless(["numpy", (2, 0, 1)], ["ptx", (2, 0, 1)])
def test_the_point_comes_last_in_a_large_result_with_its_channels_first(place, order):
    case = cases("float32", length=300)["nerf-faded"]

    def moved(array):
        return (
            array.transpose(order).copy().transpose(np.argsort(order)) if array.ndim == 3 else array
        )

    expected = case.run(place)
    assert_same_bits(case.map(moved).run(place, out=moved(np.zeros_like(expected))), expected)


def test_barfs_window():
    assert_allclose(fastpe.coarse_to_fine(2.25, 4), [1, 1, (2 - 2**0.5) / 4, 0], 0, 1e-15)
    assert not fastpe.coarse_to_fine(-1, 3).any() and fastpe.coarse_to_fine(np.array(9), 3).all()


POINTS = np.zeros((2, 3))
REFUSED = {
    "levels is 9, but must be at most 8": lambda: fastpe.spherical_harmonics(POINTS, 9),
    r"directions has shape \(3, 2\)": lambda: fastpe.spherical_harmonics(POINTS.T, 2),
    "variance has shape": lambda: fastpe.nerf_features(POINTS, 2, variance=POINTS[0]),
    "level_weights has shape": lambda: fastpe.nerf_features(POINTS, 2, level_weights=POINTS[0]),
    "levels is nan": lambda: fastpe.nerf_features(POINTS, [0, np.nan]),
    "from -127 to 127": lambda: fastpe.nerf_features(POINTS, [0, 200.5, 1]),
    "levels must be an int": lambda: fastpe.nerf_features(POINTS, 2.5),
    "include_input must be True": lambda: fastpe.nerf_features(POINTS, 2, include_input="last"),
    "alpha is nan": lambda: fastpe.coarse_to_fine(np.nan, 2),
    "alpha has shape": lambda: fastpe.coarse_to_fine(POINTS[0], 3),
}


@pytest.mark.parametrize("words", REFUSED)
def test_bad_input_is_refused_with_its_cause(words):
    with pytest.raises((ValueError, TypeError), match=words):
        REFUSED[words]()
