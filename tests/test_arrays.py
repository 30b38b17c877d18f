"""The kinds of array and argument that the functions take, beyond the contract suite's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import fastpe
from fastpe import Grid, Sinusoidal

from .support.cases import assert_meets_contract, assert_same_bits, cases

X = cases("float32")["add"].args[0]


@given(
    tokens=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    width=st.integers(1, 70),
    encoding=st.builds(
        Sinusoidal,
        st.floats(1, 1e6),
        st.sampled_from(["halves", "interleaved"]),
        st.booleans(),
        st.sampled_from([None, 0, 1, 0.5]),
        st.floats(-1, 1),
        st.integers(-99, 99),
    ),
    offset=st.integers(-(10**6), 10**6),
    data=st.data(),
)
def test_any_shape_and_encoding(tokens, width, encoding, offset, data):
    x = np.random.default_rng(0).uniform(-1, 1, (*tokens, width)).astype("f4")
    how = {"offset": offset, "seq_axis": data.draw(st.integers(0, len(tokens) - 1))}
    exact = fastpe.reference.add_positional(x, encoding, **how)
    assert_meets_contract(fastpe.add_positional(x, encoding, **how), exact, reach=2e6)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 50), st.randoms())
def test_any_grid_flattened_or_not(shape, width, random):
    grid = Grid(shape, "whisper", order=random.sample(range(len(shape)), len(shape)), step=0.3)
    x = np.zeros((2, *shape, width), "f4")
    got = fastpe.add_positional(x, grid)
    assert_meets_contract(got, fastpe.reference.add_positional(x, grid))
    assert_same_bits(fastpe.add_positional(x.reshape(2, -1, width), grid).reshape(x.shape), got)


def test_a_grids_own_coordinates_given_as_positions(place):
    x, grid = np.zeros((5, 5, 7, 32), "f4"), Grid((5, 7))
    cells = np.stack(np.indices((5, 7)), axis=-1)
    stretched = Grid((5, 7), step=9)  # given coordinates replace the stepped ones
    got = place.call(fastpe.add_positional, x, stretched, positions=cells)
    assert_same_bits(got, place.call(fastpe.add_positional, x, grid))


def test_channels_first_in_place(place):
    images = np.random.default_rng(0).uniform(-1, 1, (5, 32, 5, 7)).astype("f4")
    view, grid = place.put(images.transpose(0, 2, 3, 1)), Grid((5, 7))
    fastpe.add_positional(view, grid, out=view)
    assert_meets_contract(
        place.get(view), fastpe.reference.add_positional(images.transpose(0, 2, 3, 1), grid)
    )


def test_the_other_byte_order():
    swapped = X.astype(X.dtype.newbyteorder())
    expected = fastpe.add_positional(X)
    for _ in range(2):
        got = fastpe.add_positional(swapped)
        assert got.dtype == swapped.dtype
        assert_array_equal(got, expected)
    assert_array_equal(fastpe.add_positional(swapped, out=np.empty_like(X)), expected)
    assert_array_equal(fastpe.add_positional(X, positions=np.arange(37).astype(">i4")), expected)
    for backend in (None, "reference"):
        x = swapped.copy()
        assert fastpe.add_positional(x, out=x, backend=backend) is x
        np.testing.assert_allclose(x, expected, 0, 5e-7)


def test_lists_broadcast_arrays_and_mapped_files(tmp_path):
    assert_array_equal(fastpe.add_positional([[0.0, 0.0]]), np.array([[0.0, 1.0]]), strict=True)
    shared = np.broadcast_to(X[0, 0], X.shape)
    assert_array_equal(fastpe.add_positional(shared), fastpe.add_positional(shared.copy()))
    np.save(tmp_path / "x.npy", X)
    assert_array_equal(
        fastpe.add_positional(np.load(tmp_path / "x.npy", "r")), fastpe.add_positional(X)
    )
    assert_array_equal(
        fastpe.add_positional(X, offset=np.int32(3)), fastpe.add_positional(X, offset=3)
    )


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_axes(place, shape):
    for function in (fastpe.add_positional, fastpe.apply_rotary):
        assert place.call(function, np.zeros(shape, "f4")).shape == shape


def test_the_library_of_an_encoding_alone():
    expected = fastpe.encode(3, 4)
    assert (type(expected), expected.dtype) == (np.ndarray, np.float32)
    for got in (
        fastpe.encode(3, 4, dtype=torch.float32),
        fastpe.encode([0, 1, 2], 4, dtype=torch.float32),
        fastpe.encode(np.arange(3), 4, dtype=torch.float32),
        fastpe.encode(torch.arange(3), 4),
        fastpe.encode([0, 1, 2], 4, out=torch.empty(3, 4)),
        fastpe.encode(3, 4, torch.tensor(expected)),
    ):
        assert torch.equal(got, torch.tensor(expected))
    assert_array_equal(fastpe.encode(np.array(2), 4), expected[2])
    assert fastpe.encode(2.5, 4, out=np.empty(4)).dtype == np.float64
    assert fastpe.encode(3, 4, dtype="bfloat16").dtype.name == "bfloat16"
    assert_array_equal(fastpe.encode(3, 4, mask=[1, 0, 1]), expected * [[1], [0], [1]])


def test_padded_and_packed_positions(place):
    if type(place).__name__ == "Emulated":
        pytest.skip("these use the array library's operations, and no kernel")
    for dtype in (bool, "u1", "i8"):
        got = place.call(fastpe.padded_positions, np.array([[0, 0, 1, 1], [1, 0, 1, 0]], dtype))
        assert_array_equal(got, np.array([[0, 0, 0, 1], [0, 0, 1, 0]], "i8"), strict=True)
    ends = np.array([0, 2, 2, 5], "i4")
    assert_array_equal(
        place.call(fastpe.packed_positions, ends), np.array([0, 1, 0, 1, 2], "i8"), strict=True
    )
    assert_array_equal(place.call(fastpe.packed_positions, ends, 7), [0, 1, 0, 1, 2, 0, 1])
