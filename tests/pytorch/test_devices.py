"""The meta device, and a default device that is not the data's."""

import pytest
import torch
from torch.testing import assert_close

import fastpe
import fastpe.nn

from ..support.differentiable import NAMES, calls, every_call, leaves
from ..support.models import single_modules


@every_call
def test_the_meta_device(name):
    function, inputs = calls("meta")[name]
    result = function(*(given := leaves(inputs)))
    expected = calls()[name][0](*calls()[name][1])
    assert (result.device.type, result.shape, result.dtype) == (
        "meta",
        expected.shape,
        expected.dtype,
    )
    assert [g.shape for g in torch.autograd.grad(result.sum(), given)] == [t.shape for t in inputs]


@pytest.mark.parametrize("name", [name for name in NAMES if len(calls()[name][1]) > 1])
@pytest.mark.parametrize("prepare", [list, leaves])
def test_a_meta_input_beside_data_is_refused(name, prepare):
    function, inputs = calls()[name]
    for k in range(1, len(inputs)):  # the first says where the result is
        given = prepare([each.to("meta") if i == k else each for i, each in enumerate(inputs)])
        with pytest.raises(ValueError, match="is on the meta device and has no values"):
            function(*given)


@pytest.mark.parametrize("keyword", ["ids", "positions", "mask", "offset"])
def test_meta_indices_beside_data_are_refused(keyword):
    given = {"ids": torch.zeros(2, 3, dtype=torch.long)}
    given[keyword] = given["ids"].to("meta")[:2, 0 if keyword == "offset" else slice(None)]
    for weight in (torch.zeros(5, 4), torch.zeros(5, 4).numpy()):
        with pytest.raises(ValueError, match=f"{keyword} is on the meta device"):
            fastpe.embed(weight=weight, **given)


@every_call
def test_the_default_device_moves_nothing(name):
    function, inputs = calls()[name]

    def both():
        result = function(*(given := leaves(inputs)))
        return result, torch.autograd.grad(result, given, result.detach())

    expected = both()
    with torch.device("meta"):
        got = both()
    assert_close(got, expected)


def test_the_default_device_leaves_host_arguments_their_values():
    def function():
        y = fastpe.add_positional(x, positions=[4, 5], mask=[True, False])
        y = fastpe.add_positional(y, positions=fastpe.packed_positions(ends, 2))
        return fastpe.fourier_features(y, fastpe.power2_weights(4, 8), phase=0.5)

    x, ends = torch.rand(2, 4, requires_grad=True), torch.tensor([0, 2])
    with torch.device("meta"):
        got = function()
    assert_close(got, function())


@pytest.mark.parametrize("name", [each for each in fastpe.nn.__all__ if each != "convert"])
def test_a_module_built_on_meta_and_then_given_values(name):
    with torch.device("meta"):
        module, inputs = single_modules()[name]
    assert all(each.is_meta for each in module.state_dict().values())
    module.to_empty(device="cpu")
    for each in module.state_dict().values():
        each.fill_(torch.nan)
    if module.state_dict():
        module.reset_parameters()
    assert all(each.isfinite().all() for each in module.state_dict().values())
    if "Fourier" in name:
        assert_close(module(*(given := inputs(3))), single_modules()[name][0](*given))


def test_an_unseeded_module_built_on_meta_draws_what_it_would_elsewhere():
    torch.manual_seed(1)
    expected = fastpe.nn.RandomFourierFeatures(2, 8, 1.0).weights
    torch.manual_seed(1)
    with torch.device("meta"):
        module = fastpe.nn.RandomFourierFeatures(2, 8, 1.0)
    module.to_empty(device="cpu").reset_parameters()
    assert_close(module.weights, expected)
