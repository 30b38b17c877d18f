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


def _case(
    setting: Setting, prepare: Callable[[Array, Array], Callable[[], Array]], **sizes: int
) -> Contest:
    torch = pytorch()
    if not installed("transformers"):
        raise ModuleNotFoundError("this benchmark needs transformers: pip install transformers")
    transformers = importlib.import_module("transformers")
    plain = transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(**_SIZES | sizes), dtype=getattr(torch, setting.dtype)
    )
    plain = plain.to(setting.device).eval().requires_grad_(False)
    patched = copy.deepcopy(plain, {id(each): each for each in plain.parameters()})
    fastpe.hf.patch(patched)
    ids = torch.randint(_SIZES["vocab_size"], setting.shape, device=setting.device)
    calls = {"fastpe": prepare(patched, ids), "unpatched": prepare(plain, ids)}
    bytes_moved = sum(each.nbytes for each in plain.parameters())
    return Contest(calls, bytes_moved, values(calls["unpatched"]()), method="events")


def prefill(setting: Setting) -> Contest:
    return _case(setting, lambda model, ids: lambda: model(ids, logits_to_keep=1).logits)


def tables(setting: Setting) -> Contest:
    """Builds a case for the rotary module alone, which computes cos and sin once in each step."""

    def prepare(model: Array, ids: Array) -> Callable[[], Array]:
        x = model.model.embed_tokens(ids)
        positions = pytorch().arange(ids.shape[1], device=ids.device).expand(ids.shape)
        return lambda: model.model.rotary_emb(x, positions)[1]

    case = _case(setting, prepare, num_hidden_layers=1)
    return replace(case, bytes_moved=2 * case.contenders["unpatched"]().nbytes)


def decoding(setting: Setting) -> Contest:
    """Builds a case that decodes the last token, with the tokens before it in the cache."""

    def prepare(model: Array, ids: Array) -> Callable[[], Array]:
        cache = model(ids, logits_to_keep=1).past_key_values

        def step() -> Array:
            cache.crop(-1)
            return model(ids[:, -1:], past_key_values=cache).logits

        return step

    return _case(setting, prepare)
