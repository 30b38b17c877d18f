"""Faults that users of other libraries have met, each with its right value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastpe

from .support.cases import assert_meets_contract


def _add(place, shape, dtype="f4", **how):
    return place.call(fastpe.add_positional, np.zeros(shape, dtype), **how)


def test_an_odd_width(place):
    assert_allclose(
        _add(place, (2, 5))[1], [0.841471, 0.540302, 0.025116, 0.999685, 0.000631], 0, 1e-6
    )


def test_no_maximum_length(place):
    assert_allclose(_add(place, (1, 5117, 2))[0, 5000], [-0.987966, 0.154668], 0, 1e-6)


def test_the_batch_is_not_mistaken_for_the_sequence(place):
    got = _add(place, (3, 3, 4))
    assert (got == got[0]).all() and len(np.unique(got[0], axis=0)) == 3
    assert_array_equal(_add(place, (3, 3, 4), seq_axis=0), got.transpose(1, 0, 2))


def test_float16_is_rounded_once_and_leaves_no_trace(place):
    assert _add(place, (1858, 32), "f2")[1857, 3] == np.float16(0.306693)
    after = _add(place, (1858, 32))
    assert after.dtype == np.float32
    assert_meets_contract(after, fastpe.reference.encode(1858, 32))


def test_left_padding(place):
    padded = _add(place, (1, 5, 8), positions=np.array([[0, 0, 0, 1, 2]]))
    assert_array_equal(padded[:, 2:], _add(place, (1, 3, 8)))


@pytest.mark.parametrize("shape", [(65536, 1, 2), (1, 600000, 2)])
def test_axes_longer_than_cudas_y_and_z(place, shape):
    assert_meets_contract(_add(place, shape), fastpe.reference.add_positional(np.zeros(shape)))


def test_a_view_that_spans_more_than_2_to_the_31_elements():
    x = np.zeros((3, 2**30 + 8), "f2")[:, -8:]  # untouched pages take no memory
    fastpe.add_positional(x, out=x)
    assert_meets_contract(x, fastpe.reference.encode(3, 8))


def test_the_two_rotary_layouts(place):
    x = np.array([[1, 0, 0, 0]], "f4")
    for layout, expected in (
        ("interleaved", [0.5403, 0.8415, 0, 0]),
        ("halves", [0.5403, 0, 0.8415, 0]),
    ):
        got = place.call(fastpe.apply_rotary, x, fastpe.Rotary(layout=layout), offset=1)
        assert_allclose(got[0], expected, 0, 1e-4)


def test_where_nerf_conventions_put_pi(place):
    x = np.array([[0.5]], "f4")
    assert_allclose(place.call(fastpe.nerf_features, x, 1), [[1, 0]], 0, 1e-7)
    got = place.call(fastpe.nerf_features, x, 1, convention="nerf-code")
    assert_allclose(got, [[0.5, 0.4794, 0.8776]], 0, 1e-4)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_grid_of_one_row_takes_a_flat_mask_at_any_batch(place, batch):
    got = _add(place, (batch, 4, 8), encoding=fastpe.Grid((1, 4)), mask=np.array([1, 0, 1, 0]))
    table = fastpe.reference.add_positional(np.zeros((4, 8)), fastpe.Grid((1, 4)))
    assert_meets_contract(got[-1], table * [[1], [0], [1], [0]])


def test_transposed_points_are_refused_at_once():
    with pytest.raises(ValueError, match=r"\(3, 1000000\).*is it transposed"):
        fastpe.nerf_features(np.zeros((3, 1000000), "f4"), 10)
