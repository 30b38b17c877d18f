"""Fourier weights and NeRF's column orders."""

import hashlib
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fastpe


def test_a_seed_gives_these_bits_in_every_release():
    weights = fastpe.gaussian_weights(3, 2000, 1.5, seed=42)
    digest = hashlib.sha256(weights.astype("<f8").tobytes()).hexdigest()
    assert digest.startswith("76c77fbaaf02ae52c3c383828a0bce11")
    assert_array_equal(fastpe.gaussian_weights(3, 5, 1.5, seed=42), weights[:3])
    assert not np.isin(fastpe.gaussian_weights(3, 5, 1.5, seed=43), weights).any()


def test_gaussian_weights_are_normal():
    draws = np.sort(fastpe.gaussian_weights(1, 200_000, 2.0, seed=0).ravel()) / (4 * np.pi)
    expected = np.array([0.5 + math.erf(each / 2**0.5) / 2 for each in draws])
    distance = abs(expected - np.linspace(0, 1, len(draws))).max()
    assert distance < 1.63 / len(draws) ** 0.5  # Kolmogorov's bound at 1%


def test_inner_products_converge_to_the_gaussian_kernel():
    points, sigma = np.random.default_rng(0).uniform(0, 1, (30, 3)), 0.4
    kernel = np.exp(-2 * (np.pi * sigma) ** 2 * np.square(points[:, None] - points).sum(-1))
    for dim in (256, 4096, 65536):
        weights = fastpe.gaussian_weights(3, dim, sigma, seed=1)
        features = fastpe.fourier_features(points, weights, amplitude=(2 / dim) ** 0.5)
        assert np.square(features @ features.T - kernel).mean() ** 0.5 < 1.5 / dim**0.5


@pytest.mark.parametrize("dim", [8, 7])
def test_positional_weights_give_the_transformers_encoding(dim):
    weights = fastpe.positional_weights(1, dim, base=50)
    got = fastpe.fourier_features(
        np.arange(9.0)[:, None], weights, dim=dim, layout="interleaved", cos_first=False
    )
    assert_allclose(got, fastpe.reference.encode(9, dim, fastpe.Sinusoidal(50)), 0, 1e-14)


def test_power2_weights():
    assert_array_equal(
        fastpe.power2_weights(2, 7, offset=1) / np.pi, [[0.5, 0], [0, 0.5], [1, 0], [0, 1]]
    )


def test_the_order_of_nerfs_columns(place):
    point, waves, levels = [0.3, -0.7], (math.sin, math.cos), (1, 2)
    for convention, expected in {
        "paper": [t(k * math.pi * a) for a in point for k in levels for t in waves],
        "nerf-code": point + [t(k * a) for k in levels for t in waves for a in point],
        "shap-e": point + [t(k * a) for t in waves for k in levels for a in point],
        "nerfstudio": [t(k * math.tau * a) for t in waves for a in point for k in levels],
    }.items():
        got = place.call(fastpe.nerf_features, np.array(point), 2, convention=convention)
        assert_allclose(got, expected, 0, 1e-14)
        assert_allclose(
            fastpe.reference.nerf_features(point, 2, convention=convention), expected, 0, 1e-14
        )


def test_one_phase_for_all_and_integer_weights(place):
    got = place.call(fastpe.fourier_features, np.array([[0.5]]), [[1], [2]], phase=0.25, dim=2)
    assert_allclose(got, [np.cos([0.75, 1.25])], 0, 1e-14)


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
def test_many_wide_points_are_projected_in_slabs(library):
    points = np.random.default_rng(0).random((3, 900, 256), "f4")[..., ::2]
    weights, phase = fastpe.gaussian_weights(128, 24, 30.0, seed=0), np.arange(12.0)
    got = fastpe.fourier_features(library(points), weights, phase=phase)
    exact = fastpe.reference.fourier_features(points, weights, phase=phase)
    np.testing.assert_allclose(got, exact, rtol=0, atol=3e-7)
