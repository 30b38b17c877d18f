"""Benchmark cases for Fourier features and NeRF features.

A shape is (points, in_dim, dim), or (points, in_dim, levels) for NeRF.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fastpe
from fastpe._benchmark.contest import CHECKED_TOKENS, Contest, Setting, installed, pytorch, values
from fastpe._call.names import Array

from . import peers
from .inputs import compiled, random, with_backward, with_baseline

_LAST = slice(-CHECKED_TOKENS, None)


class FeatureInputs(NamedTuple):
    """The inputs of a case, and three functions that compute the same features from them.

    `ours` and `oracle` take `(points, argument)`, and `by_hand` takes `(points, frequencies)`.
    """

    points: Array
    argument: Array
    ours: Callable[..., Array]
    oracle: Callable[..., Array]
    by_hand: Callable[[Array, Array], Array]
    #: The second argument of `by_hand`, in float64.
    frequencies: Array


def gaussian_inputs(setting: Setting) -> FeatureInputs:
    count, in_dim, dim = setting.shape
    matrix = fastpe.gaussian_weights(in_dim, dim + dim % 2, 10 / in_dim**0.5, seed=0)
    weights = pytorch().tensor(matrix).to(setting.device)
    functions = fastpe.fourier_features, fastpe.reference.fourier_features, peers.gaussian
    return FeatureInputs(random(setting, count, in_dim), weights, *functions, weights)


def _nerf_inputs(setting: Setting) -> FeatureInputs:
    count, in_dim, levels = setting.shape
    frequencies = pytorch().tensor(math.pi * 2.0 ** np.arange(levels)).to(setting.device)
    functions = fastpe.nerf_features, fastpe.reference.nerf_features, peers.nerf
    return FeatureInputs(random(setting, count, in_dim), levels, *functions, frequencies)


def _forward(setting: Setting, features: FeatureInputs) -> Contest:
    points, argument, ours, oracle, by_hand, frequencies = features
    rounded = frequencies.to(points.dtype)
    calls = with_baseline("fill", setting, points, lambda out: ours(points, argument, out=out))
    if not setting.out:
        calls["torch"] = lambda: by_hand(points, rounded)
        calls["torch.compile"] = compiled(by_hand, points, rounded)
    exact = oracle(points[_LAST], argument)
    bytes_moved = points.nbytes + len(points) * exact.shape[-1] * points.element_size()
    # RBFSampler draws its own weights, and the peers' 16-bit angles are too inexact to check.
    noise = ("torch", "torch.compile") if points.element_size() == 2 else ()
    return Contest(calls, bytes_moved, exact, _LAST, ("fill", "RBFSampler", *noise))


def _training(setting: Setting, features: FeatureInputs) -> Contest:
    points, argument, ours, _, by_hand, frequencies = features
    rounded, gradient = frequencies.to(points.dtype), random(setting, *ours(points, argument).shape)
    some = points[_LAST].double().requires_grad_()
    (exact,) = pytorch().autograd.grad(by_hand(some, frequencies), some, gradient[_LAST].double())
    calls = with_backward(
        points,
        gradient,
        fastpe=lambda: ours(points, argument),
        torch=lambda: by_hand(points, rounded),
    )
    return Contest(calls, 2 * gradient.nbytes, values(exact), _LAST, method="events")


def gaussian(setting: Setting) -> Contest:
    features, (_, in_dim, dim) = gaussian_inputs(setting), setting.shape
    case = _forward(setting, features)
    on_host = setting.device == "cpu" and setting.dtype in ("float32", "float64")
    if on_host and not setting.out and installed("sklearn"):
        from sklearn.kernel_approximation import RBFSampler

        array, gamma = features.points.numpy(), (math.tau * 10) ** 2 / in_dim / 2
        sampler = RBFSampler(gamma=gamma, n_components=dim, random_state=0).fit(array)
        case.contenders["RBFSampler"] = lambda: sampler.transform(array)
    return case


def nerf(setting: Setting) -> Contest:
    return _forward(setting, _nerf_inputs(setting))


def nerf_faded(setting: Setting) -> Contest:
    """Times NeRF's features with a variance and level weights, beside the same call without."""
    (count, in_dim, levels), nerf = setting.shape, fastpe.nerf_features
    points, weights = random(setting, count, in_dim), random(setting, levels)
    variance = 1e-3 * random(setting, count, in_dim) ** 2
    calls = {
        "fastpe": lambda: nerf(points, levels, level_weights=weights, variance=variance),
        "plain nerf": lambda: nerf(points, levels),
    }
    how = {"level_weights": weights, "variance": variance[_LAST]}
    exact = fastpe.reference.nerf_features(points[_LAST], levels, **how)
    return Contest(calls, calls["fastpe"]().nbytes, exact, _LAST, ("plain nerf",))


def train_gaussian(setting: Setting) -> Contest:
    return _training(setting, gaussian_inputs(setting))


def train_nerf(setting: Setting) -> Contest:
    return _training(setting, _nerf_inputs(setting))
