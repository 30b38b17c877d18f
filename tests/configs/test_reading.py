"""`Rotary.from_config` on configs as they are published."""

import numpy as np
import pytest

import fastpe
from fastpe import Rotary

from ..support.cases import YARN
from ..test_rotary import DYNAMIC, LLAMA3

ORIGINAL = "original_max_position_embeddings"
LINEAR = {"rope_type": "linear", "factor": 8.0}


def test_both_spellings_of_a_config():
    sizes = {"hidden_size": 4096, "num_attention_heads": 32}
    old = Rotary.from_config(sizes | {"rope_theta": 5e5, "rope_scaling": LLAMA3}, layout="halves")
    new = Rotary.from_config(
        sizes | {"head_dim": None, "rope_parameters": LLAMA3 | {"rope_theta": 5e5}}, layout="halves"
    )
    assert old == new == Rotary(5e5, dim=128, scaling=LLAMA3)
    assert hash(old) == hash(new)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"head_dim": 80, "partial_rotary_factor": 0.4, "rope_scaling": None}, Rotary(dim=32)),
        ({"head_dim": 80, "rope_parameters": {"partial_rotary_factor": 0.5}}, Rotary(dim=40)),
        ({"head_dim": 64, "rotary_pct": 0.25, "rotary_emb_base": 500}, Rotary(500, dim=16)),
        ({"head_dim": 64, "rotary_emb_fraction": 0.5}, Rotary(dim=32)),
        ({"head_dim": 64, "rope_pct": 0.25}, Rotary(dim=16)),
        ({"head_dim": 8, "rope_scaling": YARN | {ORIGINAL: 64.0}}, Rotary(dim=8, scaling=YARN)),
        (
            {"head_dim": 6, "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 1]}},
            Rotary(axes=[0, 1, 2]),
        ),
        ({"model_type": "qwen2_vl"}, Rotary(1e6, axes=[0] * 16 + [1] * 24 + [2] * 24)),
        ({"model_type": "llava", "text_config": {"hidden_size": 2048}}, Rotary(dim=64)),
        ({"model_type": "deepseek_v3"}, Rotary(layout="interleaved", dim=64)),
        ({"model_type": "deepseek_v3", "rope_interleave": False}, Rotary(dim=64)),
        (
            {"model_type": "mistral4", "rope_scaling": LINEAR},
            Rotary(1e4, "interleaved", 64, LINEAR),
        ),
        ({"model_type": "jetmoe"}, Rotary(dim=128)),
        ({"model_type": "zamba2", "use_mem_rope": True}, Rotary(dim=160)),
        ({"model_type": "minimax_m2", "rotary_dim": 64}, Rotary(5e6, dim=64)),
        (
            {"model_type": "chatglm", "kv_channels": 128, "rope_ratio": 500},
            Rotary(5e6, "interleaved", 64),
        ),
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
    layout = None if "model_type" in config else "halves"
    assert Rotary.from_config(config, layout=layout) == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"head_dim": 8, "rope_scaling": {"type": "ntk-by-parts"}}, "'ntk-by-parts'"),
        ({"rope_theta": 1e4}, "neither .* head_dim"),
        ({"head_dim": 8, "rope_parameters": {"a": {}, "b": {"rope_theta": 5}}}, r"\['a', 'b'\]"),
        ({"head_dim": 8, "rope_scaling": {"factor": 4.0}}, "no rope_type"),
        ({"model_type": "llama", "rope_pct": 0.25}, "rope_pct"),
        ({"model_type": "bert"}, "no rotary embedding"),
        ({"model_type": "blip-2", "text_config": {}}, "no rotary embedding"),
        ({"model_type": "falcon", "alibi": True}, "alibi"),
        ({"model_type": "esm"}, "position_embedding_type"),
        ({"model_type": "vjepa2"}, "no Rotary expresses"),
        ({"model_type": "hunyuan_vl"}, "no Rotary expresses"),
        ({"model_type": "llava"}, "text_config"),
        ({"model_type": "qwen2_vl", "head_dim": 64}, "mrope_section"),
        ({"model_type": "step3p5", "partial_rotary_factors": [0.5]}, "AutoConfig"),
        ({"head_dim": 10, "partial_rotary_factor": 0.5}, "must be even"),
    ],
)
def test_configs_that_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        Rotary.from_config(config)


@pytest.mark.parametrize("name", ["llama4_text", "deepseek_v2", "ernie4_5", "helium", "roformer"])
def test_a_layout_that_only_the_code_knows(name):
    assert Rotary.from_config({"model_type": name}).layout == "interleaved"


