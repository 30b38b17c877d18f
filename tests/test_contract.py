"""The invariants that hold for every operation, on every backend, in every array library."""

import numpy as np
import pytest

import fastpe
from fastpe._run import replay
from fastpe._torch import portable

from .support.cases import NAMES, assert_case, assert_same_bits, cases
from .support.marks import (
    thorough_at_rare_widths,
    thorough_beyond_the_core,
    thorough_for,
    thorough_in_rare_dtypes,
    thorough_when,
)
from .support.mps import LikeMps
from .support.places import DTYPES, PLACES, NumPy, Portable, place_for

every_case = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(params=[*PLACES, "portable", "unreplayed"])
def place(request, monkeypatch):
    if request.param == "unreplayed":
        monkeypatch.setenv("FASTPE_REPLAY", "0")
        monkeypatch.setattr(replay, "call", replay._start)  # as at the start of a process
        yield NumPy()
        return
    if request.param != "portable":
        yield place_for(request)
        return
    if {"float64", "cpu", "reference"} & set(map(str, request.node.callspec.params.values())):
        pytest.skip("MPS has no float64, and no other backend")
    monkeypatch.setattr(portable, "is_wanted", lambda _: True)
    with LikeMps():
        yield Portable()


def _gapped(array):
    spaced = np.zeros([2 * n for n in array.shape], array.dtype)
    view = spaced[(slice(None, None, 2),) * array.ndim]
    view[...] = array
    return view


def _skewed(by):
    def move(array):
        raw = np.zeros(array.nbytes + 32, np.uint8)
        start = -raw.ctypes.data % 16 + (by or array.itemsize)
        view = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        view[...] = array
        return view

    return move


LAYOUTS = {
    "transposed": np.asfortranarray,
    "gapped": _gapped,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "off-by-an-element": _skewed(None),
    "off-by-a-byte": _skewed(1),
}


@every_case
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [32, 37])
@thorough_in_rare_dtypes
@thorough_at_rare_widths
def test_agrees_with_the_oracle(place, name, dtype, width):
    case = cases(dtype, width)[name]
    got = case.run(place)
    assert got.dtype.name == dtype
    assert got.flags.c_contiguous
    assert_case(case, got, place.portable)


@every_case
@pytest.mark.parametrize(("batch", "length", "width"), [(1, 70, 64), (1, 1, 32), (19, 1, 2)])
@thorough_beyond_the_core
@thorough_for([19, "fourier"], [19, "concat"])
def test_batch_of_one_and_single_tokens(place, name, batch, length, width):
    case = cases("float32", width, batch, length)[name]
    assert_case(case, case.run(place), place.portable)


@every_case
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@thorough_in_rare_dtypes
def test_16_bit_types_round_the_float32_result_once(place, name, dtype):
    case = cases(dtype)[name]
    wide = case.map(lambda array: array.astype("f4") if array.dtype.name == dtype else array)
    if "dtype" in case.kwargs:
        wide.kwargs["dtype"] = "float32"
    assert_same_bits(case.run(place), wide.run(place).astype(dtype))


@every_case
@pytest.mark.parametrize("layout", LAYOUTS)
@thorough_beyond_the_core
@thorough_when(lambda given: given["place"] == "ptx" and given["name"].startswith("rotate-"))
@thorough_for(["ptx", "off-by-a-byte", "add-table"], ["ptx", "concat"], ["ptx", "encode"])
def test_strides_and_alignment_change_no_bit(place, name, layout):
    if (name, layout, place.on_gpu) == ("fourier-wide", "off-by-a-byte", True):
        pytest.skip("the library's matrix product cannot read misaligned elements")
    case = cases("float32")[name]
    expected = case.run(place)
    out = LAYOUTS[layout](np.full_like(expected, np.nan))
    assert_same_bits(case.map(LAYOUTS[layout]).run(place, out=out), expected)


@every_case
def test_writes_out_and_nothing_else(place, name):
    case = cases("float32")[name]
    expected, moved = case.run(place), case.map(place.put)
    frame = np.full([n + 8 for n in expected.shape], 7, "f4")
    inner, canvas = (slice(4, -4),) * expected.ndim, place.put(frame)
    out = canvas[inner]
    assert getattr(fastpe, case.name)(*moved.args, **moved.kwargs, out=out) is out
    frame[inner] = expected
    assert_same_bits(place.get(canvas), frame)
    for before, after in zip(case.args, moved.args, strict=True):
        if isinstance(before, np.ndarray):
            assert_same_bits(place.get(after), before)


@pytest.mark.parametrize("name", [n for n in NAMES if n.startswith(("add", "rotate"))])
@pytest.mark.parametrize("width", [32, 37])
@thorough_at_rare_widths
@thorough_for("rotate-axes", "rotate-full-tables")
def test_in_place(place, name, width):
    case = cases("float32", width)[name]
    moved = case.map(place.put)
    x = moved.args[0]
    assert getattr(fastpe, case.name)(*moved.args, **moved.kwargs, out=x) is x
    assert_same_bits(place.get(x), case.run(place))


@every_case
def test_a_repeated_call_reads_its_new_arrays(place, name):
    cases("float32")[name].run(place)
    case = cases("float32", seed=1)[name]
    assert_case(case, case.run(place), place.portable)


@every_case
def test_no_tokens(place, name):
    case = cases("float32", batch=0)[name]
    got = case.run(place)
    assert (got.shape, got.dtype) == (case.exact().shape, np.float32)


@every_case
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_forced_backend_returns_to_the_same_place(place, name, backend):
    case = cases("float32")[name]
    assert_case(case, case.run(place, backend=backend))


