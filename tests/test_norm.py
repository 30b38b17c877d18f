"""A rotation with an RMSNorm: its forms, its special values, its gradient and the models' own."""

import functools
import itertools

import numpy as np
import pytest
import torch

import fastpe
import fastpe.nn
from fastpe import RMSNorm, Rotary
from fastpe._call import arguments, operations
from fastpe._run import backends, pipeline

from .support.cases import NAMES, assert_case, assert_same_bits, cases
from .support.marks import thorough_for, thorough_when

ACROSS = RMSNorm(across_heads=True)


def _values(*shape, dtype="f4"):
    return np.random.default_rng(sum(shape)).uniform(-1, 1, shape).astype(dtype)


def _assert_close(got, exact):
    np.testing.assert_allclose(got, exact, rtol=0, atol=1.2e-6 * abs(exact).max())


def test_the_reference_is_the_formula():
    x, weight = _values(2, 3, 5, 8, dtype="f8"), _values(3, 8, dtype="f8")
    for axes, across in ((-1, False), ((1, 3), True)):
        normed = x / np.sqrt((x**2).mean(axes, keepdims=True) + 0.1) * (weight[:, None] + 1)
        norm, rotary = RMSNorm(0.1, 1, across), Rotary(dim=4)
        got = fastpe.reference.apply_rotary(x, rotary, norm=norm, norm_weight=weight.ravel())
        np.testing.assert_allclose(got, fastpe.reference.apply_rotary(normed, rotary), atol=1e-15)


@pytest.mark.parametrize("name", [n for n in NAMES if n.startswith("rotate") and "norm" not in n])
@pytest.mark.parametrize("across", [False, True])
@thorough_when(lambda given: given["across"] == (given["name"] in ("rotate-axes", "rotate-pairs")))
@thorough_when(lambda given: given["name"] in ("rotate-part", "rotate-full-tables"))
@thorough_for("rotate-axes")
def test_every_form_of_rotation(place, name, across):
    case = cases("float32")[name]
    x = case.args[0]
    case.kwargs.update(norm=RMSNorm(1e-3, 0, across), norm_weight=_values(x.shape[-3], 32))
    assert_case(case, case.run(place))


@pytest.mark.parametrize("width", [2, 18, 40, 64, 96, 200, 1032])
@thorough_when(lambda given: given["width"] in (18, 96, 1032))
def test_any_width_and_head_count(place, width):
    for heads, norm in itertools.product((2, 7), (RMSNorm(), ACROSS)):
        x = _values(2, heads, 3, width)
        got = place.call(fastpe.apply_rotary, x, norm=norm)
        _assert_close(got, fastpe.reference.apply_rotary(x, norm=norm))


def test_a_mean_across_heads_that_have_angles_of_their_own(place):
    x, cos, sin = _values(3, 2, 5, 41, 16)
    how = {"cos": cos[:1], "sin": sin[:1], "norm": ACROSS}
    expected = fastpe.reference.apply_rotary(x, **how)
    _assert_close(place.call(fastpe.apply_rotary, x, **how, out=x.copy()), expected)


@pytest.mark.parametrize("norm", [RMSNorm(), ACROSS])
@thorough_for(ACROSS)
def test_a_packed_qkv_in_place_in_one_launch(place, norm, monkeypatch):
    qkv, weights = _values(1, 150, 6 + 2 + 2, 64), (_values(64), _values(64)[::-1].copy())
    how, packed = {"seq_axis": 1, "norm": norm}, place.put(qkv.copy())
    pair = packed[:, :, :6], packed[:, :, 6:8]
    launches, launch = [], backends.kernels.launch
    counted = lambda t, p, b: launch(t, p, lambda each: launches.append(each) or b(each))  # noqa: E731
    monkeypatch.setattr(backends.kernels, "launch", counted)
    fastpe.apply_rotary_qk(*pair, **how, norm_weight=tuple(map(place.put, weights)), out=pair)
    assert len(launches) <= 1  # A replayed call prepares none.
    for heads, weight in zip((slice(6), slice(6, 8)), weights, strict=True):
        qkv[:, :, heads] = place.call(
            fastpe.apply_rotary, qkv[:, :, heads].copy(), **how, norm_weight=weight
        )
    assert_same_bits(place.get(packed), qkv)


