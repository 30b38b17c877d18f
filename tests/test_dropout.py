"""Dropout's generator and mask, which are the same on every backend and in every layout."""

import itertools

import numpy as np
import pytest

import fastpe
from fastpe import Grid
from fastpe._call.oracle import philox
from fastpe._plan import lowering
from fastpe_kernels import memo

from .support.cases import NAMES, assert_same_bits, cases
from .support.marks import thorough_beyond_the_core, thorough_for

#: The known answers that the Random123 library publishes for Philox4x32-10: counter, key, result.
KNOWN = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def _kept(shape, dropout=0.5, **how):
    return fastpe.add_positional(np.full(shape, 5, "f4"), dropout=dropout, **how) != 0


@pytest.mark.parametrize(("counter", "key", "result"), KNOWN)
def test_the_references_generator_gives_the_known_answers(counter, key, result):
    assert philox(counter, key).tolist() == [list(result)]


def test_the_first_draws_are_the_known_answer(place):
    draws = np.array(KNOWN[0][2], "<u4").view("<u2").astype(int)
    for threshold in (*draws, *(draws + 1)):
        got = place.call(
            fastpe.add_positional, np.full((1, 8), 5, "f4"), dropout=threshold / 2**16, seed=0
        )
        assert (got[0] != 0).tolist() == (draws >= threshold).tolist()


