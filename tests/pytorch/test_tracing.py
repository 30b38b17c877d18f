"""torch.compile, export, jit.trace and fx."""

import io
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fastpe
import fastpe.nn

from ..support.differentiable import NAMES, calls, every_call, leaves, needs_jit
from ..support.marks import thorough_for, thorough_unless, thorough_when
from ..support.models import Everything, Wrapped, from_sizes, single_modules, token_ids
from ..support.processes import run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class _Record(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fastpe":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@every_call
@thorough_unless(
    "add-table", "add-dropout", "embed", "encode", "rotate-both", "rotate-norm", "fourier"
)
def test_opcheck(device, name):
    function, inputs = calls(device)[name]
    with _Record() as record:
        function(*leaves(inputs)).sum().backward()
    assert record.calls
    for operator, args in dict(reversed(record.calls)).items():
        real = "pullback" not in operator.name()  # only ever the last derivative
        fresh = [
            a.detach().requires_grad_(real and a.is_floating_point()) if torch.is_tensor(a) else a
            for a in args
        ]
        assert set(torch.library.opcheck(operator, tuple(fresh)).values()) == {"SUCCESS"}


@every_call
@thorough_unless("add-table", "add-dropout", "embed", "rotate-both", "rotate-norm", "fourier")
def test_compile_forward_and_backward(device, name):
    function, inputs = calls(device)[name]

    def both(function):
        result = function(*(given := leaves(inputs)))
        return result, torch.autograd.grad(result, given, result.detach())

    assert_close(both(torch.compile(function, fullgraph=True, backend="aot_eager")), both(function))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@thorough_when(lambda given: given["backend"] == "aot_eager")
def test_lengths_and_offsets_change_without_recompiling(device, backend):
    model = Everything().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for length, offset in ((5, 2), (9, 7), (40, 100), (7, 3)):
            ids = token_ids(length, device)
            assert_close(compiled(ids, offset), model(ids, offset))


@pytest.mark.thorough
def test_encodings_and_out_inside_a_compiled_function():
    def function(x, out):
        x = fastpe.add_positional(
            x, fastpe.Sinusoidal(base=50.0, layout="halves"), positions=[0.1, 2, 4]
        )
        x = fastpe.add_positional(x, fastpe.Grid(x.shape[:2]))
        x = fastpe.fourier_features(x, weights)
        return fastpe.apply_rotary(x, fastpe.Rotary(dim=2), out=out)

    x, out, weights = (
        torch.rand(2, 3, 4),
        torch.empty(2, 3, 4),
        fastpe.gaussian_weights(4, 4, 1, seed=0),
    )
    torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")(x, out)
    assert_close(out, function(x, None))


ON_NUMPY = {
    "count": lambda x: fastpe.encode(x.shape[1], 16),
    "list": lambda x: fastpe.encode([0.5, 2], 16),
    "array": lambda x: fastpe.add_positional(x.numpy(), offset=3),
    "out": lambda x: fastpe.apply_rotary(x.numpy(), out=np.empty(x.shape, np.float32)),
    "embed": lambda x: fastpe.embed([[1, 0]], x[0].numpy()),
    "features": lambda x: fastpe.fourier_features(x.numpy(), np.ones((3, 16))),
    "positions": lambda x: fastpe.padded_positions(x.numpy() > 0.5),
    "packed": lambda x: fastpe.packed_positions([0, 2, 4], x.shape[1]),
}


@pytest.mark.parametrize("name", ON_NUMPY)
@thorough_unless("array", "out")
def test_numpy_calls_inside_compile(name):
    def function(x):
        return torch.from_numpy(ON_NUMPY[name](x)) * 2

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for x in (torch.rand(2, 5, 16), torch.rand(2, 9, 16)):
        assert_close(compiled(x), function(x))


@pytest.mark.parametrize("name", NAMES[::4])
@thorough_unless("add", "rotate-by-channels")
def test_eager_calls_between_a_compiled_functions_graphs(name):
    function, inputs = calls()[name]
    eager = torch.compiler.disable(lambda: function(*inputs), recursive=False)
    assert_close(torch.compile(lambda: eager() * 2, backend="eager")(), function(*inputs) * 2)


@pytest.mark.thorough
def test_encodings_made_in_forward_from_attributes_and_sizes():
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.theta, self.factor = 500.0, 2.0
            scaling = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 4}
            self.rotary = fastpe.Rotary(scaling=scaling)

        def forward(self, x):
            scaling = {"rope_type": "linear", "factor": self.factor}
            x = fastpe.apply_rotary(x, fastpe.Rotary(base=self.theta, scaling=scaling))
            x = fastpe.add_positional(x, fastpe.Sinusoidal(self.theta, amplitude=self.factor))
            return fastpe.apply_rotary(x, self.rotary.at_length(x.shape[1]))

    model = Attention()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (3, *range(5, 17)):  # more than the limit of recompiles
        assert_close(compiled(x := torch.rand(2, length, 18)), model(x))
    model.theta = 7.0
    assert_close(compiled(x), model(x))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.thorough
