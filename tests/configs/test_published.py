"""`Rotary.from_config` on the keys that matter in published config.json files.

Each expected value is what the model's own code does with those keys.
"""

import copy
import importlib

import pytest
import torch
from transformers import CONFIG_MAPPING

import fastpe
from fastpe import Rotary
from fastpe._config import families

from ..support.cases import YARN

SIZES = {"hidden_size": 1024, "num_attention_heads": 8}
LATENT = SIZES | {"qk_rope_head_dim": 64, "rope_theta": 5e4}
DEEPSEEK = Rotary(5e4, "interleaved", 64)
NOMIC = {"model_type": "nomic_bert", "n_embd": 768, "n_head": 12, "rotary_emb_fraction": 1.0}
TOWER = {"depth": 24, "hidden_size": 1024, "num_heads": 16}


def _object(config):
    if config["model_type"] not in CONFIG_MAPPING:
        pytest.skip("the installed transformers does not have this model")
    return CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def _dynamic(longest):
    return {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": longest}


@pytest.mark.parametrize(
    "names",
    [
        {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]},
        {"model_type": "kimi_k2"},
        {"model_type": "tomorrow", "architectures": ["DeepseekV3ForCausalLM"]},
        {"architectures": ["DeepseekV2Model"]},
        {
            "model_type": "tomorrow",
            "architectures": ["TomorrowForCausalLM"],
            "auto_map": {"AutoModel": "org/repo--modeling_deepseek.DeepseekV3Model"},
        },
    ],
)
def test_a_family_known_by_its_classes(names):
    assert Rotary.from_config(LATENT | names) == DEEPSEEK


@pytest.mark.parametrize(
    ("config", "dim"),
    [
        ({"architectures": ["PhiForCausalLM"], "n_embd": 2560, "n_head": 32, "rotary_dim": 20}, 20),
        ({"architectures": ["LlamaForCausalLM"], "rope_pct": 0.25} | SIZES, 32),
        ({"architectures": ["DeepseekV3ForCausalLM"]} | SIZES, 128),
        (
            {"architectures": ["CohereModel"], "auto_map": {"AutoModel": "own.OwnModel"}} | SIZES,
            128,
        ),
    ],
)
def test_a_class_name_that_the_rest_of_the_config_contradicts(config, dim):
    config = config | {"model_type": "tomorrow"}
    with pytest.raises(ValueError, match="no code is known for model_type 'tomorrow'"):
        Rotary.from_config(config)
    assert Rotary.from_config(config, layout="halves") == Rotary(dim=dim)


def test_a_base_is_not_taken_from_another_types_defaults():
    with pytest.raises(ValueError, match="'mixtral' but no base"):
        Rotary.from_config({"architectures": ["MixtralForCausalLM"]} | SIZES)


def test_values_that_a_new_rope_scaling_has_dropped():
    file = {"head_dim": 128, "rope_theta": 1e6, "rope_scaling": None}
    config = CONFIG_MAPPING["qwen3"].from_dict(file, rope_scaling=dict(YARN))
    with pytest.raises(ValueError, match="rope_theta has lost its value"):
        Rotary.from_config(config)
    config.rope_parameters["rope_theta"] = 1e6
    assert Rotary.from_config(config) == Rotary(1e6, dim=128, scaling=YARN)

    config = CONFIG_MAPPING["gpt_neox"](rotary_pct=0.5)
    config.rope_scaling = YARN | {"rope_theta": 1e4}
    with pytest.raises(ValueError, match="partial_rotary_factor has lost its value"):
        Rotary.from_config(config)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"rotary_emb_base": 10000}, Rotary(dim=64)),
        ({"rotary_emb_base": 1000, "rotary_emb_interleaved": False}, Rotary(1e3, dim=64)),
        ({"rotary_emb_interleaved": True}, Rotary(1e3, "interleaved", 64)),
        ({"n_embd": 512, "n_head": 4, "rotary_emb_fraction": 0.5}, Rotary(1e3, dim=64)),
        ({"n_head": 6}, Rotary(1e3, dim=128)),
        (
            {"rotary_scaling_factor": 2, "max_trained_positions": 512},
            Rotary(1e3, dim=64, scaling=_dynamic(512)),
        ),
    ],
)
def test_nomics_own_keys(more, expected):
    assert Rotary.from_config(NOMIC | more) == expected
    loaded = _object(NOMIC | more)
    if expected.base == loaded.rope_parameters["rope_theta"]:
        assert Rotary.from_config(loaded) == expected
    else:
        with pytest.raises(ValueError, match="transformers' reads rope_theta=1000"):
            Rotary.from_config(loaded)


