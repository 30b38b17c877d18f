"""Arguments that some default configs need before they build a model with a rotation."""

import copy

from transformers import PreTrainedConfig

_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
_INDEX = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEX |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_V4 = {"share": ("partial_rotary_factor", "qk_rope_head_dim/head_dim", 0.125), "rope": {}}
_LAYERS = ["full_attention", "sliding_attention"]
_DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 10000.0}

#: These arguments switch on a rotation that is off by default.
SWITCHES = {
    "esm": {"position_embedding_type": "rotary"},
    "granitemoehybrid": {"position_embedding_type": "rope"},
    "seamless_m4t": {"position_embeddings_type": "rotary"},
    "wav2vec2-bert": {"position_embeddings_type": "rotary"},
    "wav2vec2-conformer": {"position_embeddings_type": "rotary"},
    "zamba2": {"use_mem_rope": True},
}
_MISSING = {
    "bamba": {"attn_layer_indices": [0]},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "cohere_compass_text": {"rope_parameters": dict.fromkeys(_LAYERS, _DEFAULT_ROPE)},
    "dbrx": {"attn_config": {"rope_theta": 10000.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 32},
    "diffusion_gemma_text": _EXPERTS,
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": 33},
    "glm4v_moe_text": {"head_dim": 128},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "granitemoehybrid": {"layer_types": ["attention"] * 32},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["full_attention"] * 32},
    "ministral": {"head_dim": 128},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 8},
    "qwen4_exp_text": _INDEX,
}

#: Fields of a `Layer` that changing one key at a time cannot reveal, by model type and layer type.
#: The probe checks them like all other fields.
HINTS = {
    ("deepseek_v4", "main"): _V4,
    ("deepseek_v4", "compress"): _V4 | {"implied": {"attention_factor": 1.0}},
    ("ernie4_5_vl_moe_text", ""): {"width": ("head_dim", "hidden_size/num_attention_heads")},
    ("mimo_v2_flash", "full_attention"): {"share": (0.334,)},
    ("mimo_v2_flash", "sliding_attention"): {"share": (0.334,)},
    ("minimax_m2", ""): {"share": ("partial_rotary_factor", "rotary_dim/head_dim", 1.0)},
    ("mistral4", ""): {"width": ("qk_rope_head_dim",), "share": ()},
}


def arguments(model_type: str) -> dict:
    return copy.deepcopy(_MISSING.get(model_type, {}) | SWITCHES.get(model_type, {}))


def config(config_class: type, **changes: object) -> PreTrainedConfig:
    return config_class(**arguments(config_class.model_type) | changes)
