"""Rotary layouts, configs and scalings."""

import numpy as np
import pytest

import fastpe
from fastpe import Rotary

from .support.cases import YARN, assert_meets_contract, assert_same_bits

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 64
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 16}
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
    assert_meets_contract(place.call(fastpe.apply_rotary, x, rotary, offset=50), exact, gain=2.3)


def test_dynamic_scaling_follows_the_length_unless_it_is_fixed(place):
    rotary = Rotary(scaling=DYNAMIC)
    assert_same_bits(place.call(fastpe.apply_rotary, X, rotary), place.call(fastpe.apply_rotary, X))
    for offset in (20, 40):
        expected = place.call(fastpe.apply_rotary, X, rotary.at_length(offset + 9), offset=offset)
        for how in (
            {"offset": offset},
            {"offset": np.array(offset)},
            {"positions": offset + np.arange(9)},
        ):
            assert_same_bits(place.call(fastpe.apply_rotary, X, rotary, **how), expected)
    first = place.call(fastpe.apply_rotary, X[:, :, :1], rotary.at_length(49), offset=40)
    assert_same_bits(first, expected[:, :, :1])


def test_both_spellings_of_a_config():
    sizes = {"hidden_size": 4096, "num_attention_heads": 32}
    old = Rotary.from_config(sizes | {"rope_theta": 5e5, "rope_scaling": LLAMA3})
    new = Rotary.from_config(
        sizes | {"head_dim": None, "rope_parameters": LLAMA3 | {"rope_theta": 5e5}}
    )
    assert old == new == Rotary(5e5, dim=128, scaling=LLAMA3)
    assert hash(old) == hash(new)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"head_dim": 80, "partial_rotary_factor": 0.4, "rope_scaling": None}, Rotary(dim=32)),
        ({"head_dim": 80, "rope_parameters": {"partial_rotary_factor": 0.5}}, Rotary(dim=40)),
        ({"head_dim": 64, "rotary_pct": 0.25, "rotary_emb_base": 500}, Rotary(500, dim=16)),
        ({"model_type": "gptj", "rotary_dim": 64}, Rotary(layout="interleaved", dim=64)),
        (
            {
                "head_dim": 8,
                "max_position_embeddings": 16,
                "rope_scaling": {"type": "dynamic", "factor": 2},
            },
            Rotary(dim=8, scaling=DYNAMIC),
        ),
        (
            {
                "head_dim": 8,
                "max_position_embeddings": 256,
                "rope_scaling": YARN | {"factor": None},
            },
            Rotary(dim=8, scaling=YARN),
        ),
    ],
)
def test_configs(config, expected):
    assert Rotary.from_config(config) == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"head_dim": 8, "rope_scaling": {"type": "su"}}, "'su'"),
        ({"rope_theta": 1e4}, "neither head_dim"),
        ({"head_dim": 8, "rope_parameters": {"sliding_attention": {}}}, "sliding_attention"),
        ({"head_dim": 10, "partial_rotary_factor": 0.5}, "must be even"),
    ],
)
def test_configs_that_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        Rotary.from_config(config)
