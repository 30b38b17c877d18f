"""What Inductor may capture in a CUDA graph, as under `torch.compile(mode="reduce-overhead")`.

Most of these trace fake CUDA tensors, which need no card.
"""

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close

import fastpe
import fastpe.nn
from fastpe._call import arguments
from fastpe._portable.operations import problem_of
from fastpe._run import lengths

from ..support.marks import thorough_when
from ..support.release import DYNAMIC, LONGROPE

DYNAMIC, LONGROPE = (fastpe.Rotary(scaling=each) for each in (DYNAMIC, LONGROPE))
#: Functions of x and of positions.
CAPTURED = {
    "add": lambda x, p: fastpe.add_positional(x, positions=p, scale=2.5),
    "symbolic scale": lambda x, p: fastpe.add_positional(x, scale=x.shape[1] ** 0.5),
    "symbolic amplitude": lambda x, p: fastpe.fourier_features(
        x, x.new_ones(3, 8), amplitude=1 / x.shape[1]
    ),
    "array scale": lambda x, p: fastpe.embed(p, x.new_ones(9, 8), scale=p.sum()),
    "dropout": lambda x, p: fastpe.add_positional(x, dropout=0.1),
    "dropout with a seed": lambda x, p: fastpe.add_positional(x, dropout=0.1, seed=5),
    "rotation": lambda x, p: fastpe.apply_rotary_qk(x, x, positions=p),
    "longrope": lambda x, p: fastpe.apply_rotary_qk(x, x, LONGROPE, positions=p),
    "longrope at an offset": lambda x, p: fastpe.apply_rotary(x, LONGROPE, offset=p.max()),
    "dynamic by the shape": lambda x, p: fastpe.apply_rotary_qk(x, x, DYNAMIC, offset=3),
    "dynamic at a length": lambda x, p: fastpe.apply_rotary(x, DYNAMIC.at_length(9), positions=p),
}
UNCAPTURED = {
    "dynamic": lambda x, p: fastpe.apply_rotary_qk(x, x, DYNAMIC, positions=p),
    "dynamic at an offset": lambda x, p: fastpe.apply_rotary(x, DYNAMIC, offset=p.max()),
    "portable longrope": lambda x, p: fastpe.apply_rotary(
        x, LONGROPE, positions=p, backend="portable"
    ),
    "on the cpu": lambda x, p: fastpe.add_positional(x, backend="cpu"),
    "by the reference": lambda x, p: fastpe.apply_rotary_qk(x, x, backend="reference"),
}
CALLS = CAPTURED | UNCAPTURED


def _our_nodes(graph):
    nodes = [node for node in graph.nodes if getattr(node.target, "namespace", "") == "fastpe"]
    assert nodes
    return nodes


def _is_captured(node):
    return torch.Tag.cudagraph_unsafe not in node.target.tags


@pytest.mark.parametrize("name", CALLS)
def test_only_what_reads_on_the_host_is_left_out(name):
    with FakeTensorMode(shape_env=(sizes := ShapeEnv())):
        length = sizes.create_symintnode(sizes.create_symbol(5, ConstantSource("S")), hint=5)
        x = torch.empty(2, length, 8, device="cuda")
        inputs = x, x.new_empty(length, dtype=torch.long)
    for node in _our_nodes(make_fx(CALLS[name], tracing_mode="symbolic")(*inputs).graph):
        assert _is_captured(node) == (name in CAPTURED)
        values = [each.meta["val"] for each in node.all_input_nodes]
        assert all(each.is_cuda for each in values if torch.is_tensor(each))
        if name.startswith("symbolic"):
            assert node.args[16].meta["val"].shape == ()  # `varying_scale`


def test_a_host_tensor_that_a_saved_program_passes_is_left_out():
    def saved(x, scale):
        nothing, text = [None] * 6, fastpe.Sinusoidal()._text
        return torch.ops.fastpe.add(x, *nothing, 0, text, 1.0, -2, None, None, 0, None, None, scale)

    with FakeTensorMode():
        inputs = torch.empty(2, 5, 8, device="cuda"), torch.ones(())
    (node,) = _our_nodes(make_fx(saved, tracing_mode="fake")(*inputs).graph)
    assert not _is_captured(node)


