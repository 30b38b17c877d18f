"""Channels-first data, grids of any size, and DETR's coordinates."""

import sys

import numpy as np
import pytest
import torch

import fastpe
from fastpe import Grid, Sinusoidal
from fastpe_kernels import memo
from fastpe_kernels.cpu import memory, policies, schedule
from fastpe_kernels.cpu.job import RUN

from .support.cases import assert_case, assert_same_bits, cases
from .support.emulator import emulated
from .support.marks import (
    thorough_at_odd_widths_in_float16_and_float64,
    thorough_beyond_the_core,
    thorough_for,
    thorough_when,
)
from .support.places import Emulated, NumPy
from .support.processes import run_python

ANY = Grid((None, None))
IMAGE = np.random.default_rng(0).uniform(-1, 1, (2, 8, 3, 5)).astype("f4")


@pytest.fixture
def tiled(monkeypatch):
    """Small arrays get the CPU's tiles, and several of them."""
    monkeypatch.setattr(schedule, "TILED_BYTES", 0)
    monkeypatch.setattr(schedule, "TILE_BYTES", 512)
    memo.forget()
    yield
    memo.forget()


def _channels_first(x):
    return np.moveaxis(x, -1, 1).copy()


@pytest.mark.parametrize(
    ("name", "dtype", "width", "length"),
    [
        ("add", "float32", 32, 37),
        ("add", "bfloat16", 32, 72),
        ("add", "float16", 37, 70),
        ("add-positions", "float32", 32, 72),
        ("add-table", "float64", 37, 38),
        ("add-flat-grid", "float32", 32, 37),
        ("add-real-grid", "float32", 32, 37),
        ("concat", "float32", 32, 72),
    ],
)
@thorough_at_odd_widths_in_float16_and_float64
@thorough_for("add-real-grid", "concat")
def test_channels_first_has_the_bits_of_channels_last(place, tiled, name, dtype, width, length):
    case = cases(dtype, width, length=length)[name]
    expected, x = _channels_first(case.run(place)), _channels_first(case.args[0])
    first = case._replace(args=(x, *case.args[1:]), kwargs=case.kwargs | {"channel_axis": 1})
    got = first.run(place)
    assert got.flags.c_contiguous
    assert_same_bits(got, expected)
    assert_case(first, got)
    if name != "concat":
        moved = first.map(place.put)
        fastpe.add_positional(*moved.args, **moved.kwargs, out=moved.args[0])
        assert_same_bits(place.get(moved.args[0]), expected)


@pytest.mark.parametrize(
    ("shape", "dtype", "encoding", "given"),
    [
        ((2, 6, 2 * RUN + 77), "f4", "whisper", {"offset": -RUN - 5}),
        ((2, 7, 301), "f4", None, {"offset": 2**40 - 400, "scale": 3}),
        ((3, 6, 45), "f4", Sinusoidal(amplitude=0.5), {"offset": np.array([0, 31, -7])}),
        ((2, 6, 301), "f8", None, {"offset": 17}),
        ((2, 300, 9), "f4", None, {}),
        ((2, 8, 70, 67), "f4", ANY, {}),
        ((2, 8, 3, RUN + 9), "f4", Grid((None, None), step=(0.5, 3), order=(1, 0)), {}),
        ((1, 14, 5, 33, 31), "f4", Grid((None,) * 3, widths=(2, 4, 8)), {}),
        ((2, 8, 900, 1), "f4", ANY, {}),
        ((2, 8, 9, 40), "bfloat16", ANY, {}),
    ],
)
@thorough_when(lambda given: given["dtype"] != "f4")
@thorough_for((3, 6, 45), (1, 14, 5, 33, 31))
def test_an_encoding_computed_along_the_positions(tiled, shape, dtype, encoding, given):
    x = np.random.default_rng(0).uniform(-1, 1, shape).astype(dtype)
    last = fastpe.add_positional(np.moveaxis(x, 1, -1).copy(), encoding, **given)
    cropped = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 2)])[..., 1:-2]
    for source, out in ((x, None), (cropped, None), (cropped, cropped), (x, x)):
        got = fastpe.add_positional(source, encoding, channel_axis=1, out=out, **given)
        assert_same_bits(got, _channels_first(last))