@pytest.mark.parametrize("norm", [RMSNorm(), ACROSS])
@thorough_for(ACROSS)
def test_decoding_equals_a_prefill_on_several_threads(norm):
    x, weight = _values(2, 1201, 7, 80).swapaxes(1, 2), _values(7, 80, dtype="f2")
    whole = fastpe.apply_rotary(x, norm=norm, norm_weight=weight)
    _assert_close(whole, fastpe.reference.apply_rotary(x, norm=norm, norm_weight=weight))
    step = fastpe.apply_rotary(x[1:, :, 900:901], offset=900, norm=norm, norm_weight=weight)
    assert_same_bits(step, whole[1:, :, 900:901])


def test_zeros_huge_float16_and_nan(place):
    x = np.zeros((1, 4, 32), "f2")
    x[0, 1], x[0, 2, 3], x[0, 3] = 60000, np.nan, 1
    got = place.call(fastpe.apply_rotary, x, positions=np.zeros(4, int), norm=RMSNorm())
    np.testing.assert_array_equal(got[0], np.broadcast_to([[0], [1], [np.nan], [1]], (4, 32)))


@pytest.mark.parametrize(
    ("how", "error", "words"),
    [
        ({"norm_weight": _values(8)}, ValueError, "but norm is None"),
        ({"norm": torch.nn.RMSNorm(8)}, TypeError, "must be None or a fastpe.RMSNorm"),
        ({"norm": ACROSS, "norm_weight": _values(5, 8)}, ValueError, r"\(3, 8\) or \(24,\)"),
        ({"norm": ACROSS, "norm_weight": np.ones(8, int)}, TypeError, "norm_weight has dtype"),
    ],
)
def test_refusals(how, error, words):
    with pytest.raises(error, match=words):
        fastpe.apply_rotary(_values(2, 3, 5, 8), **how)


def test_refusals_of_a_pair():
    q, k = _values(2, 3, 5, 8)
    with pytest.raises(TypeError, match="a pair of arrays"):
        fastpe.apply_rotary_qk(q, k, norm=ACROSS, norm_weight=_values(2, 8))
    with pytest.raises(ValueError, match="overlaps norm_weight"):
        fastpe.apply_rotary_qk(q, k, norm=ACROSS, norm_weight=(None, q[0, 0]), out=(q, k))
    with pytest.raises(ValueError, match="eps is 0"):
        RMSNorm(0)


def _exact_gradients(x, weight, gradient, **how):
    x, weight = (torch.tensor(each.astype("f8"), requires_grad=True) for each in (x, weight))
    result = fastpe.apply_rotary(x, **how, norm_weight=weight, backend="portable")
    return torch.autograd.grad(result, (x, weight), torch.tensor(gradient.astype("f8")))


@pytest.mark.parametrize(
    ("shape", "weights", "norm"),
    [
        ((2, 5, 37, 64), (64,), RMSNorm(weight_offset=1)),
        ((2, 5, 37, 64), (5, 64), RMSNorm()),
        ((2, 5, 9, 38), (38,), ACROSS),
        ((2, 3, 2, 3, 5, 16), (48,), ACROSS),  # This has more axes than a kernel takes.
    ],
)
def test_the_backward_kernel(place, shape, weights, norm):
    x = _values(*(n + 1 for n in shape[:-1]), shape[-1])[(slice(1, None),) * (len(shape) - 1)]
    weight, gradient, how = (
        _values(*weights),
        _values(*shape),
        {"rotary": Rotary(dim=16), "norm": norm},
    )
    request = arguments.rotate(
        **how,
        x=place.put(gradient),
        norm_input=place.put(x),
        norm_weight=place.put(weight),
        seq_axis=-2,
    )
    request = request.having(operation=operations.NORM_PULLBACK, backwards=True, partial_rows=7)
    of_x, partials = map(place.get, pipeline.execute(request))
    exact = _exact_gradients(x, weight, gradient, **how)
    _assert_close(of_x, exact[0].numpy())
    _assert_close(partials.reshape(-1, *weights).sum(0), exact[1].numpy())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@thorough_for(torch.bfloat16)
