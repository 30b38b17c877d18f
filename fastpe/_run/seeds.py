"""Turns the `seed` argument of a call with dropout into a 0-d array, drawing one if need be.

This happens in the public function, outside any recording or operator. Those then depend on their
arguments alone, and PyTorch sees the draw as one of its own random operations. That is why
`torch.manual_seed`, checkpointing, `vmap`, `torch.compile` and CUDA graphs all work with it.
"""

from __future__ import annotations

import secrets
import sys

import numpy as np

from fastpe_kernels.cuda import driver

from .._arrays.registry import find, is_jax, is_tensor
from .._call import tracing, values
from .._call.names import Array


def _signed(seed: int) -> int:
    return seed - 2**64 if seed >= 2**63 else seed


def as_array(seed: Array, like: Array, *others: Array) -> Array:
    """Returns the seed of a call whose result is like `like`. `others` are its other arrays."""
    if seed is None:
        if is_tensor(like):
            return sys.modules["torch"].randint(2**63 - 1, (), device=like.device)
        if tracing.is_proxy(like, *others):  # The fx graph calls the public function again.
            return None
        if any(map(is_jax, (like, *others))):
            raise ValueError("seed is None, but JAX has no generator of its own: pass a key")
        if (library := find(like)) and driver.capturing(library.stream(like)):
            raise ValueError(
                "seed is None, but a CUDA graph would repeat one mask at every replay: pass a 0-d "
                "array on the GPU as seed, and change it between replays"
            )
        seed = secrets.randbits(64)
    if not values.is_integer(seed):
        return seed  # It is checked with the call's other arrays.
    if not -(2**63) <= (seed := values.integer("seed", seed)) < 2**64:
        raise ValueError(f"seed is {seed}, but must fit in 64 bits")
    if is_tensor(like):
        torch = sys.modules["torch"]
        return torch.full((), _signed(seed), dtype=torch.int64, device=like.device)
    return np.array(_signed(seed), np.int64)


def key(seed: Array) -> int:
    """Returns the 64 bits of a seed that is on the host, as a signed word."""
    return _signed(seed.item())
