"""Rotary layouts, scalings and axes, the caller's own cos and sin, and q with k."""

import importlib

import mpmath
import numpy as np
import pytest
import torch

import fastpe
from fastpe import Rotary
from fastpe._call.scalings import amplitude
from fastpe._run import replay

from .support.cases import YARN, assert_meets_contract, assert_same_bits
from .support.emulator import emulated
from .support.marks import thorough_for
from .support.places import Emulated

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 64
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 16}
LONGROPE = {
    "type": "su",
    "short_factor": [1.5] * 16,
    "long_factor": list(range(2, 18)),
    "factor": 8,
}
LONGROPE["original_max_position_embeddings"] = 16
X = np.random.default_rng(0).uniform(-1, 1, (2, 4, 9, 32)).astype("f4")


def test_heads_in_any_place(place):
    expected = place.call(fastpe.apply_rotary, X)
    tokens_first = np.ascontiguousarray(X.transpose(0, 2, 1, 3))
    got = place.call(fastpe.apply_rotary, tokens_first, seq_axis=1)
    assert_same_bits(got.transpose(0, 2, 1, 3), expected)
    positions = fastpe.packed_positions([0, 9, 18])
    packed = place.call(
        fastpe.apply_rotary, tokens_first.reshape(18, 4, 32), positions=positions, seq_axis=0
    )
    assert_same_bits(packed.reshape(got.shape), got)