def test_hunyuans_alpha():
    scaling = {"type": "dynamic", "alpha": 1000, "factor": 1}
    rotary = Rotary.from_config(
        {"head_dim": 4, "rope_scaling": scaling | {"beta_fast": 32}}, layout="halves"
    )
    assert rotary == Rotary(dim=4, scaling=scaling)
    got = fastpe.apply_rotary(np.array([[0.0, 1, 0, 0]]), rotary, offset=50)
    np.testing.assert_allclose(got, [[0, 1, 0, 0.0005]], atol=1e-6)


@pytest.mark.parametrize(
    ("config", "full", "sliding"),
    [
        (
            {
                "model_type": "gemma3",
                "text_config": {"rope_scaling": LINEAR, "rope_local_base_freq": 5.0},
            },
            Rotary(1e6, dim=256, scaling=LINEAR),
            Rotary(5, dim=256),
        ),
        (
            {"head_dim": 8, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": LINEAR},
            Rotary(1e6, dim=8, scaling=LINEAR),
            Rotary(dim=8),
        ),
        (
            {"model_type": "modernbert", "global_rope_theta": 7e4},
            Rotary(7e4, dim=64),
            Rotary(dim=64),
        ),
        (
            {"model_type": "olmo3", "rope_scaling": YARN},
            Rotary(5e5, dim=128, scaling=YARN),
            Rotary(5e5, dim=128),
        ),
        (
            {
                "model_type": "granite_swa",
                "head_dim": 8,
                "layer_rope_theta": [5, 7],
                "layer_types": ["full_attention", "sliding_attention"],
            },
            Rotary(5, dim=8),
            Rotary(7, dim=8),
        ),
    ],
)
def test_a_rotation_for_each_layer_type(config, full, sliding):
    assert Rotary.from_config(config, layer_type="full_attention", layout="halves") == full
    assert Rotary.from_config(config, layer_type="sliding_attention", layout="halves") == sliding
    for layer_type in (None, "other"):
        with pytest.raises(ValueError, match=r"full_attention.*sliding_attention"):
            Rotary.from_config(config, layer_type=layer_type)


def test_layer_types_that_agree_or_have_no_rotation():
    assert Rotary.from_config({"model_type": "olmo3"}) == Rotary(5e5, dim=128)
    cohere = {"model_type": "cohere2"}
    assert Rotary.from_config(cohere, layer_type="sliding_attention") == Rotary.from_config(cohere)
    with pytest.raises(ValueError, match="no rotary embedding"):
        Rotary.from_config(cohere, layer_type="full_attention")


@pytest.mark.parametrize("more", [{}, {"model_type": "tomorrow"}])
def test_an_unknown_model_needs_a_layout_unless_a_key_gives_it(more):
    config = {"head_dim": 8} | more
    with pytest.raises(ValueError, match='pass layout="halves"'):
        Rotary.from_config(config)
    for layout, key in (("halves", "rope_interleave"), ("interleaved", "rotary_emb_interleaved")):
        stated = config | {key: layout == "interleaved"}
        assert Rotary.from_config(stated) == Rotary(layout=layout, dim=8)
        assert Rotary.from_config(config, layout=layout) == Rotary(layout=layout, dim=8)


def test_a_stated_layout_replaces_the_models_own():
    config = {"model_type": "llama", "rope_interleave": True}
    assert Rotary.from_config(config, layout="interleaved") == Rotary(1e4, "interleaved", 128)
    with pytest.raises(ValueError, match="layout is 'neox'"):
        Rotary.from_config(config, layout="neox")


@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden_size": 1280, "num_attention_heads": 10, "qk_rope_head_dim": 0, "use_mla": False},
        {"hidden_size": 1280, "num_attention_heads": 10, "qk_rope_head_dim": 64, "use_mla": False},
        {"d_model": 1024, "n_heads": 8},
        {"dim": 4096, "n_heads": 32},
        {"hidden_size": 256, "num_heads": 2},
        {"hidden_size": 64, "num_attention_heads": 2, "kv_channels": 128},
        {"attention_head_dim": 128},
    ],
)
def test_the_usual_spellings_of_a_heads_width(sizes):
    assert Rotary.from_config(sizes | {"model_type": "remote"}, layout="halves") == Rotary(dim=128)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"rotary_emb_scale_base": 512}, "'rotary_emb_scale_base' is not understood"),
        ({"rope_parameters": {"rope_type": "default", "twist": 3}}, "'twist' is not understood"),
        ({"attn_config": {"rope_theta": 5e5}}, "'attn_config.rope_theta' is not understood"),
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "zamba2", "head_dim": 160}, "use_mem_rope"),
        ({"model_type": "chatglm", "kv_channels": 128, "rope_ratio": 16}, "ChatGLM2.*linear"),
        ({"model_type": "llama", "rope_theta": None}, "rope_theta has lost its value"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_theta has lost its value"),
    ],
)
def test_a_doubt_that_no_layout_settles(more, named):
    with pytest.raises(ValueError, match=named):
        Rotary.from_config({"head_dim": 8} | more, layout="halves")
