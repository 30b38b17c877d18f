"""Training a neural field in PyTorch, and the stand-in for tiny-cuda-nn's module."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import fastpe
from fastpe import tcnn
from fastpe._torch.derivatives import hashing
from fastpe._warm.wanted import watching

from ..support.cases import GRID
from ..support.differentiable import calls, leaves
from ..test_fields import THEIRS

grad = torch.autograd.grad


def field(device="cpu", count=50):
    return leaves([torch.rand(count, 3, device=device), torch.randn(GRID.size, device=device)])


def eikonal(points, params, backend=None):
    """Return the gradients of a loss on the slope of a field."""
    distances = fastpe.hash_features(points, params, GRID, backend=backend).sin().sum(-1)
    (slope,) = grad(distances.sum(), points, create_graph=True)
    return grad((slope.norm(dim=-1) - 1).square().mean(), (points, params))


def launches(function):
    """Return the combination of each kernel that runs, and whether it has a direction."""
    seen, watchers = [], fastpe._run.pipeline.watchers
    with watching(lambda *_: None, run=True):
        watchers.append(lambda _, plans: seen.append(plans[0].variant) or True)
        try:
            function()
        finally:
            watchers.pop()
    return {(each.combine.name, bool(each.direction)) for each in seen}


def test_an_eikonal_loss_runs_in_kernels(device, monkeypatch):
    inputs = field(device)
    expected = eikonal(*inputs, backend="portable")
    monkeypatch.delattr(hashing, "_ordinary")
    assert len(launches(lambda: eikonal(*inputs))) == 6
    for got, exact in zip(eikonal(*inputs), expected, strict=True):
        assert_close(got, exact, rtol=0, atol=2e-5 * exact.abs().max().item())


@pytest.mark.parametrize("index", [0, 1])
def test_a_gradient_that_nobody_asked_for_is_not_computed(index):
    inputs = field()

    def total(given):
        return fastpe.hash_features(*given, GRID).sum()

    used = {("write", False), (("pullback", "scatter")[index], False)}
    assert launches(lambda: grad(total(inputs), inputs[index])) == used
    assert (
        launches(lambda: total([2 * each for each in inputs]).backward(inputs=inputs[index]))
        == used
    )
    assert len(launches(lambda: total(inputs).backward())) == 3


def test_a_table_that_is_summed_in_several_copies():
    points, params = field(count=5001)
    ours, theirs = (
        fastpe.hash_features(points, params, GRID, backend=b) for b in (None, "portable")
    )
    assert_close(grad(ours.sum(), params), grad(theirs.sum(), params), rtol=1e-5, atol=1e-4)


def test_third_derivatives():
    function, inputs = calls()["hash"]

    def gradients(*given):
        return grad(function(*given).square().sum(), given, create_graph=True)

    given = leaves(inputs)
    assert torch.autograd.gradgradcheck(gradients, given, check_fwd_over_rev=True, fast_mode=True)


def test_the_backward_pass_keeps_only_its_inputs():
    inputs, kept = field(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        fastpe.hash_features(*inputs, GRID)
    assert {each.data_ptr() for each in kept} == {each.data_ptr() for each in inputs}


def test_the_ordered_sums_are_the_kernels(monkeypatch):
    """A GPU takes them under `use_deterministic_algorithms`."""
    inputs = field()
    inputs[0].data[0, 1] = torch.nan

    def both():
        features = fastpe.hash_features(*inputs, GRID)
        return *eikonal(inputs[0][1:], inputs[1]), *grad(features, inputs, features.detach())

    expected = both()
    monkeypatch.setattr(hashing, "_needs_order", lambda _: True)
    assert not any(name == "scatter" for name, _ in launches(both))
    for got, exact in zip(both(), expected, strict=True):
        assert_close(got, exact, rtol=0, atol=2e-5 * exact.abs().max().item())


def test_repeatable_under_deterministic_algorithms(device):
    inputs, before = field(device, 100_000), torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(eikonal(*inputs), eikonal(*inputs), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize("backend", [None, "portable"])
def test_a_masked_point_that_is_not_finite_adds_nothing(backend):
    (points, params), weights = field(), torch.rand(GRID.levels, requires_grad=True)
    points.data[0, 2], inputs = torch.inf, (points, params, weights)
    whole, rest = (
        fastpe.hash_features(each, params, GRID, level_weights=weights, backend=backend)
        for each in (points, points[1:])
    )
    assert whole[0].isnan().all()
    assert_close(grad(whole.nansum(), inputs), grad(rest.sum(), inputs), rtol=1e-5, atol=1e-4)


def test_new_level_weights_record_and_compile_nothing():
    encoding, points = fastpe.nn.HashEncoding(GRID), torch.rand(9, 3)
    graphs = []

    def run(alpha):
        return encoding(points, fastpe.coarse_to_fine(alpha, GRID.levels))

    compiled = torch.compile(run, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for make in (float, torch.tensor):
        for alpha in (0.25, 1.5):
            assert_close(compiled(make(alpha)), run(make(alpha)), rtol=1e-5, atol=1e-10)
        count, recordings = len(graphs), sum(map(len, fastpe._run.replay._recordings.values()))
        assert_close(compiled(make(2.75)), run(make(2.75)), rtol=1e-5, atol=1e-10)
        assert len(graphs) == count
        assert sum(map(len, fastpe._run.replay._recordings.values())) == recordings


def test_a_grid_and_exponents_that_are_made_in_compiled_code():
    def function(points):
        grid = fastpe.HashGrid(levels=4, table_size=256, base_resolution=3, finest_resolution=30)
        return fastpe.hash_features(points, params, grid), fastpe.nerf_features(points, [0, 0.5])

    points, params = field()
    assert_close(torch.compile(function, backend="eager", fullgraph=True)(points), function(points))


def test_a_tiny_cuda_nn_state_dict_loads(device):
    theirs = THEIRS["grids"][1]
    encoding = tcnn.Encoding(theirs["in_dim"], theirs["config"]).to(device)
    assert 0.9e-4 < encoding.params.abs().max() <= 1e-4 and encoding.n_output_dims == 32
    assert_close(tcnn.Encoding(3, theirs["config"]).to(device).params, encoding.params)
    params = (torch.arange(theirs["params"]) * 7919 % 2003 - 1001) / 1024
    encoding.load_state_dict({"params": params.half()})
    for each in (encoding, copy.deepcopy(encoding), pickle.loads(pickle.dumps(encoding))):
        found = each(torch.tensor(theirs["points"], dtype=torch.float64))
        assert_close(found, torch.tensor(theirs["features"], device=device), rtol=0, atol=0)


def test_the_other_types_of_tiny_cuda_nn():
    x = torch.tensor(THEIRS["harmonics"]["points"])
    waves = [
        f(2**k * torch.pi * x[:, a])
        for a in range(3)
        for k in (0, 1)
        for f in (torch.sin, torch.cos)
    ]
    for config, expected in (
        ({"otype": "SphericalHarmonics"}, torch.tensor(THEIRS["harmonics"]["features"])[:, :16]),
        ({"otype": "frequency", "n_frequencies": 2}, torch.stack(waves, -1)),
        ({"otype": "Identity", "scale": 2, "offset": -1}, 2 * x - 1),
    ):
        encoding = tcnn.Encoding(3, config).cpu()
        encoding.load_state_dict({"params": torch.zeros(0)})
        assert_close(encoding(x), expected)
        assert encoding.n_output_dims == expected.shape[1]
        assert_close(tcnn.Encoding(3, config, dtype=torch.half).cpu()(x), expected.half())


def test_a_checkpoint_that_was_rounded_otherwise_says_which_resolutions_fit():
    config = {"otype": "HashGrid", "n_levels": 2, "base_resolution": 4}
    other = tcnn.Encoding(2, config | {"resolutions": [4, 9]}).state_dict()
    model = torch.nn.Sequential(tcnn.Encoding(2, config))
    with pytest.raises(RuntimeError, match=r"0.params has shape \(208,\).*resolutions=\(4, 9\)"):
        model.load_state_dict({"0.params": other["params"]})


REFUSED = {
    "'otype' is 'OneBlob'": lambda: tcnn.Encoding(3, {"otype": "OneBlob"}),
    "'otype' is None": lambda: tcnn.Encoding(3, {}),
    "has 'n_bins'": lambda: tcnn.Encoding(3, {"otype": "Frequency", "n_bins": 4}),
    "harmonics need 3": lambda: tcnn.Encoding(2, {"otype": "SphericalHarmonics"}),
    "dtype is torch.int32": lambda: tcnn.Encoding(2, {"otype": "Identity"}, dtype=torch.int32),
    "x has shape": lambda: tcnn.Encoding(2, {"otype": "Frequency"})(torch.zeros(4, 3)),
    "no 'Network'": lambda: tcnn.Network,
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_tiny_cuda_nn_has_and_fastpe_lacks_is_refused_by_name(words):
    with pytest.raises((ValueError, AttributeError), match=words):
        REFUSED[words]()
