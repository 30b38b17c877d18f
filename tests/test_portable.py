"""The portable backend's accuracy, and its life in PyTorch. `test_contract.py` has the rest."""

import copy
import functools

import mpmath
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fastpe
from fastpe.nn import features

from .support import differentiable, models
from .support.cases import NAMES, assert_case, cases
from .support.mps import LikeMps
from .support.places import NumPy

traces = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
each_tracer = pytest.mark.parametrize(
    "how", ["export", pytest.param("trace", marks=differentiable.needs_jit)]
)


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


@pytest.mark.parametrize("offset", [-1, 0, 2**16 - 41, 2**16 - 40, 2**16 - 39, 2**16])
def test_small_counted_positions_have_the_bits_of_given_ones(offset):
    x, positions = torch.zeros(2, 40, 32), offset + np.arange(40)
    counted = fastpe.add_positional(x, offset=offset, backend="portable")
    assert torch.equal(counted, fastpe.add_positional(x, positions=positions, backend="portable"))
    assert abs(counted.numpy() - fastpe.reference.encode(positions, 32)).max() < 3e-7


def _program(how, function, example, axes):
    if how == "trace":
        return torch.jit.trace(models.Wrapped(function), example)
    shapes = {"inputs": (dict.fromkeys(axes, torch.export.Dim.AUTO),)}
    return torch.export.export(models.Wrapped(function), (example,), dynamic_shapes=shapes).module()


@traces
@each_tracer
def test_a_program_made_at_a_short_length_serves_a_long_one(how):
    add, long = functools.partial(fastpe.add_positional, backend="portable"), 2**17 + 5
    got = _program(how, add, torch.zeros(5, 8), [0])(torch.zeros(long, 8))
    assert abs(got.numpy() - fastpe.reference.encode(long, 8)).max() < 3e-7


@traces
@each_tracer
def test_a_program_follows_a_grid_or_fails(how):
    def program(extent):
        function = functools.partial(models.of_any_grid, extent=extent, backend="portable")
        return _program(how, function, example, [2, 3])

    example, turned = torch.rand(2, 8, 4, 6), torch.rand(2, 8, 6, 4)
    assert_close(program(None)(turned), models.of_any_grid(turned, backend="reference"))
    fixed = program(16)
    assert_close(fixed(example), models.of_any_grid(example, 16, "reference"))
    with pytest.raises((AssertionError, RuntimeError)):
        fixed(turned)


@traces
@each_tracer
def test_a_programs_scaling_follows_the_length(how):
    scaling = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 8}
    rotary, x = fastpe.Rotary(scaling=scaling), torch.rand(90, 8)
    program = _program(
        how, lambda x: fastpe.apply_rotary(x, rotary, backend="portable"), x[:20], [0]
    )
    assert_close(program(x), fastpe.apply_rotary(x, rotary, backend="reference"))


def test_nerf_at_24_levels():
    points = np.random.default_rng(0).uniform(-1, 1, (50, 1)).astype("f4") ** 3
    exact = _exact(points[:, 0].tolist(), [lambda k=k: mpmath.pi * 2**k for k in range(24)])
    assert abs(fastpe.nerf_features(points, 24, backend="portable") - exact).max() < 3e-7


@differentiable.every_call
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


@traces
@differentiable.needs_jit
@differentiable.every_call
def test_jit_trace(name, everywhere):
    function, inputs = differentiable.calls(dtype=torch.float32)[name]
    others = [each + 0.25 for each in inputs]
    expected = differentiable.exact(name, others).float()
    everywhere()
    assert_close(torch.jit.trace(function, tuple(inputs))(*others), expected)


@traces
@differentiable.needs_jit
def test_jit_trace_follows_the_sizes(everywhere):
    x, model, ids = torch.rand(3, 9, 16), models.Everything().eval(), models.token_ids(7)
    expected = models.from_sizes(x), model(ids)
    everywhere()
    assert_close(torch.jit.trace(models.from_sizes, torch.rand(2, 5, 16))(x), expected[0])
    assert_close(torch.jit.trace(model, models.token_ids(5))(ids), expected[1], atol=1e-4, rtol=0)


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
@pytest.mark.thorough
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
