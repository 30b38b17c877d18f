"""Benchmark cases for the models of diffusers and timm, patched and not.

A shape is (batch, tokens, heads, channels), except where a case says otherwise. The weights are
random, which does not affect the time.
"""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

import fastpe
from fastpe._benchmark.contest import Contest, Setting, installed, pytorch, values
from fastpe._call.names import Array
from fastpe._torch import redirect

from .inputs import random


def _library(path: str) -> ModuleType:
    name = path.partition(".")[0]
    if not installed(name):
        raise ModuleNotFoundError(f"this benchmark needs {name}: pip install {name}")
    return importlib.import_module(path)


def _of_diffusers(name: str) -> ModuleType:
    return _library(f"diffusers.models.transformers.transformer_{name}")


def _case(
    setting: Setting, plain: Any, call: Callable[[Any], Array], bytes_moved: int = 0
) -> Contest:
    plain = plain.to(setting.device, getattr(pytorch(), setting.dtype)).eval().requires_grad_(False)
    patched = copy.deepcopy(plain, {id(each): each for each in plain.parameters()})
    fastpe.hf.patch(patched)
    calls = {"fastpe": lambda: call(patched), "unpatched": lambda: call(plain)}
    bytes_moved += sum(each.nbytes for each in plain.parameters())
    return Contest(calls, bytes_moved, values(call(plain)), method="events")


def _cos_and_sin(setting: Setting, *shape: int) -> list[Array]:
    """Returns float32 tables that repeat each pair's value, as these models' tables do."""
    angles = random(setting._replace(dtype="float32"), *shape[:-1], shape[-1] // 2)
    return [each.repeat_interleave(2, -1) for each in (angles.cos(), angles.sin())]


def _rotation(setting: Setting, rotate: Callable[..., Array], x: Array, **more: object) -> Contest:
    """Builds a case for a layer whose `forward` is `rotate`, with the attributes `more`."""
    layer = type("Rotation", (pytorch().nn.Module,), {"forward": rotate})()
    vars(layer).update(more)
    return _case(setting, layer, lambda each: each(x), 2 * x.nbytes)


def flux_rotation(setting: Setting) -> Contest:
    _of_diffusers("flux")
    tables = _cos_and_sin(setting, setting.shape[1], setting.shape[3])

    def rotate(_layer: object, x: Array) -> Array:
        from diffusers.models.embeddings import apply_rotary_emb

        return apply_rotary_emb(x, tables, sequence_dim=1)

    return _rotation(setting, rotate, random(setting, *setting.shape))


def flux_tables(setting: Setting) -> Contest:
    """Builds a case for Flux's rotary module alone. The shape is the number of tokens."""
    sizes = {"num_layers": 1, "num_single_layers": 0, "num_attention_heads": 1}
    model = _of_diffusers("flux").FluxTransformer2DModel(**sizes)
    ids = pytorch().randint(64, (*setting.shape, 3), device=setting.device).float()
    case = _case(setting, model, lambda each: each.pos_embed(ids)[1])
    return replace(case, bytes_moved=2 * case.contenders["unpatched"]().nbytes)


def qwen_image_rotation(setting: Setting) -> Contest:
    _of_diffusers("qwenimage")
    cos, sin = _cos_and_sin(setting, setting.shape[1], setting.shape[3])
    table = pytorch().complex(cos[:, ::2], sin[:, ::2])

    def rotate(_layer: object, x: Array) -> Array:
        from diffusers.models.transformers.transformer_qwenimage import apply_rotary_emb_qwen

        return apply_rotary_emb_qwen(x, table, use_real=False)

    return _rotation(setting, rotate, random(setting, *setting.shape))


def wan_rotation(setting: Setting) -> Contest:
    processor = _of_diffusers("wan").WanAttnProcessor()
    tables = _cos_and_sin(setting, 1, setting.shape[1], 1, setting.shape[3])

    def rotate(_layer: object, x: Array) -> Array:
        # Wan defines its function inside the processor's call, so it is made here in the same way.
        host = type(processor).__call__
        host = getattr(redirect.wrapper_of(host), "own", host)
        constants = host.__code__.co_consts
        code = next(c for c in constants if getattr(c, "co_name", "") == "apply_rotary_emb")
        return FunctionType(code, host.__globals__)(x, *tables)

    return _rotation(setting, rotate, random(setting, *setting.shape), processor=processor)


def timm_rotation(setting: Setting) -> Contest:
    """Builds a case that rotates the queries in a fused projection, without the class token."""
    _library("timm.layers")
    batch, tokens, heads, channels = setting.shape
    x = random(setting, batch, 1 + tokens, 3, heads, channels)[:, 1:, 0].transpose(1, 2)
    table = pytorch().cat(_cos_and_sin(setting, tokens, channels)[::-1], -1).to(x.dtype)

    def rotate(_layer: object, x: Array) -> Array:
        from timm.layers import apply_rot_embed_cat

        return apply_rot_embed_cat(x, table)

    return _rotation(setting, rotate, x)


def timm_model(setting: Setting) -> Contest:
    """Builds a case for EVA-02 Small. The shape is (batch, patches along a side of the image)."""
    batch, side = setting.shape[0], 14 * setting.shape[1]
    model = _library("timm").create_model("eva02_small_patch14_224", img_size=side)
    images = random(setting, batch, 3, side, side)
    return _case(setting, model, lambda each: each.forward_features(images))


def flux_block(setting: Setting) -> Contest:
    """Builds a case for a double-stream block, in which an eighth of the tokens are text."""
    batch, tokens, heads, channels = setting.shape
    width, text = heads * channels, max(tokens // 8, 1)
    block = _of_diffusers("flux").FluxTransformerBlock(width, heads, channels)
    inputs = [random(setting, batch, count, width) for count in (tokens - text, text)]
    inputs += [random(setting, batch, width), _cos_and_sin(setting, tokens, channels)]
    return _case(setting, block, lambda each: each(*inputs)[1])


def wan_block(setting: Setting) -> Contest:
    """Builds a case for a block with the proportions of Wan 1.3B, and 512 tokens of text."""
    batch, tokens, heads, channels = setting.shape
    width = heads * channels
    block = _of_diffusers("wan").WanTransformerBlock(width, width * 35 // 6, heads)
    inputs = [random(setting, batch, count, width) for count in (tokens, 512, 6)]
    inputs.append(_cos_and_sin(setting, 1, tokens, 1, channels))
    return _case(setting, block, lambda each: each(*inputs))
