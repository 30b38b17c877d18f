"""Benchmark cases for a whole language model, patched and not. A shape is (batch, length)."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from dataclasses import replace

import fastpe
from fastpe._benchmark.contest import Contest, Setting, installed, pytorch, values
from fastpe._call.names import Array

#: These are the sizes of SmolLM2-135M. The weights are random, which does not affect the time.
_SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
_SIZES |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}


#: These are the layers of Qwen3-0.6B, Gemma 3 1B and OLMo 2 1B, with their config's class. Four of
#: them outgrow a processor's cache, as a whole model does.
_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_NORMED = {
    "Qwen3Config": (1024, 3072, 16, 8, 128),
    "Gemma3TextConfig": (1152, 6912, 4, 1, 256),
    "Olmo2Config": (2048, 8192, 16, 16, 128),
}
_Prepare = Callable[[Array, Array], Callable[[], Array]]


def _case(
    setting: Setting, prepare: _Prepare, config: str = "LlamaConfig", **sizes: int
) -> Contest:
    torch = pytorch()
    if not installed("transformers"):
        raise ModuleNotFoundError("this benchmark needs transformers: pip install transformers")
    transformers, sizes = importlib.import_module("transformers"), _SIZES | sizes
    plain = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, config)(**sizes), dtype=getattr(torch, setting.dtype)
    )
    plain = plain.to(setting.device).eval().requires_grad_(False)
    patched = copy.deepcopy(plain, {id(each): each for each in plain.parameters()})
    fastpe.hf.patch(patched)
    ids = torch.randint(sizes["vocab_size"], setting.shape, device=setting.device)
    calls = {"fastpe": prepare(patched, ids), "unpatched": prepare(plain, ids)}
    bytes_moved = sum(each.nbytes for each in plain.parameters())
    return Contest(calls, bytes_moved, values(calls["unpatched"]()), method="events")


def _prefill(model: Array, ids: Array) -> Callable[[], Array]:
    return lambda: model(ids, logits_to_keep=1).logits


def prefill(setting: Setting) -> Contest:
    return _case(setting, _prefill)


def tables(setting: Setting) -> Contest:
    """Builds a case for the rotary module alone, which computes cos and sin once in each step."""

    def prepare(model: Array, ids: Array) -> Callable[[], Array]:
        x = model.model.embed_tokens(ids)
        positions = pytorch().arange(ids.shape[1], device=ids.device).expand(ids.shape)
        return lambda: model.model.rotary_emb(x, positions)[1]

    case = _case(setting, prepare, num_hidden_layers=1)
    return replace(case, bytes_moved=2 * case.contenders["unpatched"]().nbytes)


def _decoding(model: Array, ids: Array) -> Callable[[], Array]:
    """Decodes the last token, with the tokens before it in the cache."""
    cache = model(ids, logits_to_keep=1).past_key_values

    def step() -> Array:
        cache.crop(-1)
        return model(ids[:, -1:], past_key_values=cache).logits

    return step


def decoding(setting: Setting) -> Contest:
    return _case(setting, _decoding)


def normed_sizes(config: str) -> dict[str, int]:
    sizes = dict(zip(_KEYS, _NORMED[config], strict=True))
    return sizes | {"num_hidden_layers": 4, "vocab_size": 64, "pad_token_id": 0, "eos_token_id": 1}


def normed_layers(config: str, setting: Setting) -> Contest:
    """Builds a case for layers that norm q and k. One token is decoded after 256 cached ones."""
    sizes = normed_sizes(config)
    if setting.shape[1] > 1:
        return _case(setting, _prefill, config, **sizes)
    return _case(setting._replace(shape=(setting.shape[0], 257)), _decoding, config, **sizes)