@pytest.mark.parametrize("function", [fastpe.add_positional, fastpe.apply_rotary])
@pytest.mark.parametrize("dtype", DTYPES)
def test_decoding_equals_prefill(place, function, dtype):
    x = cases(dtype)["add"].args[0]
    start = 2**33 - 20
    whole = place.call(function, x, offset=start)
    for t in (0, 19, 20, 36):
        assert_same_bits(
            place.call(function, x[1:2, t : t + 1], offset=start + t), whole[1:2, t : t + 1]
        )
    assert_same_bits(place.call(function, x[:, 11:], offset=start + 11), whole[:, 11:])


@pytest.mark.parametrize("function", [fastpe.add_positional, fastpe.apply_rotary])
@thorough_for(fastpe.apply_rotary)
def test_a_position_gives_the_same_bits_however_it_is_given(place, function):
    x = cases("float32")["add"].args[0]
    batch, length, _ = x.shape
    expected = place.call(function, x, offset=90)
    steps = np.arange(length)
    for how in (
        {"offset": np.array(90)},
        {"offset": np.full(batch, 90, "i4")},
        {"positions": steps + 90},
        {"positions": (steps + 90).astype("u1")},
        {"positions": np.tile(steps - 10, (batch, 1)), "offset": 100},
        {"positions": (steps + 90).tolist()},
    ):
        assert_same_bits(place.call(function, x, **how), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values_pass_through(place, dtype):
    x = np.zeros((5, 37, 32), dtype)
    x[0, 1, 2], x[1, 2, 3], x[2, 3, 31] = np.nan, np.inf, -np.inf
    got = place.call(fastpe.add_positional, x).astype("f8")
    special = ~np.isfinite(x.astype("f8"))
    np.testing.assert_array_equal(~np.isfinite(got), special)
    np.testing.assert_array_equal(got[special], x.astype("f8")[special])


@pytest.mark.parametrize(
    "name", ["add-real", "encode-timesteps", "fourier", "fourier-wide", "nerf"]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@thorough_in_rare_dtypes
def test_a_coordinate_that_is_not_finite_spoils_only_its_row(place, name, dtype, value):
    case = cases(dtype)[name]
    expected = case.run(place)
    case.kwargs.get("positions", case.args[0])[2, 5] = value
    got = case.run(place)
    assert np.isnan(got[2, 5].astype("f4")).all()
    got[2, 5] = expected[2, 5]
    assert_same_bits(got, expected)


def test_copied_columns_keep_every_bit(place):
    x = np.random.default_rng(0).integers(0, 2**32, (5, 37, 32), "u4").view("f4")
    assert_same_bits(place.call(fastpe.concat_positional, x, 8)[..., :32], x)
    assert_same_bits(
        place.call(fastpe.apply_rotary, x, fastpe.Rotary(dim=16))[..., 16:], x[..., 16:]
    )


def test_more_axes_than_a_kernel_takes(place):
    rng = np.random.default_rng(0)
    x = _gapped(rng.uniform(-1, 1, (2, 3, 2, 3, 2, 5, 8)).astype("f4"))
    positions = rng.integers(0, 99, (2, 1, 2, 1, 1, 5))
    got = place.call(fastpe.add_positional, x, positions=positions)
    assert_same_bits(got, place.call(fastpe.add_positional, x.copy(), positions=positions))
    np.testing.assert_allclose(
        got, fastpe.reference.add_positional(x, positions=positions), atol=5e-7
    )
    video, grid = x[0, 0], fastpe.Grid((3, 2, 5))
    got = place.call(fastpe.add_positional, video, grid)
    np.testing.assert_allclose(got, fastpe.reference.add_positional(video, grid), atol=5e-7)


def test_an_id_outside_the_table(place):
    ids, weight = cases("float32")["embed"].args
    expected = place.call(fastpe.embed, ids, weight)
    for bad in (-1, len(weight), 2**40):
        ids[1, 2] = bad
        _assert_refused_or_nan(place, expected, (1, 2), fastpe.embed, ids, weight)


def test_a_position_outside_the_table(place):
    x, table = cases("float32")["add-table"].args
    positions = np.tile(np.arange(37), (5, 1))
    expected = place.call(fastpe.add_positional, x, table, positions=positions)
    for bad in (-1, len(table), -(2**40)):
        positions[1, 2] = bad
        _assert_refused_or_nan(
            place, expected, (1, 2), fastpe.add_positional, x, table, positions=positions
        )
    with pytest.raises(IndexError, match="position 36 is outside"):  # The shapes alone show this.
        place.call(fastpe.add_positional, x, table[:36])
    masked = place.call(fastpe.add_positional, x, table, positions=positions, mask=positions >= 0)
    expected[1, 2] = x[1, 2]
    assert_same_bits(masked, expected)


def _assert_refused_or_nan(place, expected, rows, function, *args, **kwargs):
    out = place.put(np.full_like(expected, 7))
    if place.on_gpu:
        got = place.call(function, *args, **kwargs, out=out)
        assert np.isnan(got[rows]).all()
        got[rows] = expected[rows]
        assert_same_bits(got, expected)
    else:
        for target in (out, None):
            with pytest.raises(IndexError, match="outside"):
                place.call(function, *args, **kwargs, out=target)
        assert (place.get(out) == 7).all()


def test_small_host_arguments_may_accompany_any_array(place):
    for name in ("add-positions", "add-offsets", "fourier", "fourier-wide"):
        case = cases("float32")[name]
        x, *rest = case.args
        got = getattr(fastpe, case.name)(place.put(x), *rest, **case.kwargs)
        assert_same_bits(place.get(got), case.run(place))