def test_encoding_into_a_channels_first_array(tiled):
    out = np.empty((38, 333), "f4").T
    assert_same_bits(fastpe.encode(333, 38, out=out), fastpe.encode(333, 38))


@pytest.mark.parametrize(
    ("name", "dtype", "width", "length"),
    [
        ("add", "float32", 40, 44),
        ("add", "bfloat16", 72, 38),
        ("add-positions", "float16", 48, 44),
        ("add-table", "float64", 34, 44),
        ("add-flat-grid", "float32", 32, 37),
    ],
)
@thorough_for("float16", "float64", "add-flat-grid")
def test_a_change_of_order_in_memory_has_the_same_bits(place, tiled, name, dtype, width, length):
    case = cases(dtype, width, batch=9, length=length)[name]
    if name == "add-flat-grid":  # of an even number of tokens
        case = case._replace(args=(case.args[0][:, 1:], Grid((5, 7), prefix=1)))
    expected, turned = case.run(place), _channels_first(case.args[0]).swapaxes(1, 2)
    assert_same_bits(case._replace(args=(turned, *case.args[1:])).run(place), expected)
    assert_same_bits(case.run(place, out=np.full_like(turned, np.nan)), expected)
    if isinstance(place, Emulated):
        assert ["fastpe_permuted" in each.ptx for each in place.emulator.launches] == [0, 1, 1]


@pytest.mark.parametrize("name", ["add", "concat", "rotate-axes", "nerf-with-input"])
@thorough_beyond_the_core
def test_rows_staged_from_any_strides_have_the_same_bits(tiled, name):
    case = cases("float32", length=70)[name]
    expected = case.run(NumPy())

    def turned(array):
        return array.swapaxes(-1, -2).copy().swapaxes(-1, -2)

    def gapped(array):
        return np.repeat(array, 2, axis=-1)[..., ::2]

    for source, out in ((turned, np.copy), (np.copy, turned), (gapped, turned), (turned, gapped)):
        x, target = source(case.args[0]), out(np.full_like(expected, np.nan))
        function = getattr(fastpe, case.name)
        assert_same_bits(function(x, *case.args[1:], **case.kwargs, out=target), expected)
        if x.shape == expected.shape:
            assert_same_bits(function(x, *case.args[1:], **case.kwargs, out=x), expected)


