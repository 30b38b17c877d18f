"""What `fastpe bench --op` can time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ..settings import Setting
from . import features, jax, models, rotations, sequences, tokens
from .contest import Contest


class Entry(NamedTuple):
    build: Callable[[Setting], Contest]
    #: The default.
    shape: tuple[int, ...]
    #: Whether a shape may have any number of batch axes.
    any_rank: bool = False


#: 64 GiB in float32, and a contest holds several such arrays.
MAX_ELEMENTS = 2**34

_BATCH, _LONGER, _TOKEN, _POINTS = (32, 512, 768), (32, 1024, 768), (1, 1, 512), (262144, 3)
_HEADS = (1, 32, 4096, 128)

OPERATIONS = {
    "add": Entry(sequences.add, _BATCH, any_rank=True),
    "add-after-matmul": Entry(sequences.add_after_matmul, _BATCH, any_rank=True),
    "add-channels-first": Entry(sequences.add_channels_first, _BATCH, any_rank=True),
    "add-jax": Entry(jax.add, _BATCH, any_rank=True),
    "image": Entry(sequences.channels_first, (16, 256, 64, 64)),
    "audio": Entry(sequences.channels_first, (16, 384, 1500)),
    "padded": Entry(sequences.padded, _LONGER),
    "packed": Entry(sequences.packed, _LONGER),
    "learned": Entry(sequences.learned, _LONGER),
    "grid": Entry(sequences.grid, _LONGER),
    "concat": Entry(sequences.concat, _BATCH),
    "embed": Entry(sequences.embed, _BATCH),
    "encode": Entry(sequences.encode, (32768, 1024)),
    "rotary": Entry(rotations.rotary, _HEADS),
    "rotary-axes": Entry(rotations.of_axes, _HEADS),
    "rotary-given": Entry(rotations.given, _HEADS),
    "rotary-transposed": Entry(rotations.rotary_transposed, (1, 512, 32, 128)),
    "gaussian": Entry(features.gaussian, (*_POINTS, 256)),
    "nerf": Entry(features.nerf, (*_POINTS, 10)),
    "train-add": Entry(sequences.train_add, _BATCH),
    "train-embed": Entry(sequences.train_embed, _BATCH),
    "train-gaussian": Entry(features.train_gaussian, (*_POINTS, 256)),
    "train-nerf": Entry(features.train_nerf, (*_POINTS, 10)),
    "llama-prefill": Entry(models.prefill, (1, 256)),
    "llama-decoding": Entry(models.decoding, (1, 256)),
    "add-token": Entry(tokens.add, _TOKEN),
    "learned-token": Entry(tokens.learned, _TOKEN),
    "learned-module-token": Entry(tokens.learned_module, _TOKEN),
    "offsets-token": Entry(tokens.offsets, (4, 1, 512)),
    "embed-token": Entry(tokens.embed, _TOKEN),
    "timestep-token": Entry(tokens.timesteps, (2, 320)),
    "gaussian-token": Entry(tokens.gaussian, (4, 3, 256)),
    "grid-token": Entry(tokens.grid, (1, 16, 256)),
    "module-token": Entry(tokens.module, (1, 4, 512)),
    "gradient-token": Entry(tokens.with_gradient, _TOKEN),
    "rotary-token": Entry(tokens.rotary, (1, 32, 1, 128)),
    "rotary-positions-token": Entry(tokens.rotary_positions, (1, 32, 1, 128)),
    "rotary-qk-token": Entry(tokens.rotary_pair, (1, 32, 1, 128)),
    "rotary-dynamic-token": Entry(tokens.rotary_dynamic, (1, 32, 1, 128)),
    "new-length-token": Entry(tokens.new_length, (1, 2, 64)),
    "compiled-token": Entry(tokens.in_compiled, (1, 4, 512)),
}


def prepare(setting: Setting) -> Contest:
    build, usual, any_rank = OPERATIONS[setting.operation]
    if len(setting.shape) != len(usual) and not (any_rank and len(setting.shape) >= 2):
        raise ValueError(
            f"shape is {setting.shape}, but {setting.operation} needs one like {usual}"
        )
    if math.prod(setting.shape) > MAX_ELEMENTS:
        raise ValueError(f"shape is {setting.shape}, but its product must be at most 2**34")
    return build(setting)
