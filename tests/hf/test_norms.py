"""The norms of q and k in a patched model: which are taken, and that they compute the same."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastpe
from fastpe import RMSNorm

from ..support import tiny
from ..support.marks import thorough_for
from .test_calls import apply_rotary

pytestmark = pytest.mark.filterwarnings("error:fastpe.hf")
HEADS, WIDTH = 3, 8
GAIN = 1


class Norm(nn.Module):
    def __init__(self, *shape, axes=-1, offset=0):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(shape)) if shape else None
        self.axes, self.offset, self.eps = axes, offset, 1e-3

    def forward(self, x):
        wide = x.float()
        x = (wide * torch.rsqrt(wide.square().mean(self.axes, True) + self.eps)).to(x.dtype)
        return x if self.weight is None else GAIN * x * (self.weight + self.offset)


def doing(forward):
    return type("Variant", (Norm,), {"forward": forward})(WIDTH)


class Layer(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.q_norm, self.output_norm = norm, copy.deepcopy(norm)

    def forward(self, x, cos, sin):
        return apply_rotary(self.q_norm(x), cos, sin)


def twins(norm):
    """Return a patched norm, a plain copy of it, and the report's entry."""
    plain = copy.deepcopy(norm)
    (outcome,) = fastpe.hf.patch(Layer(norm)).norms
    return norm, plain, outcome


def test_a_single_head_of_keys_leaves_the_queries_in_their_order():
    """Attention would otherwise copy its result, and keep that copy for the backward pass."""
    model, strides = tiny.model("gemma3_text", num_key_value_heads=1), []
    attention = torch.nn.functional.scaled_dot_product_attention

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            strides.extend([args[0].stride()] if function is attention else [])
            return function(*args, **kwargs or {})

    for change in (fastpe.hf.patch, fastpe.hf.unpatch):
        change(model)
        with Watch():
            model(torch.tensor([[1, 2, 3]]))
    assert len(strides) > 1 and len(set(strides)) == 1


def runs_its_own_code(function, *inputs):
    function(*inputs)  # The first call of each kind probes that code.
    with torch.profiler.profile() as profile:
        function(*inputs)
    return bool({"aten::rsqrt", "aten::rms_norm"} & {each.key for each in profile.key_averages()})


def assert_alike(ours, theirs, x, **close):
    found = []
    for module in (ours, theirs):
        result = module(leaf := x.detach().requires_grad_())
        inputs = leaf, *module.parameters()
        found.append([result, *torch.autograd.grad(result, inputs, x.flip(0).to(result))])
    assert_close(*found, **close)
    assert found[0][0].stride() == found[1][0].stride()


TAKEN = {
    "a weight": (lambda: Norm(WIDTH), RMSNorm(1e-3)),
    "one added": (lambda: Norm(WIDTH, offset=1), RMSNorm(1e-3, 1)),
    "no weight": (Norm, RMSNorm(1e-3)),
    "a weight for each head": (lambda: Norm(HEADS, WIDTH), RMSNorm(1e-3)),
    "across heads": (lambda: Norm(HEADS, WIDTH, axes=(-2, -1)), RMSNorm(1e-3, 0, True)),
    "PyTorch's": (lambda: nn.RMSNorm(WIDTH), RMSNorm(1.19209e-7)),
    "PyTorch's, bare": (lambda: nn.RMSNorm((HEADS, WIDTH), 0.01, False), RMSNorm(0.01, 0, True)),
}


@pytest.mark.parametrize("name", TAKEN)
def test_an_rms_norm_goes_to_the_kernel(name):
    make, expected = TAKEN[name]
    ours, theirs, outcome = twins(make())
    x = 0.05 * torch.randn(2, 5, HEADS, WIDTH)
    assert (outcome.module, outcome.norm) == ("q_norm", expected)
    assert not runs_its_own_code(ours, x) and runs_its_own_code(theirs, x)
    for each in (x, x.transpose(0, 1), x.repeat(1, 1, 1, 2)[..., :WIDTH], x[0], x[0, 0]):
        assert_alike(ours, theirs, each, rtol=1e-5, atol=1e-5)


