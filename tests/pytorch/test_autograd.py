"""Derivatives of every order and mode, and PyTorch's rules for `out=`."""

import functools
import math

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import fastpe

from ..support.differentiable import calls, every_call, leaves
from ..support.marks import (
    CORE,
    thorough_beyond_the_core,
    thorough_for,
    thorough_unless,
    thorough_when,
)

pytestmark = pytest.mark.usefixtures("tensor_backend")
ATOMICS = 1e-12  # a GPU adds rows in any order


@every_call
@thorough_when(lambda g: g["tensor_backend"] == "portable" and g["name"] not in CORE)
def test_gradcheck(device, name):
    function, inputs = calls(device)[name]
    batched = {"check_batched_grad": True, "check_forward_ad": True}
    assert gradcheck(function, leaves(inputs), nondet_tol=ATOMICS, **batched)


@every_call
def test_gradgradcheck(device, name):
    function, inputs = calls(device)[name]
    assert gradgradcheck(
        function, leaves(inputs), nondet_tol=ATOMICS, check_fwd_over_rev=True, fast_mode=True
    )


@every_call
def test_torch_func_agrees_with_autograd(device, name):
    function, inputs = calls(device)[name]
    every = tuple(range(len(inputs)))
    expected = torch.autograd.functional.jacobian(function, tuple(inputs))
    assert_close(func.jacrev(function, every)(*inputs), expected)
    assert_close(func.jacfwd(function, every)(*inputs), expected)


@pytest.mark.parametrize(
    "name", ["encode", "nerf-with-input", "rotate-real", "fourier", "add-real"]
)
def test_second_derivatives_in_every_nesting(device, name):
    function, (*fixed, last) = calls(device)[name]

    def total(argument):
        return function(*fixed, argument).square().cumsum(-1).sum()

    expected = torch.autograd.functional.hessian(total, last)
    assert expected.abs().max() > 0
    for outer in (func.jacfwd, func.jacrev):
        for inner in (func.jacfwd, func.jacrev):
            assert_close(outer(inner(total))(last), expected)


@every_call
@thorough_for(["add-real", "kernels"])
def test_vmap_over_each_input(device, name):
    function, inputs = calls(device)[name]
    # Examples along the last axis leave gaps between columns, which takes other kernels.
    axes = [-1 if name == "add-table" else max(each.ndim - 1, 0) for each in inputs]
    for chosen in [*([k] for k in range(len(inputs))), range(len(inputs))]:
        examples = [
            [t * (i + 1) if k in chosen else t for k, t in enumerate(inputs)] for i in range(3)
        ]
        stacked = [
            torch.stack(ts, axes[k]) if k in chosen else ts[0]
            for k, ts in enumerate(zip(*examples, strict=True))
        ]
        dims = tuple(axes[k] if k in chosen else None for k in range(len(inputs)))
        assert_close(
            func.vmap(function, dims)(*stacked), torch.stack([function(*e) for e in examples])
        )


