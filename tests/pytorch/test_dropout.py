"""Fused dropout with PyTorch's generator, and under all that replays or transforms a call."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastpe
import fastpe.nn

from ..support.differentiable import needs_jit
from ..support.marks import thorough_unless
from ..support.models import Wrapped


def drop(x):
    return fastpe.add_positional(x, scale=3, dropout=0.5)


def _fives(*shape, device="cpu"):
    """No encoding cancels these, so a zero in the result has been dropped."""
    return torch.full(shape or (2, 16, 32), 5.0, device=device, requires_grad=True)


def _mask_of_both_passes(function, x):
    result = function(x)
    x.grad = None
    result.sum().backward()
    assert torch.equal(x.grad, 6.0 * (result != 0))
    assert 0.4 < (result != 0).float().mean() < 0.6
    return result != 0


WAYS = {
    "eager": lambda x: drop,
    "reentrant checkpoint": lambda x: lambda x: checkpoint(drop, x, use_reentrant=True),
    "checkpoint": lambda x: lambda x: checkpoint(drop, x, use_reentrant=False),
    "autocast": lambda x: torch.autocast(x.device.type, torch.bfloat16)(drop),
    "inductor": lambda x: torch.compile(drop, fullgraph=True),
    "compiled checkpoint": lambda x: torch.compile(
        lambda x: checkpoint(drop, x, use_reentrant=False),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    ),
    "export": lambda x: torch.export.export(Wrapped(drop), (x,)).module(),
    "strict export": lambda x: torch.export.export(Wrapped(drop), (x,), strict=True).module(),
    "fx": lambda x: torch.fx.symbolic_trace(drop),
    "jit": lambda x: torch.jit.trace(drop, x, check_trace=False),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "way", [pytest.param(each, marks=[needs_jit] * (each == "jit")) for each in WAYS]
)
def test_masks_are_fresh_follow_the_seed_and_serve_backward(device, way):
    torch.compiler.reset()
    function, runs = WAYS[way](x := _fives(device=device)), []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(torch.stack([_mask_of_both_passes(function, x) for _ in range(3)]))
    assert torch.equal(*runs)
    assert len(runs[0].unique(dim=0)) == 3


def test_the_seed_is_one_draw_and_no_dropout_draws_nothing():
    x = _fives()
    torch.manual_seed(0)
    seeds = [torch.randint(2**63 - 1, ()) for _ in range(2)]
    torch.manual_seed(0)
    for seed in seeds:
        fastpe.add_positional(x, dropout=0.0), fastpe.add_positional(x, dropout=0.5, seed=1)
        assert torch.equal(drop(x), fastpe.add_positional(x, scale=3, dropout=0.5, seed=seed))


def test_an_int_seed_changes_without_recompiling():
    def function(x, seed):
        return fastpe.add_positional(x, dropout=0.25, seed=seed)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed in (5, 6, 2**40):
            assert torch.equal(compiled(x := _fives(2, 3 + seed % 7, 32), seed), function(x, seed))


def test_vmaps_randomness(device):
    x = _fives(3, 16, 32, device=device)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(drop)(x)
    for randomness, count in (("same", 1), ("different", 3)):
        masks = _mask_of_both_passes(torch.vmap(drop, randomness=randomness), x)
        assert len(masks.unique(dim=0)) == count


def test_backward_keeps_only_the_seed_and_the_ids():
    table, ids, sizes = _fives(16, 32), torch.randint(16, (2, 16)), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        fastpe.add_positional(_fives(), table, scale=2, dropout=0.1)
        fastpe.embed(ids, table, dropout=0.1)
    assert sizes == [8, ids.nbytes, 8]


@pytest.mark.parametrize("channel_axis", [-1, 0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@thorough_unless(torch.float32, -1)
def test_a_permuted_gradient_gets_the_forward_mask(device, channel_axis, dtype):
    x = _fives(6, 8, 5, 7, device=device).to(dtype)
    result = fastpe.add_positional(x, channel_axis=channel_axis, dropout=0.5)
    for order in ((0, 1, 2, 3), (2, 1, 0, 3), (3, 2, 1, 0)):
        gradient = torch.rand_like(x).permute(order).contiguous().permute(order)
        (got,) = torch.autograd.grad(result, x, gradient, retain_graph=True)
        assert_close(got, 2 * gradient * (result != 0), rtol=0, atol=0)
