"""Both ONNX exporters, checked in onnxruntime."""

import gc
import io

import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import fastpe
import fastpe.nn
from fastpe import Grid, Rotary
from fastpe._torch.onnx import _constants

from ..support.differentiable import NAMES, USUAL, YARN, calls, exact, needs_jit
from ..support.marks import thorough_for
from ..support.models import Everything, Wrapped, from_sizes, of_any_grid, single_modules, token_ids

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
    ),
]
Dim, ANY = torch.export.Dim, torch.export.Dim.DYNAMIC
thorough = pytest.mark.thorough
NEWER_WAYS = ["module", pytest.param("program", marks=thorough)]
WAYS = [*NEWER_WAYS, pytest.param("older", marks=needs_jit)]


def _runner(content):
    session = onnxruntime.InferenceSession(content)

    def run(*inputs):
        slots = [slot.name for slot in session.get_inputs()]
        feed = {slot: each.numpy() for slot, each in zip(slots, inputs, strict=True)}
        results = [torch.from_numpy(each) for each in session.run(None, feed)]
        return results if len(results) > 1 else results[0]

    return run


def _file(model, examples, **options):
    model = model.eval() if isinstance(model, torch.nn.Module) else model
    program = torch.onnx.export(model, tuple(examples), dynamo=True, verbose=False, **options)
    return program.model_proto.SerializeToString()


def _in_onnxruntime(model, examples, **options):
    return _runner(_file(model, examples, **options))


def _older_file(model, examples, axes=(1,)):
    names, file = [f"input{k}" for k in range(len(examples))], io.BytesIO()
    lengths = {name: {axis: f"size{axis}" for axis in axes} for name in names}
    torch.onnx.export(model, examples, file, dynamo=False, input_names=names, dynamic_axes=lengths)
    return file.getvalue()


def _by_the_older_exporter(model, examples, axes=(1,)):
    return _runner(_older_file(model, examples, axes))


def _file_by(way, function, examples, *sizes, **options):
    """Export in one of `WAYS`. `sizes` has the dynamic axes of each input, if there are any."""
    model, shapes = Wrapped(function), {"inputs": sizes} if sizes else None
    if way == "older":
        return _older_file(model, tuple(examples), sizes[0] if sizes else ())
    if way == "program":
        return _file(torch.export.export(model, tuple(examples), dynamic_shapes=shapes), ())
    return _file(model, examples, dynamic_shapes=shapes, **options)


@pytest.fixture
def loaded(tmp_path):
    """A function from a file to what onnxruntime keeps of it: its operators and its tables."""

    def load(content):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
        onnxruntime.InferenceSession(content, options)
        graph = onnx.load(options.optimized_model_filepath).graph
        tables = [each.dims for each in graph.initializer if each.data_type == each.FLOAT]
        return [each.op_type for each in graph.node], [each for each in tables if len(each) > 1]

    return load


def _assert_exact(got, function, *inputs, atol=4e-8):
    """Compare with float64 results of the kernels, which are good to 2e-15."""
    wide = function(*(each.double() if each.is_floating_point() else each for each in inputs))
    assert_close(got, wide, atol=atol, rtol=0, check_dtype=False)


@pytest.mark.parametrize(
    "names", [USUAL, pytest.param(NAMES, marks=thorough)], ids=["usual", "with variations"]
)
def test_every_operation(names):
    table = {n: calls(dtype=torch.float32)[n] for n in names if "dropout" not in n}
    inputs = [each.clone() for _, given in table.values() for each in given]

    def everything(*flat):
        rest = iter(flat)
        results = [f(*[next(rest) for _ in given]) for f, given in table.values()]
        return torch.cat([each.flatten() for each in results])

    got = _in_onnxruntime(Wrapped(everything), inputs)(*inputs)
    expected = torch.cat([exact(name, given).flatten() for name, (_, given) in table.items()])
    assert_close(got, expected.float(), atol=5e-7, rtol=2e-7)