def test_rope_parameters_that_contradict_the_authors_keys():
    config = NOMIC | {"rotary_emb_base": 1000, "rope_parameters": {"rope_theta": 5e3}}
    with pytest.raises(ValueError, match="rotary_emb_base=1000"):
        Rotary.from_config(config)


def test_mimos_own_keys():
    config = {"model_type": "mimo_v2_flash", "rope_theta": 1e7, "swa_rope_theta": 2e4}
    config |= {"head_dim": 192, "swa_head_dim": 128, "partial_rotary_factor": 0.5}
    assert Rotary.from_config(config, layer_type="full_attention") == Rotary(1e7, dim=96)
    assert Rotary.from_config(config, layer_type="sliding_attention") == Rotary(2e4, dim=64)


@pytest.mark.parametrize(
    ("config", "expected", "named"),
    [
        ({"model_type": "phi3small", "rope_embedding_base": 1e6}, Rotary(1e6, dim=128), "layout="),
        ({"model_type": "openelm", "rope_freq_constant": 500}, Rotary(500, dim=128), "layout="),
        (
            {
                "model_type": "xlm-roberta",
                "position_embedding_type": "rotary",
                "rotary_emb_base": 2e4,
            },
            Rotary(2e4, dim=128),
            "layout=",
        ),
        (
            {"model_type": "glm_moe_dsa", "rope_interleave": False} | LATENT,
            DEEPSEEK,
            "'rope_interleave' is not understood",
        ),
    ],
)
def test_remote_code_that_needs_a_layout(config, expected, named):
    with pytest.raises(ValueError, match=named):
        Rotary.from_config(SIZES | config)
    assert Rotary.from_config(SIZES | config, layout=expected.layout) == expected


def test_keys_that_repeat_what_the_code_does_raise_no_doubt():
    keys = {"model_type": "glm_moe_dsa", "rope_interleave": True, "indexer_rope_interleave": True}
    assert Rotary.from_config(LATENT | keys) == DEEPSEEK


def test_internvl3s_language_model():
    inner = {"model_type": "qwen2", "hidden_size": 896, "num_attention_heads": 14}
    inner |= {"rope_theta": 1e6, "rope_scaling": {"type": "dynamic", "factor": 2.0}}
    got = Rotary.from_config({"model_type": "internvl_chat", "llm_config": inner})
    assert got == Rotary(1e6, dim=64, scaling=_dynamic(32768))


@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        ({"model_type": "llama"} | SIZES, Rotary(dim=128)),
        ({"architectures": ["DeepseekV2ForCausalLM"]} | LATENT, DEEPSEEK),
        (
            LATENT | {"model_type": "deepseek_v2", "use_mla": False, "qk_rope_head_dim": 0},
            Rotary(5e4, dim=128),
        ),
        (  # DeepSeek-OCR
            SIZES
            | {"auto_map": {"AutoModel": "modeling_deepseek.DeepseekV2Model"}}
            | {"use_mla": False, "qk_rope_head_dim": 0},
            Rotary(dim=128),
        ),
    ],
)
def test_deepseeks_language_config(inner, expected):
    config = {"model_type": "deepseek_vl_v2", "language_config": inner}
    assert Rotary.from_config(config) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "kimi_k25", "text_config": LATENT | {"model_type": "kimi_k2"}}, DEEPSEEK),
        (
            {"model_type": "llama4", "text_config": {"model_type": "llama", "head_dim": 64}},
            Rotary(5e5, "interleaved", 64),
        ),
        (
            {"model_type": "exaone4_5", "text_config": SIZES | {"model_type": "exaone4_5_text"}},
            Rotary(dim=128),
        ),
        (
            {"model_type": "ovis2_5", "llm_config": {"model_type": "qwen3", "rope_theta": 1e6}},
            Rotary(1e6, dim=128),
        ),
        (
            {"model_type": "fuyu", "patch_size": 30, "rope_theta": 25e3} | SIZES,
            Rotary(25e3, dim=64),
        ),
    ],
)
def test_a_nested_file_agrees_with_its_object(config, expected):
    assert Rotary.from_config(config) == expected
    loaded = _object(config)
    if config["model_type"] == "fuyu":  # In transformers 5.17, its class drops the file's base.
        expected = Rotary(loaded.text_config.rope_parameters["rope_theta"], dim=64)
    assert Rotary.from_config(loaded) == expected


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen2_5_vl", "glm4v"])
def test_a_tower_that_bears_its_parents_type(name):
    tower = TOWER | {"model_type": name}
    got = Rotary.from_config(tower)
    rates = [1e4 ** (-k / 16) for k in range(16)]
    assert (got.layout, got.axes) == ("halves", (0,) * 16 + (1,) * 16)
    assert got.frequencies == pytest.approx(rates * 2)
    loaded = _object({"model_type": name, "vision_config": tower})
    assert Rotary.from_config(loaded.vision_config) == got


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "timm_wrapper", "architecture": "vit_small_patch16_dinov3"}, "timm's code"),
        ({"architecture": "vit_small_patch16_dinov3", "pretrained_cfg": {}}, "timm's code"),
        ({"model_type": "timm_backbone", "backbone": "eva02_tiny_patch14_224"}, "timm's code"),
        ({"model_type": "deimv2", "backbone_config": {"model_type": "dinov3_vit"}}, "try backbone"),
        (
            {"model_type": "clip_vision_model", "patch_size": 14, "rope_theta": 1e4}
            | {"position_embedding_type": "rope"},
            "in transformers, but the config has .'rope_theta'",
        ),
        ({"model_type": "kimi_linear", "mla_use_nope": True} | LATENT, "mla_use_nope"),
        ({"model_type": "RefinedWebModel", "alibi": True} | SIZES, "alibi"),
        ({"model_type": "qwen", "use_dynamic_ntk": True} | SIZES, "use_dynamic_ntk"),
        ({"patch_size": 14} | SIZES, "vision tower"),
    ],
)
def test_a_refusal_gives_the_true_reason(config, message):
    with pytest.raises(ValueError, match=message):
        Rotary.from_config(config)


