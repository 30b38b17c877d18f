"""Both ONNX exporters, checked in onnxruntime."""

import io

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import fastpe
import fastpe.nn

from ..support.differentiable import calls, needs_jit
from ..support.models import Everything, Wrapped, from_sizes, of_any_grid, single_modules, token_ids

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
    ),
]
ANY = torch.export.Dim.DYNAMIC


def _runner(content):
    session = onnxruntime.InferenceSession(content)

    def run(*inputs):
        slots = [slot.name for slot in session.get_inputs()]
        feed = {slot: each.numpy() for slot, each in zip(slots, inputs, strict=True)}
        results = [torch.from_numpy(each) for each in session.run(None, feed)]
        return results if len(results) > 1 else results[0]

    return run


def _in_onnxruntime(model, examples, **options):
    model = model.eval() if isinstance(model, torch.nn.Module) else model
    program = torch.onnx.export(model, tuple(examples), dynamo=True, verbose=False, **options)
    return _runner(program.model_proto.SerializeToString())


def _by_the_older_exporter(model, examples, axes=(1,)):
    names, file = [f"input{k}" for k in range(len(examples))], io.BytesIO()
    lengths = {name: {axis: f"size{axis}" for axis in axes} for name in names}
    torch.onnx.export(model, examples, file, dynamo=False, input_names=names, dynamic_axes=lengths)
    return _runner(file.getvalue())


def test_every_operation():
    table = list(calls(dtype=torch.float32).values())
    inputs = [each.clone() for _, given in table for each in given]

    def everything(*flat):
        rest = iter(flat)
        return torch.cat([f(*[next(rest) for _ in given]).flatten() for f, given in table])

    got = _in_onnxruntime(Wrapped(everything), inputs)(*inputs)
    assert_close(got, everything(*inputs), atol=5e-7, rtol=2e-7)


def test_a_dynamic_length_at_far_positions():
    model = Wrapped(lambda x: fastpe.add_positional(x, offset=10**6))
    shapes = {"inputs": ({1: torch.export.Dim("length")},)}
    run, x = (
        _in_onnxruntime(model, [torch.zeros(2, 5, 64)], dynamic_shapes=shapes),
        torch.zeros(2, 999, 64),
    )
    assert abs(run(x).numpy() - fastpe.reference.add_positional(x, offset=10**6)).max() < 4e-8


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_narrow_ids(dtype):
    weight, ids = torch.rand(5, 8), torch.tensor([[4, 0, 1, 1]], dtype=dtype)
    run = _in_onnxruntime(Wrapped(fastpe.embed), [ids, weight])
    assert_close(run(ids, weight), fastpe.embed(ids, weight))


def test_an_exported_program():
    model, length = Everything().eval(), torch.export.Dim("length", min=2, max=300)
    program = torch.export.export(model, (token_ids(5),), dynamic_shapes=({1: length},))
    assert_close(_in_onnxruntime(program, ())(token_ids(9)), model(token_ids(9)))


@pytest.mark.parametrize("extent", [None, 16])
@pytest.mark.parametrize("exporter", ["newer", pytest.param("older", marks=needs_jit)])
def test_a_grid_of_any_size(exporter, extent):
    model, example = Wrapped(lambda x: of_any_grid(x, extent)), (torch.rand(2, 8, 4, 6),)
    if exporter == "older":
        run = _by_the_older_exporter(model, example, axes=(2, 3))
    else:
        run = _in_onnxruntime(model, example, dynamic_shapes={"inputs": ({2: ANY, 3: ANY},)})
    for x in (torch.rand(2, 8, 6, 4), torch.rand(2, 8, 25, 34)):
        assert_close(run(x), of_any_grid(x, extent, "reference"), atol=3e-7, rtol=0)


def test_a_flattened_grid_of_the_inputs_size():
    def function(x):
        return fastpe.add_positional(x.flatten(1, 2), fastpe.Grid(x.shape[1:3], extent=16))

    shapes, x = {"inputs": ({1: ANY, 2: ANY},)}, torch.rand(2, 7, 3, 8)
    run = _in_onnxruntime(Wrapped(function), [torch.rand(2, 4, 6, 8)], dynamic_shapes=shapes)
    assert_close(run(x), function(x), atol=3e-7, rtol=0)


def test_a_scaling_at_the_inputs_length_is_refused_unless_that_stays_short():
    scaling = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 8}
    model = Wrapped(
        lambda x: fastpe.apply_rotary(x, fastpe.Rotary(scaling=scaling).at_length(x.shape[1]))
    )

    def export(longest):
        shapes = {"inputs": ({1: torch.export.Dim("length", max=longest)},)}
        return _in_onnxruntime(model, [torch.rand(2, 5, 4)], dynamic_shapes=shapes)

    assert_close(export(8)(x := torch.rand(2, 7, 4)), model(x))
    with pytest.raises(torch.onnx.OnnxExporterError, match="of a constant"):
        export(9)


def test_an_exported_grid_and_far_positions():
    def function(x):
        return fastpe.add_positional(fastpe.add_positional(x, fastpe.Grid((2, 3))), offset=10**6)

    x = torch.zeros(1, 6, 64)
    got = _in_onnxruntime(torch.export.export(Wrapped(function), (x,)), ())(x)
    assert_close(got, function(x.double()).float(), atol=2e-7, rtol=0)


@needs_jit
@pytest.mark.parametrize("name", [each for each in fastpe.nn.__all__ if each != "convert"])
def test_the_older_exporter_on_every_module(name):
    module, inputs = single_modules()[name]
    run = _by_the_older_exporter(module, inputs(5))
    assert_close(run(*(longer := inputs(9))), module(*longer))


@needs_jit
def test_the_older_exporter_follows_the_length():
    run = _by_the_older_exporter(Wrapped(from_sizes), (torch.rand(2, 5, 16),))
    for x in (torch.rand(2, 5, 16), torch.rand(2, 9, 16)):
        assert_close(run(x), from_sizes(x))
