"""The benchmark case for adding an encoding under JAX's jit."""

from __future__ import annotations

import importlib

import numpy as np

import fastpe
from fastpe._benchmark.contest import Contest, Setting, installed
from fastpe._call.names import Array

from .inputs import last_tokens


def add(setting: Setting) -> Contest:
    if not installed("jax"):
        raise ModuleNotFoundError("this benchmark needs JAX: pip install jax")
    jax, jnp = map(importlib.import_module, ("jax", "jax.numpy"))
    *_, length, width = setting.shape
    x = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, setting.shape), setting.dtype)

    def table() -> Array:
        angles = jnp.arange(length)[:, None] * 10000.0 ** (jnp.arange(0, width, 2) / -width)
        both = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        return both.reshape(length, -1)[:, :width].astype(x.dtype)

    pe, ours = table(), jax.jit(fastpe.add_positional)
    plain, building = jax.jit(lambda a, b: a + b), jax.jit(lambda a: a + table())
    calls = {
        "fastpe": lambda: ours(x).block_until_ready(),
        "JAX": lambda: plain(x, pe).block_until_ready(),
        "build-then-add": lambda: building(x).block_until_ready(),
    }
    checked, first = last_tokens(setting.shape)
    exact = fastpe.reference.add_positional(x[checked], offset=first)
    return Contest(calls, 2 * x.nbytes, exact, checked, method="host")