def _assert_is_masked(got, plain, seed):
    """At a rate of one half the gain is 2, so a kept value is known to the bit."""
    draws = philox((np.arange(plain.size // 8 + 1), 0, 0, 0), (seed, 0)).view("<u2").ravel()
    kept = (draws[: plain.size] >= 2**15).reshape(plain.shape)
    assert_same_bits(got, np.where(kept, plain + plain, np.zeros_like(plain)))


@pytest.mark.parametrize(
    "name", [n for n in NAMES if n.startswith(("add", "embed")) and "dropout" not in n]
)
@thorough_beyond_the_core
def test_every_encoding(place, name):
    case = cases("float32", width=48)[name]
    _assert_is_masked(case.run(place, dropout=0.5, seed=9), case.run(place), 9)


def _with_order(array, order):
    """The same values, with the axes in that order in memory."""
    return array.transpose(order).copy().transpose(np.argsort(order))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("channel_axis", [-1, 1])
@pytest.mark.parametrize("shape", [(5, 72, 104), (5, 70, 101)])
@thorough_for("torch", [1, (5, 70, 101)], [-1, (5, 72, 104)])
def test_every_order_in_memory(place, dtype, channel_axis, shape):
    x = np.random.default_rng(0).uniform(1, 2, shape).astype(dtype)
    orders = [(0, 1, 2), (0, 2, 1), (2, 1, 0)]
    plain = place.call(fastpe.add_positional, x, channel_axis=channel_axis)
    for of_x, of_out in itertools.product(orders, repeat=2):
        how = {"channel_axis": channel_axis, "out": _with_order(np.zeros_like(x), of_out)}
        got = place.call(fastpe.add_positional, _with_order(x, of_x), dropout=0.5, seed=4, **how)
        _assert_is_masked(got, plain, 4)


@pytest.mark.parametrize(
    ("shape", "how"),
    [
        ((5, 24, 13, 17), {"encoding": Grid((13, 17)), "channel_axis": 1}),
        ((2, 6, 4501), {"channel_axis": 1}),
        ((3, 40, 203), {"channel_axis": 1, "mask": np.arange(203) % 3}),
        ((1, 301, 300), {}),
        ((7, 40, 300), {}),
    ],
)
@thorough_for((3, 40, 203))
def test_results_large_enough_for_the_other_cpu_loops(place, shape, how):
    x = np.random.default_rng(0).uniform(1, 2, shape).astype("f4")
    got = place.call(fastpe.add_positional, x, dropout=0.5, seed=4, **how)
    _assert_is_masked(got, place.call(fastpe.add_positional, x, **how), 4)


@pytest.mark.parametrize("rows", range(1, 8))
def test_rows_that_end_near_the_end_of_a_vector_of_counters(rows):
    """A vector serves 64 or 128 elements, and the CPU deals four vectors to up to four rows."""
    for width in (end + more for end in (64, 128, 256, 512) for more in (-8, -3, 0, 1, 8)):
        x = np.ones((rows, 3, width), "f4")
        got = fastpe.add_positional(x, dropout=0.5, seed=4)
        _assert_is_masked(got, fastpe.add_positional(x), 4)


@pytest.mark.parametrize("strides", [(2**35 - 500, 300, 1), (300, 2**35 - 500, 1)])
def test_the_mask_of_a_result_with_more_than_2_to_the_35_elements(monkeypatch, strides):
    """Counters then need their high half. One axis pretends to be huge, to save memory."""
    shape, contiguous = (3, 4, 300), lowering.contiguous

    def counting(shape, dtype, device):
        layout = contiguous(shape, dtype, device)
        return layout._replace(strides=strides) if dtype == "int8" else layout

    monkeypatch.setattr(lowering, "contiguous", counting)
    memo.forget()
    got = _kept(shape, seed=7)
    memo.forget()
    elements = np.array(strides) @ np.indices(shape, "i8").reshape(3, -1)
    high, low = divmod(elements // 8, 2**32)
    draws = philox((low, high, 0, 0), (7, 0)).view("<u2")[np.arange(3600), elements % 8]
    assert got.ravel().tolist() == (draws >= 2**15).tolist()


def test_threads_and_streaming_stores_change_nothing():
    x = np.ones((9, 1000, 1024), "f4")
    _assert_is_masked(fastpe.add_positional(x, dropout=0.5, seed=1), fastpe.add_positional(x), 1)


@pytest.mark.parametrize("seed", [np.array(7, "u1"), np.array(-7, "i4"), np.array(2**64 - 9, "u8")])
def test_a_seed_array_means_its_number(place, seed):
    x = np.full((3, 32), 5, "f4")
    for each in (seed, np.array(seed - np.ones_like(seed))):  # recorded, then replayed
        expected = fastpe.reference.add_positional(x, dropout=0.5, seed=int(each)) != 0
        got = place.call(fastpe.add_positional, x, dropout=0.5, seed=each)
        beside = place.get(fastpe.add_positional(place.put(x), dropout=0.5, seed=each))
        assert (got != 0).tolist() == (beside != 0).tolist() == expected.tolist()


def test_no_seed_gives_a_new_mask_at_each_call(place):
    x = np.full((3, 64), 5, "f4")
    assert len({place.call(fastpe.add_positional, x, dropout=0.5).tobytes() for _ in range(4)}) == 4


def _assert_is_chance(hits, probability):
    """Each entry of the last axis is one trial. Allow five standard deviations."""
    deviation = (probability * (1 - probability) / hits.shape[-1]) ** 0.5
    assert abs(hits.mean(-1) - probability).max() < 5 * deviation


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.97])
def test_the_mask_has_no_bias_and_no_correlation(rate):
    shape, same = (24, 200, 256), rate**2 + (1 - rate) ** 2
    kept = _kept(shape, rate, seed=0)
    _assert_is_chance(kept.ravel(), 1 - rate)
    for axis, size in enumerate(shape):
        lines = np.moveaxis(kept, axis, 0).reshape(size, -1)
        _assert_is_chance(lines, 1 - rate)
        for lag in (1, 2, 4, 8):  # Each element is in one pair only, so the pairs are independent.
            pairs = lines[: size // (2 * lag) * 2 * lag].reshape(-1, 2, lag, lines.shape[1])
            _assert_is_chance((pairs[:, 0] == pairs[:, 1]).ravel(), same)
    for seed in (1, 2, 2**32, 2**40, 2**63):
        _assert_is_chance((kept == _kept(shape, rate, seed=seed)).ravel(), same)


def test_the_ends_of_the_range():
    x = np.array([[np.nan, np.inf, -1, 2]] * 50, "f4")
    assert_same_bits(fastpe.add_positional(x, dropout=0, seed=1), fastpe.add_positional(x))
    assert_same_bits(fastpe.add_positional(x, dropout=1), np.zeros_like(x))
    ones = np.ones((2048, 512), "f4")
    for rate, share in ((1e-9, 2**-16), (0.1, 6554 / 2**16), (1 - 1e-9, 1 - 2**-16)):
        got = fastpe.add_positional(ones, mask=np.zeros(2048, bool), dropout=rate, seed=0)
        assert np.unique(got).tolist() == [0, np.float32(1 / (1 - share))]


@pytest.mark.parametrize(
    ("how", "error", "words"),
    [
        ({"dropout": -0.1}, ValueError, "dropout is -0.1, but must be a probability"),
        ({"dropout": 10}, ValueError, "dropout is 10, but must be a probability"),
        ({"dropout": np.nan}, ValueError, "dropout is nan"),
        ({"dropout": "0.1"}, TypeError, "dropout must be a Python number"),
        ({"dropout": True}, TypeError, "dropout must be a Python number"),
        ({"seed": 1.5}, TypeError, "seed has dtype float64, but must be integers"),
        ({"seed": np.zeros(2, "u4")}, TypeError, "seed must be a Python number or a 0-d array"),
        ({"seed": 2**64}, ValueError, "must fit in 64 bits"),
    ],
)
def test_bad_arguments_are_refused_after_good_ones(how, error, words):
    x = np.zeros((3, 4), "f4")
    fastpe.add_positional(x, dropout=0.1, seed=0)
    with pytest.raises(error, match=words):
        fastpe.add_positional(x, **{"dropout": 0.1, "seed": 0} | how)


def test_jax_takes_keys_and_refuses_no_seed():
    import jax  # `make gpu-check` imports this file, and does not need JAX.
    import jax.numpy as jnp

    x, expected = jnp.full((3, 5, 7), 5.0), _kept((3, 5, 7), seed=11)

    def call(seed, x=x, **how):
        return fastpe.add_positional(x, dropout=0.5, seed=seed, **how)

    keys = jax.random.key(11), jax.random.PRNGKey(11)
    for got in (*map(call, (11, *keys)), call(keys[0], backend="cpu"), jax.jit(call)(11)):
        np.testing.assert_array_equal(got != 0, expected)
    np.testing.assert_array_equal(call(2**60 + 3) != 0, _kept(x.shape, seed=2**60 + 3))
    slope = jax.grad(lambda x: call(keys[0], x).sum())(x)
    np.testing.assert_array_equal(slope, 2 * expected)
    for kind in ("threefry2x32", "rbg"):
        first, second = jax.vmap(call)(jax.random.split(jax.random.key(0, impl=kind)))
        assert 0.3 < ((first == 0) == (second == 0)).mean() < 0.7
    with pytest.raises(ValueError, match="pass a key"):
        call(None)
    with pytest.raises(ValueError, match="a single key"):
        call(jax.random.split(keys[0]))