def test_views_of_a_fused_tensor(place):
    fused = np.random.default_rng(0).uniform(-1, 1, (2, 9, 3, 4, 32)).astype("f4")
    there = place.put(fused)
    fastpe.apply_rotary(there[:, :, 0], seq_axis=1, out=there[:, :, 0])
    fastpe.apply_rotary(there[:, :, 2], seq_axis=1, out=there[:, :, 1])  # interleaved, yet apart
    turned = [place.call(fastpe.apply_rotary, fused[:, :, k].copy(), seq_axis=1) for k in (0, 2)]
    assert_same_bits(place.get(there), np.stack([*turned, fused[:, :, 2]], axis=2))


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 3},
        DYNAMIC,
        LONGROPE,
        {"type": "dynamic", "alpha": 1000},
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2},
        LLAMA3,
        LLAMA3 | {"high_freq_factor": 1.0},
        YARN,
        YARN | {"truncate": False, "beta_fast": 4, "mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
def test_scalings_agree_with_the_oracle(place, scaling):
    x, rotary = X.astype("f8"), Rotary(scaling=scaling)
    exact = fastpe.reference.apply_rotary(x, rotary, offset=50)
    assert abs(exact - fastpe.reference.apply_rotary(x, offset=50)).max() > 0.1
    assert_meets_contract(
        place.call(fastpe.apply_rotary, x, rotary, offset=50),
        exact,
        gain=2 * max(1.15, amplitude(rotary.at_length(59).scaling)),
    )


@pytest.mark.parametrize("scaling", [DYNAMIC, LONGROPE])
def test_a_scaling_follows_the_length_unless_it_is_fixed(place, scaling):
    rotary = Rotary(scaling=scaling)
    if scaling is DYNAMIC:
        assert_same_bits(*(place.call(fastpe.apply_rotary, X, each) for each in (rotary, None)))
    for offset in (7, 8, 20, 40):
        expected = place.call(fastpe.apply_rotary, X, rotary.at_length(offset + 9), offset=offset)
        for how in (
            {"offset": offset},
            {"offset": np.array(offset)},
            {"positions": offset + np.arange(9)},
        ):
            assert_same_bits(place.call(fastpe.apply_rotary, X, rotary, **how), expected)
    first = place.call(fastpe.apply_rotary, X[:, :, :1], rotary.at_length(49), offset=40)
    assert_same_bits(first, expected[:, :, :1])


def test_dynamic_frequencies_are_exact_and_need_no_new_recording(monkeypatch):
    rotary, x = Rotary(scaling=DYNAMIC), np.repeat([[1.0, 0]], 64, axis=1)
    fastpe.apply_rotary(x, rotary, offset=20)
    monkeypatch.setattr(replay.Miss, "record", None)
    with mpmath.workdps(50):
        for position in (21, 10**6, 2**40):
            base = 10000 * (mpmath.mpf(2 * (position + 1)) / 16 - 1) ** (mpmath.mpf(128) / 126)
            exact = [float(mpmath.cos(position * base ** (mpmath.mpf(-k) / 64))) for k in range(64)]
            got = fastpe.apply_rotary(x, rotary, offset=position)[0, :64]
            assert abs(got - exact).max() <= 2e-15 + 2e-19 * position


@pytest.mark.parametrize(
    ("x", "rotary", "where", "expected"),
    [
        (
            [1, 1, 0, 0],
            Rotary(
                scaling=LONGROPE
                | {
                    "short_factor": [1, 4],
                    "long_factor": [1, 4],
                    "factor": 32,
                    "original_max_position_embeddings": 4096,
                }
            ),
            {"offset": 100},
            [1.0264, 1.1532, -0.6027, 0.2945],
        ),
        (
            [1, 1, 1, 1, 0, 0, 0, 0],
            Rotary(scaling={"rope_type": "proportional", "partial_rotary_factor": 0.5}),
            {"offset": 1},
            [0.5403, 0.995, 1, 1, 0.8415, 0.0998, 0, 0],
        ),
        (
            [1, 1, 1, 0, 0, 0],
            Rotary(axes=[0, 1, 2]),
            {"coordinates": [[1, 2, 3]]},
            [0.5403, 0.9957, 1, 0.8415, 0.0927, 0.0065],
        ),
        (
            [7, 1, 0, 1, 0, 7],
            Rotary(frequencies=[1, -2], blocks=[2, 2], first=-5, amplitude=2),
            {"offset": 1},
            [7, 1.0806, 1.6829, -0.8323, -1.8186, 7],
        ),
    ],
)
def test_values_worked_out_by_hand(x, rotary, where, expected):
    for function in (fastpe.apply_rotary, fastpe.reference.apply_rotary):
        assert abs(function(np.array([x], "f8"), rotary, **where) - expected).max() < 6e-5


def test_a_frequency_of_zero_changes_no_bit(place):
    got = place.call(fastpe.apply_rotary, X, Rotary(frequencies=[0] * 16), offset=2**39 + 5)
    assert_same_bits(got, X)


def test_a_text_token_has_one_position_on_every_axis(place):
    rotary, positions = Rotary(axes=[0, 1, 2, 1] * 4), 10**9 + 13 * np.arange(9)
    expected = place.call(fastpe.apply_rotary, X, positions=positions)
    for where in ({"positions": positions}, {"coordinates": np.stack([positions] * 3, -1)}):
        assert_same_bits(place.call(fastpe.apply_rotary, X, rotary, **where), expected)


@pytest.mark.parametrize("shape", [(1, 1, 9, 8), (2, 4, 9, 8), (2, 1, 1, 8)])
def test_cos_and_sin_for_each_token(place, shape):
    rng, rotary = np.random.default_rng(1), Rotary(blocks=(8, 8), first=8)
    cos, sin = rng.uniform(-1, 1, shape).astype("f4"), rng.uniform(-1, 1, shape).astype("f2")
    exact = fastpe.reference.apply_rotary(X, rotary, cos=cos, sin=sin)
    assert_meets_contract(place.call(fastpe.apply_rotary, X, rotary, cos=cos, sin=sin), exact)


@thorough_for("ptx")
def test_the_node_tests_of_onnx(place):
    nodes = importlib.import_module("onnx.backend.test.case.node")
    importlib.import_module(f"{nodes.__name__}.rotaryembedding")
    found = [c for c in nodes._NodeTestCases if c.model.graph.node[0].op_type == "RotaryEmbedding"]
    assert len(found) == 8
    for case in found:
        ((x, cos, sin, *ids), (expected,)) = case.data_sets[0]
        said = {each.name: each.i for each in case.model.graph.node[0].attribute}
        layout = "interleaved" if said.get("interleaved") else "halves"
        rotary, axis = Rotary(layout=layout, dim=2 * cos.shape[-1]), 2
        if x.ndim == 3:
            x, axis = x.reshape(*x.shape[:2], said["num_heads"], -1), 1
        if not ids:
            cos, sin = cos[:, None], sin[:, None]
        how = {"cos": cos, "sin": sin, "positions": ids[0] if ids else None, "seq_axis": axis}
        got = place.call(fastpe.apply_rotary, x, rotary, **how)
        np.testing.assert_allclose(got.reshape(expected.shape), expected, atol=3e-7)


@pytest.mark.parametrize(
    ("keys", "how"),
    [
        (X[:, :2], {"offset": 5}),
        (X[:, :1], {"positions": np.arange(18).reshape(2, 9)}),
        (X[:1, :, :4], {"rotary": Rotary(scaling=DYNAMIC).at_length(29), "offset": 20}),
        (X[:1], {"rotary": Rotary(scaling=DYNAMIC), "offset": 20}),
        (X[:, :3, :, ::2], {"seq_axis": 1}),
        (X[:, :0], {}),
        (X.astype("f8"), {}),
        (X, {"backend": "reference"}),
    ],
)
def test_q_and_k_have_the_bits_of_two_calls(place, keys, how):
    expected = [place.call(fastpe.apply_rotary, each, **how) for each in (X, keys)]
    how = {name: place.put(each) for name, each in how.items()}
    for in_place in (False, False, True):
        given = place.put(X), place.put(keys)
        results = fastpe.apply_rotary_qk(
            *given, **how, align="start", out=given if in_place else None
        )
        for got, result, each in zip(results, expected, given, strict=True):
            assert (got is each) == in_place
            assert_same_bits(place.get(got), result)


@pytest.mark.ptx
@pytest.mark.parametrize("multiprocessors", [0, 132])
@pytest.mark.parametrize(
    ("q", "k"),
    [
        ((1, 32, 1, 128), (1, 8, 1, 128)),
        ((2, 6, 40, 64), (2, 1, 40, 64)),
        ((3, 2, 9, 64), (1, 2, 9, 64)),
    ],
)
def test_q_and_k_take_one_launch(q, k, multiprocessors):
    given = [np.random.default_rng(0).uniform(-1, 1, shape).astype("f4") for shape in (q, k)]
    with emulated(90, multiprocessors) as emulator:
        place = Emulated(emulator)
        results = fastpe.apply_rotary_qk(*map(place.put, given), offset=3)
        assert len(emulator.launches) == 1
        for got, exact in zip(
            results, fastpe.reference.apply_rotary_qk(*given, offset=3), strict=True
        ):
            assert_meets_contract(place.get(got), exact, gain=2)


def test_neither_is_written_unless_both_can_be():
    q, k = X.copy(), X.copy()
    for out, message in (((q, k[:1]), "out has shape"), ((k, q), "overlaps"), ((q, q), "overlaps")):
        with pytest.raises(ValueError, match=message):
            fastpe.apply_rotary_qk(q, k, out=out)
    with pytest.raises(ValueError, match="k has shape"):
        fastpe.apply_rotary_qk(q, k[..., :3], out=(q, k[..., :3]))
    with pytest.raises(TypeError, match="a pair"):
        fastpe.apply_rotary_qk(q, k, out=q)
    assert_same_bits(np.stack([q, k]), np.stack([X, X]))


ROWS, TOKENS, CELLS = X[0, 0, :, :16], X[..., :16], np.zeros((9, 2), int)


@pytest.mark.parametrize(
    ("fields", "how", "error", "message"),
    [
        ({"frequencies": [1], "scaling": YARN}, {}, ValueError, "scaling must be None"),
        ({"frequencies": [np.nan]}, {}, ValueError, "finite"),
        ({"frequencies": [1], "dim": 4}, {}, ValueError, "different numbers"),
        ({"axes": [0, -1]}, {}, ValueError, "at least 0"),
        ({"blocks": [3, 5]}, {}, ValueError, "even"),
        ({"first": 32}, {}, ValueError, "outside x"),
        ({"first": 30, "dim": 4}, {}, ValueError, "from channel 30"),
        ({"first": -2, "dim": 4}, {}, ValueError, "no room"),
        ({}, {"coordinates": CELLS}, ValueError, "with axes"),
        ({"axes": [0, 2]}, {"coordinates": CELLS}, ValueError, r"coordinates has shape .*\(9, 3\)"),
        ({"axes": [1]}, {"coordinates": CELLS, "positions": CELLS[:, 0]}, ValueError, "only one"),
        ({}, {"cos": ROWS}, ValueError, "sin is None"),
        ({}, {"cos": X[0, 0, :, :20], "sin": X[0, 0, :, :20]}, ValueError, "with 32 columns"),
        ({}, {"cos": X[0, :, :, :16], "sin": X[0, :, :, :16]}, ValueError, "needs"),
        ({}, {"cos": ROWS, "sin": TOKENS}, ValueError, "one shape"),
        ({"dim": 32}, {"cos": TOKENS, "sin": TOKENS, "offset": 1}, ValueError, "each token"),
        ({}, {"cos": ROWS, "sin": ROWS, "positions": np.zeros(9)}, TypeError, "integers"),
        ({"dim": 32}, {"cos": ROWS, "sin": ROWS, "offset": 1}, IndexError, "9 is outside cos"),
        ({"scaling": YARN}, {"cos": ROWS, "sin": ROWS}, ValueError, "scaling must be None"),
    ],
)
def test_bad_input(fields, how, error, message):
    with pytest.raises(error, match=message):
        fastpe.apply_rotary(X, Rotary(**fields), **how)
    tensors = {name: torch.tensor(v) if hasattr(v, "shape") else v for name, v in how.items()}
    with pytest.raises(error, match=message):
        fastpe.apply_rotary(torch.tensor(X), Rotary(**fields), **tensors, backend="portable")


@pytest.mark.parametrize("layout", ["halves", "interleaved"])
def test_a_column_for_each_channel(place, layout):
    x, cos, sin = np.random.default_rng(0).uniform(-1, 1, (3, 2, 5, 9, 72)).astype("f4")
    cos, sin, wide = cos[:, 0], sin[:, 0], x.astype("f8")
    if layout == "halves":
        partner = np.concatenate([-wide[..., 36:], wide[..., :36]], axis=-1)
    else:
        partner = np.stack([-wide[..., 1::2], wide[..., ::2]], axis=-1).reshape(x.shape)
    expected, rotary = wide * cos[:, None] + partner * sin[:, None], Rotary(layout=layout)
    for got in (
        place.call(fastpe.apply_rotary, x, rotary, cos=cos, sin=sin),
        fastpe.reference.apply_rotary(x, rotary, cos=cos, sin=sin),
        place.call(
            fastpe.apply_rotary, x.swapaxes(1, 2), rotary, cos=cos, sin=sin, seq_axis=1
        ).swapaxes(1, 2),
    ):
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-7)


@pytest.mark.parametrize("step", [2, 3])
@thorough_for(3)
def test_strided_tables_give_the_same_bits(place, step):
    rng = np.random.default_rng(0)
    x, whole = rng.uniform(-1, 1, (1, 5, 9, 72)).astype("f4"), rng.random((9, 36 * step), "f4")
    cos, sin = whole[:, ::step], whole[:, step - 1 :: step]
    expected = place.call(fastpe.apply_rotary, x, Rotary(dim=72), cos=cos.copy(), sin=sin.copy())
    assert_same_bits(place.call(fastpe.apply_rotary, x, Rotary(dim=72), cos=cos, sin=sin), expected)
