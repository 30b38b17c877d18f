"""What a small call costs in training: its kernel launches, and the Python of its backward pass."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fastpe
from fastpe._call.request import Request
from fastpe_kernels import memo
from fastpe_kernels.cpu import launch
from fastpe_kernels.cuda import launch as cuda

from ..support.marks import thorough_for

IDS, NORM = torch.tensor([[1, 5, 5], [0, 2, 7]]), fastpe.RMSNorm()
X, TABLE, Q, K, WEIGHT = (2, 3, 64), (9, 64), (1, 4, 6, 64), (1, 2, 6, 64), (64,)
#: Each call, the shapes of its inputs, and the kernels of its backward pass: ours, and PyTorch's by
#: name. The forward pass is one of ours, and dropout also draws its seed.
CALLS = {
    "scale": (lambda x: fastpe.add_positional(x, scale=8.0), [X], ["mul"]),
    "dropout": (lambda x: fastpe.add_positional(x, scale=8.0, dropout=0.1), [X], ["ours"]),
    "learned": (fastpe.add_positional, [X, TABLE], ["sum", "constant_pad_nd"]),
    "embed": (
        lambda w: fastpe.embed(IDS, w, scale=8.0, dropout=0.1),
        [TABLE],
        ["ours", "embedding_dense_backward"],
    ),
    "qk": (fastpe.apply_rotary_qk, [Q, K], ["ours"]),
    "norm": (
        lambda q, k, *w: fastpe.apply_rotary_qk(q, k, norm=NORM, norm_weight=w),
        [Q, K, WEIGHT, WEIGHT],
        ["ours", "ours", "zero_", "zero_"],
    ),
    "nerf": (lambda p: fastpe.nerf_features(p, 10), [(8, 3)], ["ours"]),
}
#: Only a seed on the CPU is read by `item`.
_NO_KERNEL = ("empty", "new_empty", "view", "view_as", "reshape", "slice", "detach", "to", "item")


def _inputs(name):
    return [torch.rand(shape, requires_grad=True) for shape in CALLS[name][1]]


def _listed(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.fixture(params=["cpu", pytest.param("ptx", marks=pytest.mark.ptx)])
def ours(request, monkeypatch):
    """A list that gets an item for each launch, which with "ptx" is one of the emulated GPU."""
    launches, on_cpu = [], launch.prepare

    def counted(*arguments):
        launches.append(on_cpu(*arguments))
        return launches[-1]

    if request.param == "ptx":
        emulator = request.getfixturevalue("emulator")
        # The tensors are not in the emulator's memory, so it must run none of the blocks.
        launches, emulator.pick = emulator.launches, lambda blocks: []
        monkeypatch.setattr(launch, "prepare", lambda _, plans, __: cuda.prepare(plans, 0, 0))
    else:
        monkeypatch.setattr(launch, "prepare", counted)
    yield launches
    memo.forget()


@pytest.mark.parametrize("name", CALLS)
@thorough_for("ptx")
def test_no_pass_launches_more_than_it_needs(ours, name):
    def kernels(work):
        memo.forget()  # A replay would not prepare its launch again.
        ours.clear()
        with profile(activities=[ProfilerActivity.CPU]) as profiled:
            result = work()
        events = (each for each in profiled.events() if each.name.startswith("aten::"))
        outer = (e for e in events if not getattr(e.cpu_parent, "name", "").startswith("aten::"))
        names = (each.name.removeprefix("aten::") for each in outer)
        return result, ["ours"] * len(ours) + [each for each in names if each not in _NO_KERNEL]

    (function, _, expected), inputs = CALLS[name], _inputs(name)
    results, forward = kernels(lambda: _listed(function(*inputs)))
    gradients = [torch.ones_like(each) for each in results]
    _, backward = kernels(lambda: torch.autograd.grad(results, inputs, gradients))
    assert forward == ["ours", *["randint"] * (name in ("dropout", "embed"))]
    assert backward == expected


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_training_call_builds_no_request(name, monkeypatch):
    def step():
        torch.manual_seed(0)
        results = _listed(CALLS[name][0](*inputs))
        return torch.autograd.grad(results, inputs, [torch.ones_like(each) for each in results])

    inputs = _inputs(name)
    first = step()
    monkeypatch.setattr(Request, "__new__", None)
    monkeypatch.setattr(Request, "_make", None)
    torch.testing.assert_close(step(), first, rtol=0, atol=0)
