"""An ONNX file fails wherever the eager call refuses, and an export that cannot work says why."""

import pytest
import torch
from torch.testing import assert_close

import fastpe
from fastpe import Grid, Rotary

from ..support.marks import thorough_for, thorough_unless
from ..support.processes import run_python
from .test_onnx import ANY, WAYS, Dim, _file_by, _runner, pytestmark  # noqa: F401

TABLE = torch.linspace(-1, 1, 48).reshape(6, 8)


def _x(*shape):
    return torch.linspace(-1, 1, torch.Size(shape).numel()).reshape(shape)


def _at(*rows):
    return torch.tensor(rows)


def _both(**how):
    return lambda q, k: torch.cat(fastpe.apply_rotary_qk(q, k, **how), 1)


#: Each has a function, the dynamic axes of its inputs, good inputs, and inputs that it refuses.
CALLS = {
    "ids": (
        lambda ids: fastpe.embed(ids, TABLE),
        [1],
        [_at([0, 5, 2])],
        [[_at([0, -1, 2])], [_at([6, 1])]],
    ),
    "positions in a table": (
        lambda x, at: fastpe.add_positional(x, TABLE, positions=at),
        [1],
        [_x(1, 3, 8), _at([5, 0, 1])],
        [[_x(1, 3, 8), _at([5, -1, 1])], [_x(1, 3, 8), _at([2])], [_x(1, 1, 8), _at([1, 2])]],
    ),
    "a mask": (
        lambda x, mask: fastpe.add_positional(x, mask=mask),
        [0, 1],
        [_x(2, 3, 8), _at([1, 0, 1], [1, 1, 0])],
        [[_x(2, 3, 8), _at([1], [0])], [_x(1, 2, 8), _at([1, 0], [1, 1])]],
    ),
    "offsets": (
        lambda x, offset: fastpe.add_positional(x, offset=offset),
        [0],
        [_x(2, 3, 8), _at(4, -9)],
        [[_x(2, 3, 8), _at(4, 2**41)], [_x(1, 3, 8), _at(4, 5)]],
    ),
    "rows of cos": (
        lambda x, offset: fastpe.apply_rotary(x, cos=TABLE, sin=TABLE + 1, offset=offset),
        [0],
        [_x(2, 3, 8), _at(0, 3)],
        [[_x(2, 3, 8), _at(-1, 0)], [_x(2, 3, 8), _at(0, 4)]],
    ),
    "a scale": (
        lambda x, scale: fastpe.add_positional(x, scale=scale[0]),
        [],
        [_x(2, 3, 8), _at(2.0)],
        [[_x(2, 3, 8), _at(torch.inf)]],
    ),
    "equal lengths": (_both(), [1], [_x(2, 3, 8), _x(2, 3, 8)], [[_x(2, 1, 8), _x(2, 5, 8)]]),
}


def _assert_refused(run, function, inputs):
    with pytest.raises((ValueError, IndexError)):
        function(*inputs)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(*inputs)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CALLS)
@thorough_unless("older", "ids", "positions in a table")
def test_a_file_fails_where_the_call_refuses(name, way):
    function, axes, good, refused = CALLS[name]
    sizes = [dict.fromkeys(axes, ANY)] * len(good) if axes else []
    run = _runner(_file_by(way, function, good, *sizes))
    assert_close(run(*good), function(*good))
    for inputs in refused:
        _assert_refused(run, function, inputs)


@pytest.mark.parametrize("way", ["module", "program", WAYS[-1]])
@thorough_for("module")
def test_queries_at_the_end_follow_both_lengths(way):
    function = _both(align="end")
    run = _runner(_file_by(way, function, [_x(2, 2, 8), _x(2, 5, 8)], {1: ANY}, {1: ANY}))
    for inputs in ([_x(2, 1, 8), _x(2, 9, 8)], [_x(2, 4, 8), _x(2, 4, 8)]):
        assert_close(run(*inputs), function(*inputs))
    _assert_refused(run, function, [_x(2, 5, 8), _x(2, 2, 8)])


@pytest.mark.parametrize("way", WAYS[-1:])
@pytest.mark.parametrize(
    ("function", "axes", "example", "other"),
    [
        (fastpe.add_positional, [2], (2, 3, 8), (2, 3, 1)),
        (fastpe.apply_rotary, [2], (2, 3, 8), (2, 3, 16)),
        (lambda x: fastpe.add_positional(x, Grid((2, 3))), [1, 2], (1, 2, 3, 8), (1, 3, 2, 8)),
        (lambda x: fastpe.nerf_features(x, 2), [0, 1], (4, 1), (4, 2)),
        (lambda x: fastpe.encode(x, 4), [0], (3,), None),
    ],
)
def test_the_older_exporter_lets_no_fixed_size_vary(way, function, axes, example, other):
    run = _runner(_file_by(way, function, [_x(*example)], dict.fromkeys(axes)))
    assert_close(run(_x(*example)), function(_x(*example)))
    if other:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(_x(*other))


def test_a_scaling_that_was_fixed_by_a_declared_maximum():
    rotary = Rotary(scaling={"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 8})

    def function(x, at):
        return fastpe.apply_rotary(x, rotary.at_length(x.shape[1]), positions=at)

    length, good = Dim("length", max=8), [_x(2, 5, 8), torch.arange(5)]
    run = _runner(_file_by("module", function, good, {1: length}, {0: length}))
    assert_close(run(*good), function(*good))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(_x(2, 9, 8), torch.arange(9))


def test_an_export_of_too_many_tokens_for_a_table():
    with pytest.raises(torch.onnx.OnnxExporterError, match="position 6 is outside the learned"):
        _file_by("module", lambda x: fastpe.add_positional(x, TABLE), [_x(1, 7, 8)])


@pytest.mark.parametrize("way", WAYS)
def test_packed_positions(way):
    def function(ends):
        return fastpe.packed_positions(ends, 6)

    run = _runner(_file_by(way, function, [_at(0, 2, 5)], {0: ANY}))
    assert run(_at(0, 3, 3, 4, 6)).tolist() == [0, 1, 2, 0, 0, 1]
    for ends in (_at(1, 2, 5), _at(0, 4, 2), _at(0, 7)):
        _assert_refused(run, function, [ends])


def _in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda x: fastpe.add_positional(x), torch.sin, (x,))


@pytest.mark.parametrize(
    ("way", "function", "words"),
    [
        ("module", _in_a_branch, "from inside torch.cond"),
        ("program", _in_a_branch, "from inside torch.cond"),
        ("module", torch.vmap(fastpe.add_positional), "from inside vmap"),
        ("module", lambda x: fastpe.packed_positions(x[0, 0].long()), "pass total"),
    ],
)
@thorough_for("program", "pass total")
def test_an_export_that_cannot_work(way, function, words):
    with pytest.raises(torch.onnx.OnnxExporterError, match=words):
        _file_by(way, function, [_x(2, 3, 8)])
    torch.rand(1)  # This raises if the failure has left PyTorch inside vmap.


@pytest.mark.thorough
def test_an_export_as_the_first_call_leaves_the_compiler_working(tmp_path):
    script = """
        import torch, fastpe
        torch.export.export(fastpe.nn.PositionalEncoding(), (torch.zeros(1, 2, 4),))
        print(fastpe.add_positional(torch.zeros(1, 2, 4))[0, 0, 1].item())
    """
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path) == "1.0"
