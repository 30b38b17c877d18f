"""Both ONNX exporters, checked in onnxruntime."""

import io

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import fastpe
import fastpe.nn

from ..support.differentiable import calls, needs_jit
from ..support.models import Everything, Wrapped, from_sizes, single_modules, token_ids

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
    ),
]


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


def _by_the_older_exporter(model, examples):
    names, file = [f"input{k}" for k in range(len(examples))], io.BytesIO()
    lengths = {name: {1: "length"} for name in names}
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


def test_an_exported_program():
    model, length = Everything().eval(), torch.export.Dim("length", min=2, max=300)
    program = torch.export.export(model, (token_ids(5),), dynamic_shapes=({1: length},))
    assert_close(_in_onnxruntime(program, ())(token_ids(9)), model(token_ids(9)))


def test_an_exported_grid_and_far_positions():
    def function(x):
        return fastpe.add_positional(fastpe.add_positional(x, fastpe.Grid((2, 3))), offset=10**6)

    x = torch.zeros(1, 6, 64)
    got = _in_onnxruntime(torch.export.export(Wrapped(function), (x,)), ())(x)
    assert_close(got, function(x.double()).float(), atol=2e-7, rtol=0)


@needs_jit
@pytest.mark.parametrize("name", fastpe.nn.__all__)
def test_the_older_exporter_on_every_module(name):
    module, inputs = single_modules()[name]
    run = _by_the_older_exporter(module, inputs(5))
    assert_close(run(*(longer := inputs(9))), module(*longer))


@needs_jit
def test_the_older_exporter_follows_the_length():
    run = _by_the_older_exporter(Wrapped(from_sizes), (torch.rand(2, 5, 16),))
    for x in (torch.rand(2, 5, 16), torch.rand(2, 9, 16)):
        assert_close(run(x), from_sizes(x))