def test_scales_and_grids_change_without_recompiling(backend):
    def function(x, scale):
        x = fastpe.add_positional(x, fastpe.Grid(x.shape[1:3]), scale=scale)
        return fastpe.fourier_features(x, weights, amplitude=scale)

    weights = torch.rand(3, 8)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for k in range(12):  # more than the limit of recompiles, which fullgraph makes an error
        x = torch.rand(2, 9 + k, 30 - k, 8, requires_grad=True)
        got, expected = compiled(x, 0.3 + k), function(x, 0.3 + k)
        assert_close(got, expected)
        assert_close(torch.autograd.grad(got.sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacrev, torch.func.jacfwd])
@thorough_for(torch.func.jacrev)
def test_torch_func_inside_compile(transform):
    function, points = transform(lambda p: fastpe.nerf_features(p, 2)), torch.rand(4, 3)
    assert_close(
        torch.compile(function, fullgraph=True, backend="aot_eager")(points), function(points)
    )


@pytest.mark.parametrize("strict", [False, True])
@thorough_for(True)
def test_export_with_a_dynamic_length(strict, tmp_path):
    model, length = Everything(), torch.export.Dim("length", min=2, max=300)
    program = torch.export.export(
        model, (token_ids(5),), dynamic_shapes=({1: length},), strict=strict
    )
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    for ids in (token_ids(3), token_ids(77)):
        assert_close(loaded(ids), model(ids))


@needs_jit
@every_call
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace(name):
    function, inputs = calls()[name]
    function(*inputs)  # so that there is a shortcut to be tempted by
    saved = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, tuple(inputs)), saved)
    others = [each + 0.25 for each in inputs]
    assert_close(torch.jit.load(io.BytesIO(saved.getvalue()))(*others), function(*others))


@needs_jit
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace_follows_the_length():
    traced = torch.jit.trace(from_sizes, torch.rand(2, 5, 16))
    for x in (torch.rand(2, 5, 16), torch.rand(3, 9, 16)):
        assert_close(traced(x), from_sizes(x))


@needs_jit
def test_jit_trace_still_takes_a_0d_tensor_for_one_position():
    traced = torch.jit.trace(lambda t: fastpe.encode(t + 1, 4), torch.tensor(5))
    assert_close(traced(torch.tensor(7)), fastpe.encode(torch.tensor([8]), 4)[0])


@every_call
def test_fx_of_every_call(name):
    function, inputs = calls()[name]
    count = len(inputs)
    traced = torch.fx.symbolic_trace(lambda given: function(*[given[k] for k in range(count)]))
    others = [each + 0.25 for each in inputs]
    assert_close(traced(others), function(*others))


@pytest.mark.parametrize("name", [each for each in fastpe.nn.__all__ if each != "convert"])
def test_fx_of_every_module(name):
    module, inputs = single_modules()[name]
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module)))
    assert_close(traced(*(given := inputs(7))), module(*given))


@pytest.mark.parametrize("align", ["start", "end"])
def test_fx_of_a_rotation_whose_norm_weights_are_an_input(align):
    module = fastpe.nn.RotaryEmbedding(norm=fastpe.RMSNorm(), align=align)
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module)))
    q, k = torch.rand(2, 1, 2, 3, 8)
    for weights in (None, tuple(torch.rand(2, 8))):
        assert_close(traced(q, k, norm_weight=weights), module(q, k, norm_weight=weights))


def test_fx_of_sizes_and_of_a_whole_model():
    x = torch.rand(2, 5, 16)
    assert_close(torch.fx.symbolic_trace(from_sizes)(x), from_sizes(x))
    model = Everything()
    assert_close(torch.fx.symbolic_trace(model)(token_ids(6), 3), model(token_ids(6), 3))


class Waves(fastpe.Sinusoidal):
    pass


class Turns(fastpe.Rotary):
    pass


@pytest.mark.parametrize(
    "how", ["export", "compile", "fx", "meta", pytest.param("jit", marks=needs_jit)]
)
def test_subclasses_of_the_encodings(how):
    def model(waves, turns):
        return Wrapped(lambda x: fastpe.apply_rotary(fastpe.add_positional(x, waves), turns))

    x, mine = torch.rand(2, 3, 4), model(Waves(50.0), Turns(7.0))
    if how == "meta":
        assert mine(x.to("meta")).shape == x.shape
        return
    traced = {
        "export": lambda: torch.export.export(mine, (x,)).module(),
        "compile": lambda: torch.compile(mine, fullgraph=True, backend="aot_eager"),
        "fx": lambda: torch.fx.symbolic_trace(mine.function),
        "jit": lambda: torch.jit.trace(mine, x),
    }[how]()
    assert_close(traced(x), model(fastpe.Sinusoidal(50.0), fastpe.Rotary(7.0))(x))


@pytest.mark.parametrize("order", ["fastpe, torch", "torch, fastpe"])
@pytest.mark.thorough
def test_compile_as_the_first_use_in_either_import_order(order):
    script = f"""
        import {order}
        compiled = torch.compile(fastpe.add_positional, fullgraph=True, backend="aot_eager")
        print(compiled(torch.zeros(1, 2)).tolist())
    """
    assert run_python(script) == "[[0.0, 1.0]]"


def test_a_scale_that_is_a_tensor_under_dynamic_shapes():
    def function(x, scale):
        return fastpe.fourier_features(fastpe.add_positional(x, scale=scale), x[0], amplitude=scale)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    x, scale = torch.rand(2, 3, 4), torch.tensor(0.3)
    assert_close(compiled(x, scale), function(x, 0.3))