def test_deepseeks_indexer_against_its_own_code():
    config = LATENT | {"model_type": "deepseek_v32"}
    loaded = _object(config)
    code = importlib.import_module("transformers.models.deepseek_v32.modeling_deepseek_v32")
    x = torch.rand(1, 2, 9, 64)
    tables = code.DeepseekV32RotaryEmbedding(loaded)(x, torch.arange(9)[None])
    expected, _ = code.apply_rotary_pos_emb(x, x, *tables)
    for each in (config, loaded):
        assert Rotary.from_config(each) == DEEPSEEK
        rotary = Rotary.from_config(each, layer_type="indexer")
        torch.testing.assert_close(fastpe.apply_rotary(x, rotary), expected)


V4 = {"model_type": "deepseek_v4", "qk_rope_head_dim": 64}
SPARSE = LATENT | {"model_type": "glm_moe_dsa", "num_hidden_layers": 1}
SPARSE |= {"layer_types": ["deepseek_sparse_attention"]}
WINDOWLESS = {"model_type": "exaone4", "sliding_window": None, "num_hidden_layers": 1}
WINDOWLESS |= {"layer_types": ["full_attention"]}


@pytest.mark.parametrize(
    ("config", "layer_type", "expected"),
    [
        (SPARSE, "indexer", DEEPSEEK),
        (SPARSE, "deepseek_sparse_attention", DEEPSEEK),
        (SPARSE, "indexed_attention", DEEPSEEK),
        (V4, "indexer", Rotary(16e4, "interleaved", 64, first=-64)),
        (V4, "heavily_compressed_attention", Rotary(16e4, "interleaved", 64, first=-64)),
        (V4, "sliding_attention", Rotary(1e4, "interleaved", 64, first=-64)),
        (WINDOWLESS, "full_attention", Rotary(dim=128)),
        ({"model_type": "llama4_text"}, "chunked_attention", Rotary(5e5, "interleaved", 128)),
        ({"model_type": "minimax_m3_vl_text"}, "indexer", Rotary(5e6, dim=128)),
        ({"model_type": "llama"}, "full_attention", Rotary(dim=128)),
    ],
)
def test_a_layer_type_in_a_file_and_its_object(config, layer_type, expected):
    assert Rotary.from_config(config, layer_type=layer_type) == expected
    assert Rotary.from_config(_object(config), layer_type=layer_type) == expected


@pytest.mark.parametrize(
    ("name", "layer_type"),
    [("llama4_text", "full_attention"), ("qwen3_next", "linear_attention"), ("lfm2", "conv")],
)
def test_layers_that_do_not_rotate(name, layer_type):
    with pytest.raises(ValueError, match="no rotary embedding"):
        Rotary.from_config({"model_type": name}, layer_type=layer_type)


@pytest.mark.parametrize(
    ("name", "layer_type"), [("deepseek_v32", "index"), ("cohere2", "global"), ("llama", "indexer")]
)
def test_an_unknown_layer_type(name, layer_type):
    with pytest.raises(ValueError, match=f"{layer_type!r} is unknown"):
        Rotary.from_config({"model_type": name}, layer_type=layer_type)


def test_each_amendment_is_to_a_family_of_the_census():
    assert families.AMENDED.keys() <= families.census()["families"].keys()