@pytest.mark.thorough
def test_a_dynamic_length_at_far_positions():
    model = Wrapped(lambda x: fastpe.add_positional(x, offset=10**6))
    shapes = {"inputs": ({1: Dim("length")},)}
    run, x = (
        _in_onnxruntime(model, [torch.zeros(2, 5, 64)], dynamic_shapes=shapes),
        torch.zeros(2, 999, 64),
    )
    assert abs(run(x).numpy() - fastpe.reference.add_positional(x, offset=10**6)).max() < 4e-8


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
@thorough_for(torch.int32)
def test_narrow_ids(dtype):
    weight, ids = torch.rand(5, 8), torch.tensor([[4, 0, 1, 1]], dtype=dtype)
    run = _in_onnxruntime(Wrapped(fastpe.embed), [ids, weight])
    assert_close(run(ids, weight), fastpe.embed(ids, weight))


def test_an_exported_program():
    model, length = Everything().eval(), Dim("length", min=2, max=300)
    program = torch.export.export(model, (token_ids(5),), dynamic_shapes=({1: length},))
    assert_close(_in_onnxruntime(program, ())(token_ids(9)), model(token_ids(9)))


@pytest.mark.parametrize("extent", [None, 16])
@pytest.mark.parametrize("exporter", ["newer", pytest.param("older", marks=needs_jit)])
@thorough_for("newer")
def test_a_grid_of_any_size(exporter, extent):
    model, example = Wrapped(lambda x: of_any_grid(x, extent)), (torch.rand(2, 8, 4, 6),)
    if exporter == "older":
        run = _by_the_older_exporter(model, example, axes=(2, 3))
    else:
        run = _in_onnxruntime(model, example, dynamic_shapes={"inputs": ({2: ANY, 3: ANY},)})
    for x in (torch.rand(2, 8, 6, 4), torch.rand(2, 8, 25, 34)):
        assert_close(run(x), of_any_grid(x, extent, "reference"), atol=3e-7, rtol=0)


@pytest.mark.thorough
def test_a_flattened_grid_of_the_inputs_size():
    def function(x):
        return fastpe.add_positional(x.flatten(1, 2), Grid(x.shape[1:3], extent=16))

    shapes, x = {"inputs": ({1: ANY, 2: ANY},)}, torch.rand(2, 7, 3, 8)
    run = _in_onnxruntime(Wrapped(function), [torch.rand(2, 4, 6, 8)], dynamic_shapes=shapes)
    assert_close(run(x), function(x), atol=3e-7, rtol=0)


@pytest.mark.thorough
def test_a_scaling_at_the_inputs_length_is_refused_unless_that_stays_short():
    scaling = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 8}
    model = Wrapped(lambda x: fastpe.apply_rotary(x, Rotary(scaling=scaling).at_length(x.shape[1])))

    def export(longest):
        shapes = {"inputs": ({1: Dim("length", max=longest)},)}
        return _in_onnxruntime(model, [torch.rand(2, 5, 4)], dynamic_shapes=shapes)

    assert_close(export(8)(x := torch.rand(2, 7, 4)), model(x))
    with pytest.raises(torch.onnx.OnnxExporterError, match="of a constant"):
        export(9)


@pytest.mark.thorough
def test_an_exported_grid_and_far_positions():
    def function(x):
        return fastpe.add_positional(fastpe.add_positional(x, Grid((2, 3))), offset=10**6)

    x = torch.zeros(1, 6, 64)
    got = _in_onnxruntime(torch.export.export(Wrapped(function), (x,)), ())(x)
    assert_close(got, function(x.double()).float(), atol=2e-7, rtol=0)


@needs_jit
@pytest.mark.parametrize("name", [each for each in fastpe.nn.__all__ if each != "convert"])
def test_the_older_exporter_on_every_module(name):
    module, inputs = single_modules()[name]
    run = _by_the_older_exporter(module, inputs(5))
    assert_close(run(*(longer := inputs(9))), module(*longer))