def _counting(self, x):
    self.offset += 0
    return Norm.forward(self, x)


LEFT = {
    "a layer norm": lambda: nn.LayerNorm(WIDTH, bias=False),
    "a length of 1": lambda: doing(lambda s, x: nn.functional.normalize(x, dim=-1) * s.weight),
    "eps outside the root": lambda: doing(
        lambda s, x: x / (x.square().mean(-1, True).sqrt() + s.eps) * s.weight
    ),
    "a clamp": lambda: doing(lambda s, x: Norm.forward(s, x.clamp(max=1e4))),
    "another axis": lambda: Norm(WIDTH, axes=1),
    "an odd width": lambda: Norm(7),
    "a side effect": lambda: doing(_counting),
    "a pair": lambda: doing(lambda s, x: (Norm.forward(s, x), x)),
    "in place": lambda: doing(lambda s, x: x.copy_(Norm.forward(s, x))),
}


@pytest.mark.parametrize("name", LEFT)
def test_any_other_norm_is_left_alone(name):
    *_, outcome = twins(LEFT[name]())
    assert str(outcome) == "q_norm: left alone, since it is no RMSNorm that the probe knows"


@pytest.mark.parametrize(
    "change",
    [
        lambda norm, _: setattr(norm, "eps", 0.5),
        lambda norm, _: setattr(norm, "axes", 0),
        lambda norm, _: setattr(norm, "weight", None),
        lambda norm, _: norm.weight.data.neg_(),
        lambda _, patch: patch.setitem(globals(), "GAIN", 2),
    ],
)
def test_a_later_change_counts(change, monkeypatch):
    *modules, _ = twins(Norm(WIDTH))
    modules[0](x := torch.randn(2, 5, HEADS, WIDTH))
    for each in modules:
        change(each, monkeypatch)
    assert_alike(*modules, x, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("of_weight", [torch.float32, torch.bfloat16])
@thorough_for(torch.bfloat16)
def test_the_result_has_the_modules_own_dtype(of_weight):
    *modules, _ = twins(Norm(WIDTH).to(of_weight))
    x = torch.randn(2, 5, HEADS, WIDTH).bfloat16()
    with torch.autocast("cpu"), torch.no_grad():
        assert not runs_its_own_code(modules[0], x)
        assert_close(*(each(x) for each in modules), rtol=2**-6, atol=0)


def test_a_hook_sees_the_normed_tensor_and_a_bad_x_gets_the_modules_error():
    (ours, theirs, _), x, seen = twins(Norm(WIDTH)), torch.randn(2, 5, HEADS, WIDTH), []
    ours.register_forward_hook(lambda _, inputs, output: seen.extend((*inputs, output)))
    ours(x)
    assert_close(seen, [x, theirs(x)])
    with pytest.raises(RuntimeError, match="must match the size"):
        ours(x[..., :4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", RMSNorm(1e-6)),
        ("gemma3_text", RMSNorm(1e-6, 1)),
        ("olmo2", RMSNorm(1e-5)),
        ("nanochat", RMSNorm(1e-6)),
    ],
)
def test_the_norms_of_transformers(name, expected):
    report = fastpe.hf.patch(model := tiny.model(name))
    assert [each.norm for each in report.norms] == [expected] * 4
    assert f"self_attn.q_norm and 3 more: replaced by {expected}" in str(report)
    for entry in report.norms:
        norm = model.get_submodule(entry.module)
        width = len(getattr(norm, "weight", range(16)))
        assert not runs_its_own_code(norm, torch.rand(2, 9, width))
    fastpe.hf.unpatch(model)
    assert runs_its_own_code(norm, torch.rand(2, 9, width))