def test_the_weights_gradient_has_the_same_bits_on_any_threads(dtype):
    x, gradient = torch.from_numpy(_values(2, 1, 8, 700, 128)).to(dtype)
    inputs, found = (x.requires_grad_(), torch.rand(128, requires_grad=True)), []
    before = torch.get_num_threads()
    try:
        for threads in (1, 2, 3, 2):
            torch.set_num_threads(threads)
            result = fastpe.apply_rotary(x, norm=RMSNorm(), norm_weight=inputs[1])
            found.append(torch.autograd.grad(result, inputs, gradient))
    finally:
        torch.set_num_threads(before)
    for each in found:
        torch.testing.assert_close(each, found[0], rtol=0, atol=0)
    arrays = (each.detach().double().numpy() for each in (*inputs, gradient))
    for got, exact in zip(found[0], _exact_gradients(*arrays, norm=RMSNorm()), strict=True):
        assert (got - exact).abs().max() < 8 * torch.finfo(dtype).eps * exact.abs().max()


@pytest.mark.parametrize("align", ["start", "end"])
def test_the_module_and_a_weight_that_alone_needs_a_gradient(align):
    q, k = torch.rand(1, 4, 2, 8), torch.rand(1, 2, 5, 8)
    weights = torch.rand(8), torch.rand(2, 8, requires_grad=True)
    got = fastpe.nn.RotaryEmbedding(align=align, norm=ACROSS)(q, k, norm_weight=weights)
    single = functools.partial(fastpe.apply_rotary, norm=ACROSS)
    queries = single(q, norm_weight=weights[0], offset=3 * (align == "end"))
    keys = single(k, norm_weight=weights[1])
    torch.testing.assert_close(got, (queries, keys), rtol=0, atol=0)
    assert not got[0].requires_grad
    torch.testing.assert_close(*(torch.autograd.grad(y, weights[1], k) for y in (got[1], keys)))


@pytest.mark.parametrize("weights", [(8,), (4, 8)])
@thorough_for((4, 8))
def test_the_weights_gradient_does_not_drift_over_millions_of_equal_rows(device, weights):
    x = torch.full((1, 4, 800_000, 8), 0.25, device=device)
    weight = torch.ones(weights, device=device, requires_grad=True)
    result = fastpe.apply_rotary(x, Rotary(frequencies=[0] * 4), norm=RMSNorm(), norm_weight=weight)
    (got,) = torch.autograd.grad(result, weight, torch.full_like(x, 0.3))
    exact = x.numel() / weight.numel() * 0.3 * 0.25 / (0.25**2 + 1e-6) ** 0.5
    assert (got.double() / exact - 1).abs().max() < 1e-6


@pytest.mark.parametrize("norm", [RMSNorm(), ACROSS])
@thorough_when(lambda given: given["place"] != "ptx")
def test_the_backward_kernel_in_bfloat16(place, norm):
    x, gradient = _values(2, 2, 5, 9, 128, dtype="bfloat16")
    weight = _values(128, dtype="bfloat16")
    request = arguments.rotate(
        x=place.put(x), norm=norm, norm_weight=place.put(weight), seq_axis=-2
    )
    backward = request.options.operation.backward(request, place.put(gradient))
    of_x, partials = map(place.get, pipeline.execute(backward.having(partial_rows=3)))
    # As docs/norm.md says, the gradient is rounded between the rotation and the norm.
    plain = arguments.rotate(x=place.put(gradient), seq_axis=-2).having(backwards=True)
    between, unrotated = place.get(pipeline.execute(plain)), {"positions": np.zeros(9, int)}
    exact = [each.numpy() for each in _exact_gradients(x, weight, between, norm=norm, **unrotated)]
    atol = 1.2e-6 * abs(exact[0]).max()
    np.testing.assert_allclose(of_x.astype("f8"), exact[0], rtol=2**-8, atol=atol)
    _assert_close(partials.reshape(-1, 128).sum(0), exact[1])