@pytest.mark.slow
def test_the_backward_pass_is_left_out_too():
    graphs, x, positions = [], torch.rand(2, 5, 8, requires_grad=True), torch.arange(5)
    backend = aot_autograd(fw_compiler=lambda module, _: graphs.append(module.graph) or module)
    q, k = torch.compile(CALLS["dynamic"], fullgraph=True, backend=backend)(x, positions)
    assert_close(torch.autograd.grad((q * k).sum(), x)[0], 2 * x)
    assert [_is_captured(node) for graph in graphs for node in _our_nodes(graph)] == [False] * 2


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bfloat16])
def test_longropes_choice_in_pytorchs_operations(dtype):
    x, positions = torch.zeros(2, 3, 8), torch.tensor([0, 200, 1], dtype=dtype)
    request = arguments.rotate(
        LONGROPE, x=x, offset=torch.tensor([-5, 100]), positions=positions, seq_axis=-2
    )
    longer = [bool(lengths.is_longer(problem_of(request), request, n)) for n in (300, 301, 4096)]
    assert longer == [True, False, False]


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("scale", [np.array(0.3), np.array(0.3, "f2"), np.array(-3, "i1")])
@thorough_when(lambda given: given["place"] == "ptx" and given["dtype"] == "float64")
@thorough_when(lambda given: given["place"] == "ptx" and given["scale"].dtype != "f8")
def test_a_scale_that_is_an_array_has_the_bits_of_the_number(place, dtype, scale):
    x = np.random.default_rng(0).uniform(-1, 1, (2, 16, 32)).astype(dtype)
    calls = [
        lambda s: place.call(fastpe.add_positional, x, scale=s),
        lambda s: place.call(fastpe.fourier_features, x[..., :2], x[0, :, :2], amplitude=s),
    ]
    if scale.dtype == dtype:  # These have CUDA kernels of their own.
        turned = x.swapaxes(1, 2).copy().swapaxes(1, 2)
        calls += [
            lambda s: place.call(fastpe.add_positional, x, scale=s, channel_axis=1),
            lambda s: place.call(fastpe.add_positional, turned, scale=s),
        ]
    for call in calls:
        for each in (scale, np.array(2 * scale)):  # recorded, then replayed
            np.testing.assert_array_equal(call(each), call(each.item()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["symbolic scale", "longrope", "dynamic"])
def test_under_reduce_overhead(name):
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name], fullgraph=True, dynamic=True, mode="reduce-overhead")
    x = torch.rand(2, 3, 8, device="cuda")
    for first in range(6):  # The third call is the first replay of the graph.
        positions = torch.arange(first - 2, first + 1, device="cuda")
        assert_close(compiled(x, positions), CALLS[name](x, positions))


@pytest.mark.gpu
def test_dropout_draws_a_new_mask_at_each_replay():
    torch.compiler.reset()
    x, graph = torch.ones(4, 64, 64, device="cuda"), torch.cuda.CUDAGraph()
    CALLS["dropout"](x, None)
    with torch.cuda.graph(graph):
        captured = CALLS["dropout"](x, None)
    compiled = torch.compile(CALLS["dropout"], fullgraph=True, mode="reduce-overhead")
    for replay in (lambda: graph.replay() or captured, lambda: compiled(x, None)):
        masks = torch.stack([replay().flatten() == 0 for _ in range(6)])
        assert len(masks.unique(dim=0)) == 6


@pytest.mark.gpu
def test_a_modules_scale_under_reduce_overhead():
    torch.compiler.reset()
    module, x = fastpe.nn.PositionalEncoding(), torch.rand(2, 3, 8, device="cuda")
    compiled = torch.compile(module, fullgraph=True, dynamic=True, mode="reduce-overhead")
    for module.scale in (2.5, 2.5, 2.5, 3.5, 4.5):
        assert_close(compiled(x), module(x))
