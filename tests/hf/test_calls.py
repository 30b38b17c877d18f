"""The probe of apply functions, on small functions of our own: what is fused, and what is not."""

import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastpe

from .watching import own_rotations

pytestmark = pytest.mark.filterwarnings("error:fastpe.hf")
SIGN = 1


def _partner(x):
    return torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)


def apply_rotary(x, cos, sin, heads=1, unused=None):
    return x * cos.unsqueeze(heads) + SIGN * _partner(x) * sin.unsqueeze(heads)


def apply_rope_in_place(x, cos, sin):
    return x.copy_(x * cos + _partner(x) * sin)


def apply_rope_and_scale_keys(q, k, cos, sin):
    return q * cos + _partner(q) * sin, 2 * (k * cos + _partner(k) * sin)


class Layer(nn.Module):
    def forward(self, *args, **kwargs):
        return apply_rotary(*args, **kwargs)


class Nesting(nn.Module):
    def forward(self, x, table):
        def apply_rope(x, freqs):
            return torch.view_as_real(
                torch.view_as_complex(x.unflatten(-1, (-1, 2))) * freqs
            ).flatten(-2)

        return apply_rope(x, table)


class InPlace(nn.Module):
    def forward(self, *args):
        return apply_rope_in_place(*args)


class Scaling(nn.Module):
    def forward(self, *args):
        return apply_rope_and_scale_keys(*args)


@pytest.fixture
def layer():
    torch.manual_seed(0)
    fastpe.hf.patch(patched := Layer())
    return patched


@pytest.mark.parametrize(
    ("shape", "table", "options"),
    [
        ((2, 4, 4, 8), (2, 4, 8), {}),  # As many heads as tokens, so only `heads` tells them apart.
        ((2, 4, 4, 8), (2, 4, 8), {"heads": 2}),
        ((2, 3, 5, 8), (1, 5, 8), {"unused": object()}),
        ((5, 3, 8), (5, 8), {}),
        ((2, 3, 0, 8), (2, 0, 8), {}),
    ],
)
def test_a_checked_call_is_fused_and_the_tables_get_gradients(layer, shape, table, options):
    inputs = [torch.rand(each, requires_grad=True) for each in (shape, table, table)]
    with own_rotations():
        got = layer(*inputs, **options)
    expected = Layer()(*inputs, **options)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (got, expected)))


@pytest.mark.parametrize("of_x", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("of_table", [torch.float32, torch.bfloat16, torch.int64])
def test_the_result_has_the_functions_own_dtype(layer, of_x, of_table):
    x, tables = torch.ones(2, 3, 5, 8, dtype=of_x), torch.ones(2, 2, 5, 8, dtype=of_table)
    assert_close(layer(x, *tables), Layer()(x, *tables))


@pytest.mark.parametrize("heads", [1, 2])
def test_the_result_has_the_functions_own_strides(layer, heads):
    x, tables = torch.rand(2, 5, 5, 8, requires_grad=True), torch.rand(2, 2, 5, 8)
    for view in (x, x.transpose(1, 2), x[:, :1].expand_as(x)):
        with own_rotations():
            got, expected = (each(view, *tables, heads) for each in (layer, Layer()))
        assert_close(got, expected, check_stride=True)
        assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in (got, expected)))


@pytest.mark.slow
def test_an_exported_rotation_takes_any_length(layer):
    def given(length):
        return torch.rand(2, length, 3, 8).transpose(1, 2), *torch.rand(2, 2, length, 8)

    length = torch.export.Dim("length", min=2)
    shapes = (({2: length}, {1: length}, {1: length}),)
    exported = torch.export.export(layer, given(5), dynamic_shapes=shapes).module()
    assert "fastpe.rotate" in exported.code
    assert_close(exported(*(longer := given(9))), Layer()(*longer), check_stride=True)


class _Doubling(torch.Tensor):
    def __mul__(self, other):
        return 2 * super().__mul__(other)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda x, cos, sin: (x[:1], cos, sin),  # The result is larger than x.
        lambda x, cos, sin: (x, cos, sin[:1]),
        lambda x, cos, sin: (x, cos[..., :1], sin[..., :1]),
        lambda x, cos, sin: (x[None], cos, sin),
        lambda x, cos, sin: (x, cos, sin.double()),
        lambda x, cos, sin: (x, cos, sin, -3),
        lambda x, cos, sin: (x.as_subclass(_Doubling), cos, sin),
    ],
)
def test_any_other_call_gets_the_functions_own_result(layer, arguments):
    given = arguments(torch.rand(2, 3, 5, 8), *torch.rand(2, 2, 5, 8))
    assert torch.equal(layer(*given), Layer()(*given))


def test_a_bad_call_gets_the_functions_own_error(layer):
    with pytest.raises(RuntimeError, match="must match the size"):
        layer(torch.rand(2, 3, 5, 8), *torch.rand(2, 2, 4, 8))
    with pytest.raises(TypeError, match=r"apply_rotary\(\) missing 1 required .* 'sin'"):
        layer(None, None)


def test_a_change_of_a_global_setting_or_of_a_default_counts(layer, monkeypatch):
    x, cos, sin = torch.rand(2, 4, 4, 8), *torch.rand(2, 2, 4, 8)
    monkeypatch.setattr(apply_rotary, "__defaults__", (2, None))
    assert_close(layer(x, cos, sin), x * cos[:, :, None] + _partner(x) * sin[:, :, None])
    monkeypatch.setitem(globals(), "SIGN", -1)
    expected = x * cos[:, :, None] - _partner(x) * sin[:, :, None]
    assert_close(layer(x, cos, sin), expected)
    fastpe.hf.patch(layer)
    with own_rotations():
        assert_close(layer(x, cos, sin), expected)


def test_the_function_keeps_its_signature_and_source(layer):
    assert str(inspect.signature(apply_rotary)) == "(x, cos, sin, heads=1, unused=None)"
    assert "SIGN * _partner(x)" in inspect.getsource(apply_rotary)


def test_a_function_that_is_defined_inside_the_call():
    x, table = torch.rand(2, 3, 5, 8), torch.rand(5, 4, dtype=torch.complex64).conj()
    expected, layer = Nesting()(x, table), Nesting()
    assert fastpe.hf.patch(layer) == fastpe.hf.patch(layer)
    with own_rotations():
        assert_close(layer(x, table), expected)
    assert torch.equal(Nesting()(x, table), expected)


@pytest.mark.slow
def test_a_compiled_complex_rotation_is_fused_and_takes_any_length():
    graphs, layer = [], Nesting()
    fastpe.hf.patch(layer)

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for length in (5, 9):
        x, table = torch.rand(2, 3, length, 8), torch.rand(length, 4, dtype=torch.complex64)
        assert_close(compiled(x, table), Nesting()(x, table))
    assert ["fastpe.rotate" in code for code in graphs] == [True]


@pytest.mark.parametrize("cls", [InPlace, Scaling])
def test_a_function_that_does_more_than_rotate_is_left_alone(cls):
    with pytest.raises(ValueError, match="left alone, since it is no rotation"):
        fastpe.hf.patch(cls())
