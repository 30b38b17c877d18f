"""The operations that `fastpe bench --op` can time, and the function that builds each case."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ..settings import Setting
from . import dropout, exported, features, jax, models, norms, rotations, sequences, tokens, vision
from .case import Case


class CaseFactory(NamedTuple):
    """How to build the cases of one operation, and which shapes it accepts."""

    build: Callable[[Setting], Case]
    #: The shape to use if none is given.
    shape: tuple[int, ...]
    #: Whether a shape may have any number of batch axes.
    any_rank: bool = False


#: This many elements take 64 GiB in float32, and a case holds several such arrays.
MAX_ELEMENTS = 2**34

_BATCH, _LONGER, _TOKEN, _POINTS = (32, 512, 768), (32, 1024, 768), (1, 1, 512), (262144, 3)
_HEADS, _QWEN = (1, 32, 4096, 128), (1, 512, 16, 128)

OPERATIONS = {
    "add": CaseFactory(sequences.add, _BATCH, any_rank=True),
    "add-after-matmul": CaseFactory(sequences.add_after_matmul, _BATCH, any_rank=True),
    "add-channels-first": CaseFactory(sequences.add_channels_first, _BATCH, any_rank=True),
    "add-jax": CaseFactory(jax.add, _BATCH, any_rank=True),
    "image": CaseFactory(sequences.channels_first, (16, 256, 64, 64)),
    "audio": CaseFactory(sequences.channels_first, (16, 384, 1500)),
    "padded": CaseFactory(sequences.padded, _LONGER),
    "packed": CaseFactory(sequences.packed, _LONGER),
    "learned": CaseFactory(sequences.learned, _LONGER),
    "grid": CaseFactory(sequences.grid, _LONGER),
    "concat": CaseFactory(sequences.concat, _BATCH),
    "embed": CaseFactory(sequences.embed, _BATCH),
    "dropout": CaseFactory(dropout.forward, _BATCH),
    "encode": CaseFactory(sequences.encode, (32768, 1024)),
    "rotary": CaseFactory(rotations.rotary, _HEADS),
    "rotary-axes": CaseFactory(rotations.rotary_axes, _HEADS),
    "rotary-given": CaseFactory(rotations.rotary_given, _HEADS),
    "rotary-channels": CaseFactory(rotations.rotary_channels, _HEADS),
    "rotary-strided": CaseFactory(rotations.rotary_strided, _HEADS),
    "rotary-transposed": CaseFactory(rotations.rotary_transposed, (1, 512, 32, 128)),
    "rotary-norm": CaseFactory(norms.forward, _QWEN),
    "gaussian": CaseFactory(features.gaussian, (*_POINTS, 256)),
    "nerf": CaseFactory(features.nerf, (*_POINTS, 10)),
    "train-add": CaseFactory(sequences.train_add, _BATCH),
    "train-embed": CaseFactory(sequences.train_embed, _BATCH),
    "train-dropout": CaseFactory(dropout.training, (16, 256, 512)),
    "train-transformer": CaseFactory(dropout.training_step, (16, 128, 256)),
    "train-rotary-norm": CaseFactory(norms.training, _QWEN),
    "train-gaussian": CaseFactory(features.train_gaussian, (*_POINTS, 256)),
    "train-nerf": CaseFactory(features.train_nerf, (*_POINTS, 10)),
    "llama-prefill": CaseFactory(models.prefill, (1, 256)),
    "llama-decoding": CaseFactory(models.decoding, (1, 256)),
    "llama-tables": CaseFactory(models.tables, (1, 256)),
    "onnx-add": CaseFactory(exported.add, (1, 512, 512), any_rank=True),
    "onnx-add-unbounded": CaseFactory(exported.add_unbounded, (1, 512, 512), any_rank=True),
    "onnx-rotary": CaseFactory(exported.rotary, (1, 8, 512, 64)),
    "onnx-gaussian": CaseFactory(exported.gaussian, (4096, 3, 256)),
    "onnx-nerf": CaseFactory(exported.nerf, (16384, 3, 10)),
    "flux-rotation": CaseFactory(vision.flux_rotation, (1, 4608, 24, 128)),
    "flux-tables": CaseFactory(vision.flux_tables, (4608,)),
    "qwen-image-rotation": CaseFactory(vision.qwen_image_rotation, (1, 4096, 24, 128)),
    "wan-rotation": CaseFactory(vision.wan_rotation, (1, 8192, 12, 128)),
    "timm-rotation": CaseFactory(vision.timm_rotation, (8, 256, 6, 64)),
    "timm-model": CaseFactory(vision.timm_model, (4, 16)),
    "flux-block": CaseFactory(vision.flux_block, (1, 256, 24, 128)),
    "wan-block": CaseFactory(vision.wan_block, (1, 512, 12, 128)),
    "add-token": CaseFactory(tokens.add, _TOKEN),
    "learned-token": CaseFactory(tokens.learned, _TOKEN),
    "learned-module-token": CaseFactory(tokens.learned_module, _TOKEN),
    "offsets-token": CaseFactory(tokens.offsets, (4, 1, 512)),
    "embed-token": CaseFactory(tokens.embed, _TOKEN),
    "timestep-token": CaseFactory(tokens.timesteps, (2, 320)),
    "gaussian-token": CaseFactory(tokens.gaussian, (4, 3, 256)),
    "grid-token": CaseFactory(tokens.grid, (1, 16, 256)),
    "module-token": CaseFactory(tokens.module, (1, 4, 512)),
    "gradient-token": CaseFactory(tokens.with_gradient, _TOKEN),
    "rotary-token": CaseFactory(tokens.rotary, (1, 32, 1, 128)),
    "rotary-positions-token": CaseFactory(tokens.rotary_positions, (1, 32, 1, 128)),
    "rotary-qk-token": CaseFactory(tokens.rotary_pair, (1, 32, 1, 128)),
    "rotary-norm-token": CaseFactory(norms.forward, (1, 1, 16, 128)),
    "rotary-dynamic-token": CaseFactory(tokens.rotary_dynamic, (1, 32, 1, 128)),
    "new-length-token": CaseFactory(tokens.new_length, (1, 2, 64)),
    "compiled-token": CaseFactory(tokens.in_compiled, (1, 4, 512)),
}


def prepare(setting: Setting) -> Case:
    """Checks the setting's shape, and builds its inputs and contenders."""
    build, usual, any_rank = OPERATIONS[setting.operation]
    if len(setting.shape) != len(usual) and not (any_rank and len(setting.shape) >= 2):
        raise ValueError(
            f"shape is {setting.shape}, but {setting.operation} needs one like {usual}"
        )
    if math.prod(setting.shape) > MAX_ELEMENTS:
        raise ValueError(f"shape is {setting.shape}, but its product must be at most 2**34")
    return build(setting)