@pytest.mark.parametrize("way", WAYS)
def test_a_hash_grid_wraps_its_indices_as_the_kernels_do(way):
    grid = fastpe.HashGrid(levels=4, table_size=1000, base_resolution=4, growth=4)
    params = torch.rand(grid.size)

    def function(points):
        return fastpe.hash_features(points, params, grid)

    # With so few bits, a place is exact whether or not its product is rounded first.
    points = torch.randint(-300, 600, (50, 3)) / 256
    points[:4, 0] = torch.tensor([torch.nan, torch.inf, 2.0**40, -(2.0**40)])
    run = _runner(_file_by(way, function, [torch.rand(5, 3)], {0: ANY}))
    assert_close(run(points), function(points), rtol=0, atol=5e-7, equal_nan=True)


@needs_jit
def test_the_older_exporter_follows_the_length():
    run = _by_the_older_exporter(Wrapped(from_sizes), (torch.rand(2, 5, 16),))
    for x in (torch.rand(2, 5, 16), torch.rand(2, 9, 16)):
        assert_close(run(x), from_sizes(x))


def _grid(x):
    return fastpe.add_positional(x, Grid((None, None)), channel_axis=1)


def _flat_grid(x):
    grid = Grid(x.shape[2:], "marian", order=(1, 0), prefix=1)
    return fastpe.add_positional(torch.cat([x[..., 0, :1], x.flatten(2)], -1).mT, grid)


def _embed(x):
    return fastpe.embed(x[..., 0].long(), x.new_zeros(3, 10), "fairseq")


def _rotation(**fields):
    return lambda x: torch.cat(fastpe.apply_rotary_qk(x + 1, x[:1] - 1, Rotary(**fields)))


#: Each of these takes zeros of shape (2, 6, length, 12), and may be off by that much.
TABLES = {
    "add": (lambda x: fastpe.add_positional(x, offset=10**6), 4e-8),
    "rotary": (_rotation(scaling=YARN), 3e-7),
    "concat": (lambda x: fastpe.concat_positional(x, 7, "whisper", offset=-3), 4e-8),
    "embed": (_embed, 4e-8),
    "grid": (_grid, 4e-8),
    "flat-grid": (_flat_grid, 4e-8),
    "partial": (_rotation(dim=4, first=2), 3e-7),
    "interleaved": (_rotation(layout="interleaved"), 3e-7),
}


@pytest.mark.parametrize("way", NEWER_WAYS)
@pytest.mark.parametrize(
    "name", [*list(TABLES)[:2], *(pytest.param(name, marks=thorough) for name in list(TABLES)[2:])]
)
@thorough_for("rotary")
def test_a_declared_maximum_leaves_a_table_and_no_sine(name, way, loaded):
    (function, atol), sizes = TABLES[name], {2: Dim("length", max=700)}
    content = _file_by(way, function, [torch.zeros(2, 6, 5, 12)], sizes)
    assert "Sin" not in loaded(content)[0]
    run = _runner(content)
    for x in (torch.zeros(2, 6, length, 12) for length in (1, 33, 700)):
        _assert_exact(run(x), function, x, atol=atol)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(torch.zeros(2, 6, 701, 12))


@pytest.mark.parametrize("way", WAYS)
@thorough_for("module")
def test_a_fixed_length_leaves_no_sine(way, loaded):
    def function(x):
        x = x + fastpe.encode(x.shape[2], 12, dtype=x.dtype)
        return _grid(fastpe.apply_rotary(x))

    content = _file_by(way, function, [x := torch.zeros(2, 6, 300, 12)])
    assert "Sin" not in loaded(content)[0]
    _assert_exact(_runner(content)(x), function, x, atol=3e-7)


@pytest.mark.parametrize(
    ("way", "width", "sizes", "options"),
    [
        ("module", 64, (), {}),
        ("program", 1100, [{1: Dim("length", max=200)}], {}),
        pytest.param("older", 64, [{1: ANY}], {}, marks=needs_jit),
        pytest.param("module", 64, [{1: ANY}], {}, marks=thorough),
        pytest.param("module", 1100, [{1: Dim("n", max=200)}], {"optimize": False}, marks=thorough),
    ],
)
@thorough_for("program")
def test_layers_share_one_table(way, width, sizes, options, loaded):
    def layers(x):
        for _ in range(3):
            x = fastpe.add_positional(x).relu()
        return x

    content = _file_by(way, layers, [x := torch.zeros(1, 100, width)], *sizes, **options)
    ((*_, rows, _),) = loaded(content)[1]
    # The older exporter stores the table itself, and the newer one its formula.
    assert len(content) < 100_000 + 4 * rows * width * (way == "older")
    _assert_exact(_runner(content)(x), layers, x, atol=4e-7)
    gc.collect()
    assert not _constants


