"""Reads the config of an encoding of tiny-cuda-nn, whose strings may be in any case."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .._call import values

GRIDS = ("HashGrid", "DenseGrid", "Grid")
#: The keys of a grid, with their defaults. "resolutions" is fastpe's own.
_OF_GRIDS = {
    "type": None,
    "n_levels": None,
    "n_features": None,
    "n_features_per_level": 2,
    "log2_hashmap_size": 19,
    "base_resolution": 16,
    "per_level_scale": None,
    "interpolation": "Linear",
    "hash": "CoherentPrime",
    "resolutions": None,
}


def _named(key: str, value: object, known: Collection[str]) -> str:
    spelled = {each.lower(): each for each in known}.get(str(value).lower(), value)
    return values.choice(f"the config's {key!r}", spelled, known)


def otype(config: Mapping[str, Any], known: Collection[str], default: str | None = None) -> str:
    """Returns which of the `known` types of encoding the config names."""
    if not isinstance(config, Mapping):
        raise TypeError(f"the config must be a dict, not {type(config).__name__}")
    return _named("otype", config.get("otype", default), known)


def with_defaults(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config's options, and refuses any key that has no default."""
    if unknown := [key for key in config if key != "otype" and key not in defaults]:
        raise ValueError(
            f"the config has {', '.join(map(repr, unknown))}, but fastpe knows only "
            f"{', '.join(map(repr, defaults))} for this encoding: check the spelling, or remove it"
        )
    return {key: config.get(key, default) for key, default in defaults.items()}


def _levels(given: dict[str, Any], features: int) -> int:
    if given["n_features"] is None:
        return 16 if given["n_levels"] is None else values.fixed("n_levels", given["n_levels"], 1)
    levels, rest = divmod(values.fixed("n_features", given["n_features"], 1), features)
    if rest or given["n_levels"] is not None:
        raise ValueError(
            f"n_features is {given['n_features']}, but it takes the place of n_levels, and must be "
            f"a multiple of n_features_per_level, which is {features}"
        )
    return levels


def grid_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of the config's `HashGrid`, apart from `in_dim`."""
    usual = "Dense" if otype(config, GRIDS, "Grid") == "DenseGrid" else "Hash"
    given = with_defaults(config, _OF_GRIDS)
    is_dense = _named("type", given["type"] or usual, ("Hash", "Dense")) == "Dense"
    _named("hash", given["hash"], ("CoherentPrime",))
    interpolation = _named("interpolation", given["interpolation"], ("Linear", "Smoothstep"))
    features, base, bits = (
        values.fixed(key, given[key], 0 if key == "log2_hashmap_size" else 1)
        for key in ("n_features_per_level", "base_resolution", "log2_hashmap_size")
    )
    levels, growth = _levels(given, features), given["per_level_scale"]
    if growth is None and is_dense:  # The levels end at 256, with each step in float32.
        whole = np.float32(math.log(np.float32(256 / base)))
        growth = math.exp(np.float32(whole / max(levels - 1, 1)))
    return {
        "levels": levels,
        "features": features,
        "table_size": None if is_dense else 2 ** min(bits, 64),
        "base_resolution": base,
        "growth": 2.0 if growth is None else values.positive("per_level_scale", growth),
        "interpolation": interpolation.lower(),
        "resolutions": given["resolutions"],
    }
