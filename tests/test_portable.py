"""The portable backend's accuracy, and its life in PyTorch. `test_contract.py` has the rest."""

import copy

import mpmath
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fastpe
from fastpe._torch import portable
from fastpe.nn import features
from fastpe_kernels import memo

from .support import differentiable, models
from .support.cases import NAMES, assert_case, cases
from .support.mps import LikeMps
from .support.places import NumPy


@pytest.fixture
def everywhere(monkeypatch):
    """Turns the CPU into a device with no kernel."""

    def switch():
        monkeypatch.setattr(portable, "is_wanted", lambda _: True)
        memo.forget()

    return switch


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_on_numpy(name, dtype):
    case = cases(dtype)[name]
    assert_case(case, case.run(NumPy(), backend="portable"), portable=True)


def _exact(positions, rates):
    with mpmath.workdps(50):
        waves = [
            [f(mpmath.mpf(p) * r()) for r in rates for f in (mpmath.sin, mpmath.cos)]
            for p in positions
        ]
    return np.array(waves, float)


@pytest.mark.parametrize(
    "positions",
    [
        np.random.default_rng(0).integers(-(2**40), 2**40, 200),
        np.array([2**31 - 1, -(2**31), -1, 65535, 65536], "i4"),
        np.array([2**32 - 1, 2**31], "u4"),
        np.random.default_rng(0).uniform(-1000, 1000, 200),
        np.array([0.5, -1.5, 999.99, 2**24 + 2, -3e9, 1e-9], "f4"),
    ],
)
def test_far_and_real_positions(positions):
    rates = [lambda k=k: mpmath.mpf(10000) ** (mpmath.mpf(-k) / 16) for k in range(16)]
    error = abs(
        fastpe.encode(positions, 32, backend="portable") - _exact(positions.tolist(), rates)
    )
    slope = 2e-19 if positions.dtype.kind in "iu" else 1e-13
    assert (error <= 3e-7 + slope * abs(positions.astype("f8"))[:, None]).all()


def test_every_phase_is_within_the_bound():
    positions = np.arange(300_000)
    error = fastpe.encode(positions, 8, backend="portable") - fastpe.reference.encode(positions, 8)
    assert abs(error).max() < 3e-7


def test_nerf_at_24_levels():
    points = np.random.default_rng(0).uniform(-1, 1, (50, 1)).astype("f4") ** 3
    exact = _exact(points[:, 0].tolist(), [lambda k=k: mpmath.pi * 2**k for k in range(24)])
    assert abs(fastpe.nerf_features(points, 24, backend="portable") - exact).max() < 3e-7


@pytest.mark.parametrize("name", differentiable.NAMES)
def test_gradients_agree_with_the_kernels(name, everywhere):
    def gradients(dtype):
        function, inputs = differentiable.calls(dtype=dtype)[name]
        given = differentiable.leaves(inputs)
        return lambda: [
            each.float() for each in torch.autograd.grad(function(*given).sin().sum(), given)
        ]

    expected, narrow = gradients(torch.float64)(), gradients(torch.float32)
    everywhere()
    with LikeMps():
        assert_close(narrow(), expected, rtol=1e-5, atol=2e-5)


def test_the_mode_refuses_what_mps_would():
    for call in (lambda: torch.ones(1).double(), lambda: torch.linalg.eig(torch.ones(1, 1))):
        with LikeMps(), pytest.raises(AssertionError):
            call()


def test_a_whole_model_without_float64(everywhere, monkeypatch):
    model, ids = models.Everything(), models.token_ids(5)
    expected = model(ids)
    monkeypatch.setattr(features, "_widest", lambda _: torch.float32)
    moved = copy.deepcopy(model).to("cpu")
    assert {each.dtype for each in moved.state_dict().values()} == {torch.float32}
    everywhere()
    with LikeMps():
        (got := moved(ids)).sum().backward()
    assert_close(got, expected, atol=1e-4, rtol=0)
    assert not moved.embed.weight.grad[0].any()  # its padding row


@pytest.mark.slow
def test_inductor_fuses_it_with_its_neighbours():
    def function(x, offset, backend="portable"):
        x = fastpe.add_positional(x.relu(), offset=offset, backend=backend)
        return torch.cat(fastpe.apply_rotary_qk(x, -x, offset=offset, backend=backend))

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for length, offset in ((5, 2**35), (9, 7)):
        x = torch.rand(2, length, 32)
        with torch.profiler.profile() as profile:
            got = compiled(x, offset)
        assert_close(got, function(x, offset, None), atol=1e-6, rtol=0)
    assert not [
        each.key for each in profile.key_averages() if "fastpe" in each.key or "relu" in each.key
    ]


def test_what_a_tensor_on_the_cpu_can_be_refused_for():
    with pytest.raises(IndexError, match="outside"):
        fastpe.add_positional(torch.zeros(3, 2), torch.zeros(2, 2), backend="portable")
    with torch.inference_mode(), torch.autocast("cpu"):
        points, weights = torch.rand(4, 20), torch.rand(3, 20)
        got = fastpe.fourier_features(points, weights, backend="portable")
    assert_close(got, fastpe.fourier_features(points, weights))
