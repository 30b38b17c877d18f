"""Reading rotary settings as Hugging Face configs spell them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from .._spec import Frozen
from . import values

Config = Mapping[str, Any]

_ORIGINAL = "original_max_position_embeddings"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor", "max_position_embeddings"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", _ORIGINAL),
}
_OPTIONAL = {
    "dynamic": ("length",),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}
# Their configs do not say so; their modelling code pairs neighbouring channels.
_INTERLEAVED_MODELS = ("codegen", "cohere", "cohere2", "glm", "glm4", "gptj")


def _first(*candidates: Any) -> Any:
    return next((each for each in candidates if each is not None), None)


def _kind(given: Config) -> str:
    kind = _first(given.get("rope_type"), given.get("type"), "default")
    return values.choice("rope_type", kind, _REQUIRED)


def _yarn_amplitude(given: Config) -> float:
    def growth(weight: float) -> float:
        return 1.0 + 0.1 * weight * math.log(max(given["factor"], 1))

    if given.get("mscale") and given.get("mscale_all_dim"):
        return growth(given["mscale"]) / growth(given["mscale_all_dim"])
    return growth(1)


def scaling(given: Config | None) -> Frozen | None:
    """Checked, with one spelling and every default filled in."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(f"scaling must be a mapping with a 'rope_type', not {given!r}")
    kind = _kind(given)
    given = {k: v for k, v in given.items() if v is not None and k not in ("type", "rope_type")}
    known = (*_REQUIRED[kind], *_OPTIONAL.get(kind, ()))
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"scaling has {unknown}, but rope_type {kind!r} takes only {list(known)}")
    if missing := [key for key in _REQUIRED[kind] if key not in given]:
        raise ValueError(f"scaling lacks {missing}, which rope_type {kind!r} needs")
    if kind == "default":
        return None

    result: dict[str, Any] = {"rope_type": kind}
    for key, value in given.items():
        if key == "truncate":
            result[key] = values.flag(key, value)
        elif key == "length":
            result[key] = values.integer(key, value, 1)
        elif key.endswith("position_embeddings"):
            result[key] = values.fixed(key, value, 1)
        elif not key.startswith("mscale"):
            result[key] = values.positive(key, value)
    if kind == "yarn":
        amplitude = values.positive("the amplitude that mscale gives", _yarn_amplitude(given))
        defaults = {"attention_factor": amplitude, "beta_fast": 32.0, "beta_slow": 1.0}
        result = defaults | {"truncate": True} | result
    if kind == "llama3" and result["high_freq_factor"] < result["low_freq_factor"]:
        raise ValueError(f"scaling is {result}, but high_freq_factor must be the larger factor")
    return Frozen(result)


def _head_width(config: Config) -> int:
    if (width := _first(config.get("qk_rope_head_dim"), config.get("head_dim"))) is not None:
        return values.integer("head_dim", width, 1)
    hidden = _first(config.get("hidden_size"), config.get("n_embd"))
    heads = _first(config.get("num_attention_heads"), config.get("n_head"))
    if hidden is None or heads is None:
        raise ValueError(
            "the config has neither head_dim nor both hidden_size and num_attention_heads; "
            "for a multimodal model, pass its text_config"
        )
    return values.integer("hidden_size", hidden, 1) // values.integer("heads", heads, 1)


def read(config: Config) -> dict[str, Any]:
    """The fields of `Rotary` for a config."""
    if not isinstance(config, Mapping):
        raise TypeError(f"the config must be a mapping, not {type(config).__name__}: use to_dict()")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if layers := [key for key, value in rope.items() if isinstance(value, Mapping)]:
        raise ValueError(
            f"rope_parameters differ between the layer types {layers}: "
            "pass the config with rope_parameters set to one of them"
        )
    if "mrope_section" in rope:
        raise ValueError("the config has an mrope_section, and fastpe has no multimodal rotation")

    def setting(*names: str) -> Any:
        return _first(*(place.get(name) for place in (rope, config) for name in names))

    kind = _kind(rope)
    scaled = {key: rope.get(key) for key in (*_REQUIRED[kind], *_OPTIONAL.get(kind, ()))}
    longest = config.get("max_position_embeddings")
    if kind == "dynamic":
        scaled["max_position_embeddings"] = setting("max_position_embeddings")
    if _ORIGINAL in scaled:
        scaled[_ORIGINAL] = _first(config.get(_ORIGINAL), rope.get(_ORIGINAL), longest)
    if kind == "yarn" and scaled["factor"] is None and longest:
        scaled["factor"] = longest / scaled[_ORIGINAL]
    share = _first(setting("partial_rotary_factor", "rotary_pct"), 1.0)
    interleaved = config.get("model_type") in _INTERLEAVED_MODELS or config.get("rope_interleave")
    return {
        "base": _first(setting("rope_theta", "rotary_emb_base"), 10000.0),
        "layout": "interleaved" if interleaved else "halves",
        "dim": config.get("rotary_dim") or int(_head_width(config) * share),
        "scaling": {"rope_type": kind, **scaled},
    }