def test_threads_and_streaming_stores_at_an_odd_size(monkeypatch):
    x = np.random.default_rng(0).random((16, 256, 25, 34), "f4")
    expected = _channels_first(fastpe.add_positional(np.moveaxis(x, 1, -1).copy(), ANY))
    monkeypatch.setattr(memory, "cache_bytes", lambda: 0)
    monkeypatch.setattr(policies, "beyond_cache", lambda _: policies.StorePolicy(streams=1))
    memo.forget()
    got = fastpe.add_positional(x, ANY, channel_axis=1, out=np.empty_like(x))
    memo.forget()
    assert_same_bits(got, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.thorough
def test_no_temporary_of_the_size_of_x():
    script = """
        import re, numpy, fastpe
        def peak():
            return int(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0])
        x = numpy.ones((1, 256, 512, 512), "f4")
        part = x[:, :, :8]
        fastpe.add_positional(part, fastpe.Grid((None, None)), channel_axis=1, out=part)
        open("/proc/self/clear_refs", "w").write("5")
        before = peak()
        fastpe.add_positional(x, fastpe.Grid((None, None)), channel_axis=1, out=x)
        print(peak() - before)
    """
    run_python(script, FASTPE_NUM_THREADS=2)  # so that the run that counts compiles nothing
    assert int(run_python(script, FASTPE_NUM_THREADS=2)) < 4096  # KiB, of x's 262,144


@pytest.mark.ptx
@pytest.mark.parametrize(("grid", "load"), [((8, 8), "v4"), ((25, 34), "v2")])
def test_a_gpu_takes_vectors_along_the_positions(grid, load):
    with emulated(90, 132) as emulator:
        Emulated(emulator).call(
            fastpe.add_positional, np.zeros((4, 8, *grid), "f4"), ANY, channel_axis=1
        )
        (launched,) = emulator.launches
    assert "fastpe_lengthwise" in launched.ptx and f"st.global.{load}" in launched.ptx


@pytest.mark.parametrize(
    ("channels", "given", "moved"),
    [
        (1, {}, 1),
        (-2, {}, 2),
        (0, {}, 1),
        (1, {"seq_axis": -1}, 2),
        (2, {"seq_axis": 0}, 0),
        (3, {}, 2),
    ],
)
def test_seq_axis_names_an_axis_of_x_as_given(channels, given, moved):
    expected = fastpe.add_positional(np.moveaxis(IMAGE, channels, -1), seq_axis=moved)
    got = fastpe.add_positional(IMAGE, channel_axis=channels, **given)
    assert_same_bits(got, np.moveaxis(expected, -1, channels))


@pytest.mark.parametrize("extent", [None, 16])
def test_a_grid_takes_its_sizes_from_x(place, extent):
    grid = Grid((None, None), extent=extent)
    for height, width in ((3, 5), (20, 24)):
        x = np.zeros((2, 8, height, width), "f4")
        step = (extent / height, extent / width) if extent else (1, 1)
        exact = fastpe.reference.add_positional(x, Grid((height, width), step=step), channel_axis=1)
        assert abs(place.call(fastpe.add_positional, x, grid, channel_axis=1) - exact).max() < 3e-7


def test_one_module_serves_every_resolution():
    module = fastpe.nn.PositionalEncoding(Grid((None, None), extent=16), channel_axis=1)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    sizes = {2: torch.export.Dim("height"), 3: torch.export.Dim("width")}
    exported = torch.export.export(
        module, (torch.rand(2, 8, 3, 5),), dynamic_shapes=(sizes,)
    ).module()
    for height, width in ((3, 5), (7, 4), (20, 24)):
        x = torch.rand(2, 8, height, width)
        fixed = Grid((height, width), step=(16 / height, 16 / width))
        expected = fastpe.add_positional(x.movedim(1, -1), fixed).movedim(-1, 1)
        with torch.compiler.set_stance("default" if height == 3 else "fail_on_recompile"):
            assert all(torch.equal(each(x), expected) for each in (module, compiled, exported))


def test_a_table_as_a_checkpoint_stores_it(place):
    x, table = IMAGE[0], IMAGE[1, :, 0]
    expected = place.call(fastpe.add_positional, x, table, offset=2)
    assert_same_bits(place.call(fastpe.add_positional, x, table[None, None], offset=2), expected)


@pytest.mark.parametrize("make", [np.asarray, torch.tensor])
def test_padded_coordinates(make):
    mask = make([[[1, 1, 0], [1, 1, 0], [1, 1, 0], [0, 0, 0]]])
    sums = np.asarray(fastpe.padded_coordinates(mask, extent=None))
    assert sums[0, :, 0, 0].tolist() == [1, 2, 3, 3] and sums[0, 0, :, 1].tolist() == [1, 2, 2]
    scaled = np.asarray(fastpe.padded_coordinates(mask))
    np.testing.assert_allclose(scaled, sums * 2 * np.pi / (3, 2), rtol=2e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: fastpe.add_positional(IMAGE, channel_axis=2, seq_axis=-2),
            r"\(2, 8, 3, 5\) other than",
        ),
        (lambda: fastpe.add_positional(IMAGE, channel_axis=4), r"\(2, 8, 3, 5\)"),
        (lambda: fastpe.add_positional(IMAGE[0, 0], ANY), r"\(3, 5\).*flattened"),
        (lambda: fastpe.add_positional(IMAGE, Grid((None, 4))), r"\(None, 4\).*flattened"),
        (lambda: fastpe.add_positional(IMAGE, Grid((4, 4)), channel_axis=1), "moved last"),
        (lambda: fastpe.add_positional(IMAGE, IMAGE[:, :, 0]), r"\(2, 8, 5\).*matrix"),
        (lambda: Grid((None, 2), prefix=1), r"\(None, 2\).*flattened"),
        (lambda: Grid((3, 2), extent=16, step=2), r"\(3, 2\).*no step"),
        (lambda: fastpe.padded_coordinates([1, 0]), r"\(2,\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
