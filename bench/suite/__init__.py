"""The cases behind the published results, which `fastpe bench` finds in a checkout."""

from __future__ import annotations

import functools

from fastpe._benchmark.contest import Builder

from . import dropout, exported, features, jax, models, norms, rotations, sequences, tokens, vision
from .settings import SUITES as SUITES
from .settings import SWEEPS as SWEEPS

_BATCH, _LONGER, _TOKEN, _POINTS = (32, 512, 768), (32, 1024, 768), (1, 1, 512), (262144, 3)
_HEADS, _QWEN = (1, 32, 4096, 128), (1, 512, 16, 128)

OPERATIONS = {
    "add": Builder(sequences.add, _BATCH, any_rank=True),
    "add-after-matmul": Builder(sequences.add_after_matmul, _BATCH, any_rank=True),
    "add-channels-first": Builder(sequences.add_channels_first, _BATCH, any_rank=True),
    "add-jax": Builder(jax.add, _BATCH, any_rank=True),
    "image": Builder(sequences.channels_first, (16, 256, 64, 64)),
    "audio": Builder(sequences.channels_first, (16, 384, 1500)),
    "padded": Builder(sequences.padded, _LONGER),
    "packed": Builder(sequences.packed, _LONGER),
    "learned": Builder(sequences.learned, _LONGER),
    "grid": Builder(sequences.grid, _LONGER),
    "concat": Builder(sequences.concat, _BATCH),
    "embed": Builder(sequences.embed, _BATCH),
    "dropout": Builder(dropout.forward, _BATCH),
    "encode": Builder(sequences.encode, (32768, 1024)),
    "rotary": Builder(rotations.rotary, _HEADS),
    "rotary-axes": Builder(rotations.rotary_axes, _HEADS),
    "rotary-given": Builder(rotations.rotary_given, _HEADS),
    "rotary-channels": Builder(rotations.rotary_channels, _HEADS),
    "rotary-strided": Builder(rotations.rotary_strided, _HEADS),
    "rotary-transposed": Builder(rotations.rotary_transposed, (1, 512, 32, 128)),
    "rotary-norm": Builder(norms.forward, _QWEN),
    "gaussian": Builder(features.gaussian, (*_POINTS, 256)),
    "nerf": Builder(features.nerf, (*_POINTS, 10)),
    "train-add": Builder(sequences.train_add, _BATCH),
    "train-embed": Builder(sequences.train_embed, _BATCH),
    "train-dropout": Builder(dropout.training, (16, 256, 512)),
    "train-converted": Builder(dropout.converted, (300, 12, 512)),
    "train-transformer": Builder(dropout.training_step, (16, 128, 256)),
    "train-rotary-norm": Builder(norms.training, _QWEN),
    "train-gaussian": Builder(features.train_gaussian, (*_POINTS, 256)),
    "train-nerf": Builder(features.train_nerf, (*_POINTS, 10)),
    "llama-prefill": Builder(models.prefill, (1, 256)),
    "llama-decoding": Builder(models.decoding, (1, 256)),
    "llama-tables": Builder(models.tables, (1, 256)),
    "qwen3-layers": Builder(functools.partial(models.normed_layers, "Qwen3Config"), (1, 512)),
    "gemma3-layers": Builder(functools.partial(models.normed_layers, "Gemma3TextConfig"), (1, 512)),
    "olmo2-layers": Builder(functools.partial(models.normed_layers, "Olmo2Config"), (1, 512)),
    "onnx-add": Builder(exported.add, (1, 512, 512), any_rank=True),
    "onnx-add-unbounded": Builder(exported.add_unbounded, (1, 512, 512), any_rank=True),
    "onnx-rotary": Builder(exported.rotary, (1, 8, 512, 64)),
    "onnx-gaussian": Builder(exported.gaussian, (4096, 3, 256)),
    "onnx-nerf": Builder(exported.nerf, (16384, 3, 10)),
    "flux-rotation": Builder(vision.flux_rotation, (1, 4608, 24, 128)),
    "flux-tables": Builder(vision.flux_tables, (4608,)),
    "qwen-image-rotation": Builder(vision.qwen_image_rotation, (1, 4096, 24, 128)),
    "wan-rotation": Builder(vision.wan_rotation, (1, 8192, 12, 128)),
    "timm-rotation": Builder(vision.timm_rotation, (8, 256, 6, 64)),
    "timm-model": Builder(vision.timm_model, (4, 16)),
    "flux-block": Builder(vision.flux_block, (1, 256, 24, 128)),
    "wan-block": Builder(vision.wan_block, (1, 512, 12, 128)),
    "add-token": Builder(tokens.add, _TOKEN),
    "learned-token": Builder(tokens.learned, _TOKEN),
    "learned-module-token": Builder(tokens.learned_module, _TOKEN),
    "offsets-token": Builder(tokens.offsets, (4, 1, 512)),
    "embed-token": Builder(tokens.embed, _TOKEN),
    "timestep-token": Builder(tokens.timesteps, (2, 320)),
    "gaussian-token": Builder(tokens.gaussian, (4, 3, 256)),
    "grid-token": Builder(tokens.grid, (1, 16, 256)),
    "module-token": Builder(tokens.module, (1, 4, 512)),
    "gradient-token": Builder(tokens.with_gradient, _TOKEN),
    "rotary-token": Builder(tokens.rotary, (1, 32, 1, 128)),
    "rotary-positions-token": Builder(tokens.rotary_positions, (1, 32, 1, 128)),
    "rotary-qk-token": Builder(tokens.rotary_pair, (1, 32, 1, 128)),
    "rotary-norm-token": Builder(norms.forward, (1, 1, 16, 128)),
    "rotary-dynamic-token": Builder(tokens.rotary_dynamic, (1, 32, 1, 128)),
    "new-length-token": Builder(tokens.new_length, (1, 2, 64)),
    "compiled-token": Builder(tokens.in_compiled, (1, 4, 512)),
}