def test_vmap_over_integer_inputs(device):
    x, weight = torch.rand(2, 3, 4, device=device), torch.rand(5, 4, device=device)
    ids = torch.randint(5, (6, 2, 3), device=device)
    for function, mapped in (
        (lambda i: fastpe.embed(i, weight), ids),
        (lambda p: fastpe.apply_rotary(x, positions=p), ids[:, 0]),
        (lambda m: fastpe.add_positional(x, weight, mask=m > 2), ids),
        (lambda o: fastpe.add_positional(x, offset=o), ids[:, 0, 0]),
        (lambda o: fastpe.add_positional(x, offset=o), ids[:, :, 0]),
        (lambda t: fastpe.encode(t, 4), ids[:, 0, 0]),
        (lambda s: fastpe.add_positional(x, scale=s), ids[:, 0, 0]),
        (fastpe.padded_positions, ids),
    ):
        assert_close(func.vmap(function)(mapped), torch.stack([function(each) for each in mapped]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dim", [64, 37])
@thorough_when(lambda g: (g["dtype"], g["dim"]) in ((torch.float16, 64), (torch.bfloat16, 37)))
@thorough_for([torch.float16, "kernels"])
def test_the_gradient_kernel_agrees_with_plain_pytorch(device, dtype, dim):
    torch.manual_seed(0)
    points = torch.rand(300, 3, device=device).to(dtype).requires_grad_()
    weights = torch.randn(32, 3, device=device, dtype=torch.float64)
    gradient = torch.randn(300, dim, device=device).to(dtype)
    angles = points.double() @ weights.T
    plain = torch.cat([angles.cos(), angles.sin()], -1)[:, :dim]
    (got,) = torch.autograd.grad(
        fastpe.fourier_features(points, weights, dim=dim), points, gradient
    )
    assert_close(got, torch.autograd.grad(plain, points, gradient.double())[0])


def _saved_bytes(function, *inputs):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        function(*inputs)
    return sum(sizes)


def test_backward_saves_only_what_it_needs(tensor_backend):
    if tensor_backend == "portable":
        pytest.skip("standard operations keep their temporaries")
    x, ids = torch.rand(4, 8, 16, requires_grad=True), torch.randint(8, (4, 8))
    table, points = torch.rand(8, 16, requires_grad=True), torch.rand(99, 3, requires_grad=True)
    assert _saved_bytes(fastpe.add_positional, x, table) == 0
    assert _saved_bytes(fastpe.apply_rotary, x) == 0
    normed = functools.partial(fastpe.apply_rotary, norm=fastpe.RMSNorm(), norm_weight=table[0])
    assert _saved_bytes(normed, x) == x.nbytes + table[0].nbytes
    assert _saved_bytes(fastpe.embed, ids, table) == ids.nbytes
    assert _saved_bytes(fastpe.nerf_features, points, 10) == points.nbytes


def test_a_plain_add_hands_its_gradient_on_uncopied():
    x, gradient = torch.rand(4, 8, 16, requires_grad=True), torch.rand(4, 8, 16)
    fastpe.add_positional(x.detach())  # a learnt shortcut must not swallow the gradient
    assert (
        torch.autograd.grad(fastpe.add_positional(x), x, gradient)[0].data_ptr()
        == gradient.data_ptr()
    )


def test_a_permuted_x_and_a_gradient_with_no_strides(device):
    x = torch.rand(8, 6, 2, device=device, requires_grad=True)
    fastpe.apply_rotary(x.permute(2, 1, 0)).sum().backward()
    backwards = fastpe.apply_rotary(torch.ones(2, 6, 8, device=device), positions=-torch.arange(6))
    assert_close(x.grad.permute(2, 1, 0), backwards)


def test_a_table_of_another_dtype_gets_a_gradient_of_its_own(device):
    table = torch.rand(5, 4, device=device, requires_grad=True)
    x = torch.zeros(600, 3, 4, dtype=torch.bfloat16, device=device)
    fastpe.add_positional(x, table, offset=1).sum().backward()
    assert table.grad[:, 0].tolist() == [0, 600, 600, 600, 0]


def test_out_follows_pytorchs_rules():
    x, weight = torch.rand(3, 4), torch.rand(3, 4, requires_grad=True)
    for arguments, out in (((weight,), x), ((x,), weight), ((x, weight), x.clone())):
        with pytest.raises(RuntimeError, match="out= do not support automatic differentiation"):
            fastpe.add_positional(*arguments, out=out)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="out="):
        fastpe.add_positional(forward_ad.make_dual(x, x.clone()), out=x.clone())
    product = (x * weight).sum()
    fastpe.add_positional(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with torch.no_grad():
        assert fastpe.add_positional(weight, out=weight) is weight
    with torch.inference_mode():
        frozen = fastpe.add_positional(x)
        fastpe.add_positional(frozen, out=frozen)
    with pytest.raises(RuntimeError, match="inference"):
        fastpe.add_positional(x, out=frozen)


def test_a_gradient_is_never_dropped_silently():
    with pytest.raises(TypeError, match="lose another argument's gradient"):
        fastpe.add_positional(torch.zeros(3, 4).numpy(), torch.rand(3, 4, requires_grad=True))


def test_a_lazily_negated_tensor():
    x = torch.rand(3, 4, dtype=torch.complex64)
    fastpe.add_positional(x.imag)
    assert x.conj().imag.is_neg()
    assert_close(fastpe.add_positional(x.conj().imag), fastpe.add_positional(-x.imag))


@every_call
@thorough_beyond_the_core
@thorough_unless("portable", "add", "rotate")
def test_autocast_changes_nothing(device, name):
    function, inputs = calls(device, torch.float32)[name]

    def both(inputs):
        result = function(*inputs)
        return result, torch.autograd.grad(result, inputs, result.detach())

    with torch.autocast(device, torch.bfloat16):
        got = both(leaves(inputs))
    assert_close(got, both(leaves(inputs)))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_an_empty_batch_gives_gradients_of_zero(device, shape):
    x, times, table, weights = leaves(
        torch.full(each, torch.inf, device=device) for each in ((*shape, 4), shape, (5, 4), (3, 4))
    )
    ids = torch.zeros(shape, dtype=torch.long, device=device)
    for result, inputs in (
        (fastpe.add_positional(x, table), (x, table)),
        (fastpe.concat_positional(x, 2, positions=times), (x, times)),
        (fastpe.embed(ids, table), (table,)),
        (fastpe.encode(times, 4), (times,)),
        (fastpe.apply_rotary_qk(x, x, positions=times)[1], (x, times)),
        (fastpe.fourier_features(x, weights), (x, weights)),
        (fastpe.nerf_features(x, 2), (x,)),
    ):
        assert not any(each.any() for each in torch.autograd.grad(result.sum(), inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@thorough_when(lambda g: g["dtype"] == torch.float32 and g["tensor_backend"] == "kernels")
def test_a_masked_position_gets_no_gradient_whatever_it_is(device, dtype, bad):
    times = torch.tensor([0.5, bad], dtype=dtype, device=device)
    mask, x = torch.tensor([True, False], device=device), times.new_zeros(2, 2)
    slope = math.cos(0.5) - math.sin(0.5)
    for function in (
        lambda t: fastpe.add_positional(x, positions=t, mask=mask),
        lambda t: fastpe.add_positional(x, fastpe.Grid((2,)), positions=t[:, None], mask=mask),
        lambda t: fastpe.encode(t, 2, mask=mask, dtype=dtype),
    ):
        for jacobian in (func.jacrev, func.jacfwd):
            got = jacobian(lambda t: function(t).sum())(times)  # noqa: B023
            assert_close(got.tolist(), [slope, 0.0], rtol=0, atol=1e-6)


def test_an_array_scale_is_not_rounded_to_a_16_bit_gradient(device):
    x = torch.zeros(1, 4, dtype=torch.bfloat16, device=device, requires_grad=True)
    scale, gradient = torch.tensor(1.003, device=device), torch.full_like(x, 1.9)
    (got,) = torch.autograd.grad(fastpe.add_positional(x, scale=scale), x, gradient)
    assert torch.equal(got, (gradient.float() * 1.003).bfloat16())


@pytest.mark.filterwarnings("error")
def test_a_learned_scale_gives_no_warning(request):
    torch.set_warn_always(True)
    request.addfinalizer(lambda: torch.set_warn_always(False))
    scale = torch.tensor(2.0, requires_grad=True)
    fastpe.add_positional(torch.ones(2, 3, 4), scale=scale).sum().backward()
    assert scale.grad == 24


@pytest.mark.parametrize("norm", [None, fastpe.RMSNorm()])
@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1)])
def test_q_and_k_get_their_gradients_at_each_offset(device, norm, wanted):
    pair = [torch.rand(1, 2, n, 8, dtype=torch.float64, device=device) for n in (2, 5)]
    inputs = [pair[k].requires_grad_() for k in wanted]

    def gradients(results):
        return torch.autograd.grad([results[k] for k in wanted], inputs, inputs)

    for offset in (7, 40):  # The second call is a replay.
        together = fastpe.apply_rotary_qk(*pair, offset=offset, norm=norm, align="end")
        apart = [fastpe.apply_rotary(x, offset=offset + 5 - x.shape[2], norm=norm) for x in pair]
        assert_close(gradients(together), gradients(apart))