@pytest.mark.parametrize("way", WAYS)
@thorough_for("module")
def test_a_length_with_no_maximum_may_outgrow_the_table(way, loaded):
    content = _file_by(way, fastpe.add_positional, [torch.zeros(1, 5, 200)], {1: ANY})
    ((rows, _),), run = loaded(content)[1], _runner(content)
    for x in (torch.zeros(1, length, 200) for length in (0, 1, rows, rows + 1, rows + 50)):
        _assert_exact(run(x), fastpe.add_positional, x)


@pytest.mark.parametrize("way", NEWER_WAYS)
@pytest.mark.thorough
def test_a_symbolic_offset_is_right_on_both_sides_of_the_table(way, loaded):
    def function(x, cache):
        return fastpe.add_positional(x, offset=cache.shape[0] - 4)

    sizes = {1: Dim("length", max=20)}, {0: Dim("cached", max=12000)}
    content = _file_by(way, function, [torch.zeros(1, 5, 200), torch.zeros(9)], *sizes)
    assert loaded(content)[1] == [[12016, 200]]
    run = _runner(content)
    for length, cached in ((2, 1), (9, 1), (1, 4), (20, 12000), (21, 12000), (1, 10**6)):
        inputs = torch.zeros(1, length, 200), torch.zeros(cached)
        _assert_exact(run(*inputs), function, *inputs)


@pytest.mark.parametrize("way", [pytest.param("module", marks=thorough), *WAYS[1:]])
def test_positions_that_are_an_input_may_be_anywhere(way):
    def function(x, positions):
        return fastpe.add_positional(x, "fairseq", positions=positions, mask=positions != 7)

    x, near = torch.zeros(2, 4, 64), torch.tensor([[5, 0, 7, 16383], [3, 2, 1, 0]])
    run = _runner(_file_by(way, function, [x, near], {1: ANY}, {1: ANY}))
    for positions in (near, near + 1, near - 1, near * 61, near - 10**6):
        _assert_exact(run(x, positions), function, x, positions)


@pytest.mark.parametrize(("inputs", "kinds"), [(3, 2), pytest.param(20, 6, marks=thorough)])
@pytest.mark.thorough
def test_features_of_far_points_keep_their_bound(inputs, kinds):
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(2000, inputs, generator=generator) * 100
    weights = torch.randn(16, inputs, generator=generator) * 10

    fourier, nerf = fastpe.fourier_features, fastpe.nerf_features
    features = [
        lambda x: fourier(x, weights),
        lambda x: nerf(x, 10),
        lambda x: fourier(x, weights, layout="interleaved", cos_first=False, phase=0.3),
        lambda x: fourier(x, weights, dim=31, phase=weights[:, 0]),
        lambda x: nerf(x, 10, convention="nerf-code"),
        lambda x: nerf(x, 10, convention="shap-e"),
    ]

    def function(x):
        return torch.cat([each(x) for each in features[:kinds]], -1)

    run = _runner(_file_by("module", function, [points]))
    _assert_exact(run(points), function, points, atol=3e-7)


def test_dropout_is_refused_from_a_function_and_is_onnxs_own_from_a_module():
    x, module = torch.ones(2, 5, 8), fastpe.nn.PositionalEncoding(dropout=0.5, fused_dropout=True)
    with pytest.raises(torch.onnx.OnnxExporterError, match="fused dropout cannot be exported"):
        _file(Wrapped(lambda x: fastpe.add_positional(x, dropout=0.5)), [x])
    with pytest.warns(UserWarning, match="training mode"):
        program = torch.onnx.export(module, (x,), dynamo=True, verbose=False, optimize=False)
    assert "Dropout" in {node.op_type for node in program.model_proto.graph.node}
