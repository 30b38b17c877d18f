"""Tiny seeded transformers models, with weights large enough for positions to matter."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from census import completions

VOCABULARY = 50
_SIZES = {
    **dict.fromkeys(("hidden_size", "n_embd"), 64),
    **dict.fromkeys(("num_hidden_layers", "n_layer"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head"), 4),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"), 32),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "kv_channels", "q_lora_rank", "kv_lora_rank", "v_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"), 8),
    **dict.fromkeys(("n_group", "topk_group", "pad_token_id", "bos_token_id", "eos_token_id"), 1),
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": VOCABULARY,
    "initializer_range": 0.2,
}
_TWO_TYPES = {"layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def _sections(*sizes):
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": list(sizes),
        }
    }


FAMILIES = {
    **{
        name: {}
        for name in (
            "llama",
            "mistral",
            "mixtral",
            "qwen2",
            "qwen3",
            "qwen3_moe",
            "gemma",
            "gemma2",
            "phi",
            "phi3",
            "gpt_neox",
            "stablelm",
            "persimmon",
            "cohere",
            "glm4",
            "helium",
            "ernie4_5",
            "olmo2",
            "granite",
            "starcoder2",
            "nanochat",
            "falcon",
            "gpt_oss",
            "apertus",
            "smollm3",
            "gptj",
        )
    },
    "cohere2": _TWO_TYPES,
    "gemma3_text": _TWO_TYPES,
    "modernbert": _TWO_TYPES,
    "olmo3": _TWO_TYPES | {"rope_scaling": _YARN},
    "gemma4_text": _TWO_TYPES | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY},
    "llama4_text": {"attn_temperature_tuning": False},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "qwen2_vl_text": _sections(2, 3, 3),
    "qwen3_vl_text": _sections(4, 2, 2),
    "glm4v_text": _sections(2, 3, 3),
}


def config(name, **changes):
    known = {field.name for field in dataclasses.fields(CONFIG_MAPPING[name])}
    sizes = {key: value for key, value in _SIZES.items() if key in known}
    return completions.config(CONFIG_MAPPING[name], **sizes | FAMILIES.get(name, {}) | changes)


def model(name="llama", **changes):
    torch.manual_seed(0)
    auto = AutoModelForCausalLM if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModel
    return auto.from_config(config(name, **changes)).eval()


def tokens(batch=2, length=9):
    return torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1))
