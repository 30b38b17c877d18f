"""Contests over points. A shape is (points, in_dim, dim), or (points, in_dim, levels) for NeRF."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fastpe

from ..._call.names import Array
from .. import peers
from ..settings import Setting
from .contest import CHECKED, Contest, beside, compiled, installed, pytorch, random, trained, values

_LAST = slice(-CHECKED, None)


class Features(NamedTuple):
    """Three ways to one result: `ours(points, argument)`, its `oracle`, and `by_hand`."""

    points: Array
    argument: Array
    ours: Callable[..., Array]
    oracle: Callable[..., Array]
    by_hand: Callable[[Array, Array], Array]
    #: The second argument of `by_hand`, in float64.
    frequencies: Array


def of_gaussian(setting: Setting) -> Features:
    count, in_dim, dim = setting.shape
    matrix = fastpe.gaussian_weights(in_dim, dim + dim % 2, 10 / in_dim**0.5, seed=0)
    weights = pytorch().tensor(matrix).to(setting.device)
    functions = fastpe.fourier_features, fastpe.reference.fourier_features, peers.gaussian
    return Features(random(setting, count, in_dim), weights, *functions, weights)


def _of_nerf(setting: Setting) -> Features:
    count, in_dim, levels = setting.shape
    frequencies = pytorch().tensor(math.pi * 2.0 ** np.arange(levels)).to(setting.device)
    functions = fastpe.nerf_features, fastpe.reference.nerf_features, peers.nerf
    return Features(random(setting, count, in_dim), levels, *functions, frequencies)


def _forward(setting: Setting, features: Features) -> Contest:
    points, argument, ours, oracle, by_hand, frequencies = features
    rounded = frequencies.to(points.dtype)
    calls = beside("fill", setting, points, lambda out: ours(points, argument, out=out))
    if not setting.out:
        calls["torch"] = lambda: by_hand(points, rounded)
        calls["torch.compile"] = compiled(by_hand, points, rounded)
    exact = oracle(points[_LAST], argument)
    moved = points.nbytes + len(points) * exact.shape[-1] * points.element_size()
    # RBFSampler draws its own weights, and 16-bit angles are noise.
    noise = ("torch", "torch.compile") if points.element_size() == 2 else ()
    return Contest(calls, moved, exact, _LAST, ("fill", "RBFSampler", *noise))


def _training(setting: Setting, features: Features) -> Contest:
    points, argument, ours, _, by_hand, frequencies = features
    rounded, gradient = frequencies.to(points.dtype), random(setting, *ours(points, argument).shape)
    some = points[_LAST].double().requires_grad_()
    (exact,) = pytorch().autograd.grad(by_hand(some, frequencies), some, gradient[_LAST].double())
    calls = trained(
        points,
        gradient,
        fastpe=lambda: ours(points, argument),
        torch=lambda: by_hand(points, rounded),
    )
    return Contest(calls, 2 * gradient.nbytes, values(exact), _LAST, method="events")


def gaussian(setting: Setting) -> Contest:
    features, (_, in_dim, dim) = of_gaussian(setting), setting.shape
    contest = _forward(setting, features)
    on_host = setting.device == "cpu" and setting.dtype in ("float32", "float64")
    if on_host and not setting.out and installed("sklearn"):
        from sklearn.kernel_approximation import RBFSampler

        array, gamma = features.points.numpy(), (math.tau * 10) ** 2 / in_dim / 2
        sampler = RBFSampler(gamma=gamma, n_components=dim, random_state=0).fit(array)
        contest.contenders["RBFSampler"] = lambda: sampler.transform(array)
    return contest


def nerf(setting: Setting) -> Contest:
    return _forward(setting, _of_nerf(setting))


def train_gaussian(setting: Setting) -> Contest:
    return _training(setting, of_gaussian(setting))


def train_nerf(setting: Setting) -> Contest:
    return _training(setting, _of_nerf(setting))
