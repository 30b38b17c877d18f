"""Benchmark cases for an add and a rotation under JAX's jit."""

from __future__ import annotations

import importlib
from types import ModuleType

import numpy as np

import fastpe
from fastpe._benchmark.contest import Contest, Setting, installed
from fastpe._call.names import Array

from .inputs import last_tokens


def _inputs(setting: Setting) -> tuple[ModuleType, ModuleType, Array]:
    """Returns the modules `jax` and `jax.numpy`, and x."""
    if not installed("jax"):
        raise ModuleNotFoundError("this benchmark needs JAX: pip install jax")
    jax, jnp = map(importlib.import_module, ("jax", "jax.numpy"))
    x = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, setting.shape), setting.dtype)
    return jax, jnp, x


def add(setting: Setting) -> Contest:
    (jax, jnp, x), (length, width) = _inputs(setting), setting.shape[-2:]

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


def rotary(setting: Setting) -> Contest:
    (jax, jnp, x), (length, width) = _inputs(setting), setting.shape[-2:]
    angles = np.arange(length)[:, None] * 10000.0 ** (np.arange(0, width, 2) / -width)
    cos, sin = (jnp.asarray(wave(angles), x.dtype) for wave in (np.cos, np.sin))

    def by_hand(x: Array, cos: Array, sin: Array) -> Array:
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    ours, plain = jax.jit(fastpe.apply_rotary), jax.jit(by_hand)
    calls = {
        "fastpe": lambda: ours(x).block_until_ready(),
        "JAX": lambda: plain(x, cos, sin).block_until_ready(),
    }
    checked, first = last_tokens(setting.shape)
    exact = fastpe.reference.apply_rotary(x[checked], offset=first)
    return Contest(calls, 2 * x.nbytes, exact, checked, method="host")
