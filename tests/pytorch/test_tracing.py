"""torch.compile, export, jit.trace, the meta device and ONNX."""

import io

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fastpe
import fastpe.nn

from ..support.differentiable import NAMES, calls, leaves
from ..support.processes import run_python

every_call = pytest.mark.parametrize("name", NAMES)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = fastpe.nn.PositionalEmbedding(20, 8, "fairseq", padding_idx=0, scale=2.5)
        self.add = fastpe.nn.PositionalEncoding(scale=0.5)
        self.learned = fastpe.nn.LearnedPositionalEncoding(300, 8)
        self.rotary = fastpe.nn.RotaryEmbedding()
        self.fourier = fastpe.nn.RandomFourierFeatures(8, 6, 0.05)
        self.nerf = fastpe.nn.NerfEncoding(6, 2, convention="nerf-code")

    def forward(self, ids, offset=0):
        mask = ids != 0
        x = self.embed(ids, positions=fastpe.padded_positions(mask), mask=mask, offset=offset)
        x = self.learned(self.add(x, offset=offset), offset=offset)
        x = x + fastpe.encode(ids.shape[1], 8, dtype=x.dtype).to(x.device)
        q, k = self.rotary(x[:, None].expand(-1, 2, -1, -1), x[:, None], offset=offset)
        return fastpe.concat_positional(self.nerf(self.fourier(q + k)), 4, offset=offset)


def _ids(length, device="cpu"):
    return torch.arange(3 * length, device=device).reshape(3, length) % 20


class _Record(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fastpe":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@every_call
def test_opcheck(device, name):
    function, inputs = calls(device)[name]
    with _Record() as record:
        function(*leaves(inputs)).sum().backward()
    assert record.calls
    for operator, args in dict(reversed(record.calls)).items():
        real = operator != torch.ops.fastpe.pullback.default  # only ever the last derivative
        fresh = [
            a.detach().requires_grad_(real and a.is_floating_point()) if torch.is_tensor(a) else a
            for a in args
        ]
        assert set(torch.library.opcheck(operator, tuple(fresh)).values()) == {"SUCCESS"}


@every_call
def test_compile_forward_and_backward(device, name):
    function, inputs = calls(device)[name]

    def both(function):
        result = function(*(given := leaves(inputs)))
        return result, torch.autograd.grad(result, given, result.detach())

    assert_close(both(torch.compile(function, fullgraph=True, backend="aot_eager")), both(function))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_lengths_and_offsets_change_without_recompiling(device, backend):
    model = Everything().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for length, offset in ((5, 2), (9, 7), (40, 100), (7, 3)):
            ids = _ids(length, device)
            assert_close(compiled(ids, offset), model(ids, offset))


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


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacrev, torch.func.jacfwd])
def test_torch_func_inside_compile(transform):
    function, points = transform(lambda p: fastpe.nerf_features(p, 2)), torch.rand(4, 3)
    assert_close(
        torch.compile(function, fullgraph=True, backend="aot_eager")(points), function(points)
    )


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(strict, tmp_path):
    model, length = Everything(), torch.export.Dim("length", min=2, max=300)
    program = torch.export.export(model, (_ids(5),), dynamic_shapes=({1: length},), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    for ids in (_ids(3), _ids(77)):
        assert_close(loaded(ids), model(ids))


@every_call
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace(name):
    function, inputs = calls()[name]
    function(*inputs)  # so that there is a shortcut to be tempted by
    saved = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, tuple(inputs)), saved)
    others = [each + 0.25 for each in inputs]
    assert_close(torch.jit.load(io.BytesIO(saved.getvalue()))(*others), function(*others))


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


def _in_onnxruntime(model, examples, **options):
    import onnxruntime

    program = torch.onnx.export(
        model.eval(), tuple(examples), dynamo=True, verbose=False, **options
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(*inputs):
        feed = {
            slot.name: each.numpy() for slot, each in zip(session.get_inputs(), inputs, strict=True)
        }
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def test_onnx_of_every_operation():
    table = list(calls(dtype=torch.float32).values())
    inputs = [each.clone() for _, given in table for each in given]

    def everything(*flat):
        rest = iter(flat)
        return torch.cat([f(*[next(rest) for _ in given]).flatten() for f, given in table])

    got = _in_onnxruntime(Wrapped(everything), inputs)(*inputs)
    assert_close(got, everything(*inputs), atol=5e-7, rtol=2e-7)


def test_onnx_with_a_dynamic_length_at_far_positions():
    model = Wrapped(lambda x: fastpe.add_positional(x, offset=10**6))
    shapes = {"inputs": ({1: torch.export.Dim("length")},)}
    run, x = (
        _in_onnxruntime(model, [torch.zeros(2, 5, 64)], dynamic_shapes=shapes),
        torch.zeros(2, 999, 64),
    )
    assert abs(run(x).numpy() - fastpe.reference.add_positional(x, offset=10**6)).max() < 4e-8


@pytest.mark.parametrize("order", ["fastpe, torch", "torch, fastpe"])
def test_compile_as_the_first_use_in_either_import_order(order):
    script = f"""
        import {order}
        compiled = torch.compile(fastpe.add_positional, fullgraph=True, backend="aot_eager")
        print(compiled(torch.zeros(1, 2)).tolist())
    """
    assert run_python(script) == "[[0.0, 1.0]]"
