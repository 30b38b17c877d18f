"""Checks a `Rotary`'s `scaling`, fills in its defaults, and says how it depends on the length."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from . import values

Config = Mapping[str, Any]

ORIGINAL, LONGEST = "original_max_position_embeddings", "max_position_embeddings"
REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor", LONGEST),
    "ntk_alpha": ("alpha",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL),
    "yarn": ("factor", ORIGINAL),
    "longrope": ("short_factor", "long_factor", ORIGINAL),
    "proportional": (),
}
OPTIONAL = {
    "dynamic": ("length",),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("factor", LONGEST, "attention_factor", "short_mscale", "long_mscale", "length"),
    "proportional": ("partial_rotary_factor", "factor"),
}


class Frozen(Mapping[str, Any]):
    """A hashable mapping that prints as a dict."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = {key: items[key] for key in sorted(items)}

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(tuple(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def kind_of(given: Config) -> object:
    """Returns a scaling's `rope_type`, with older spellings translated to the current ones."""
    kind = given.get("rope_type") or given.get("type") or "default"
    # HunYuan calls its scaling dynamic, but its frequencies do not depend on the length.
    if kind == "dynamic" and given.get("alpha"):
        return "ntk_alpha"
    return "longrope" if kind == "su" else kind


def _yarn_amplitude(given: Config) -> float:
    def growth(weight: float) -> float:
        return 1.0 + 0.1 * weight * math.log(max(given["factor"], 1))

    if given.get("mscale") and given.get("mscale_all_dim"):
        return growth(given["mscale"]) / growth(given["mscale_all_dim"])
    return growth(1)


def _longrope(given: dict[str, Any]) -> dict[str, Any]:
    """Reduces all the keys that set longrope's amplitude to `short_mscale` and `long_mscale`."""
    factor, longest = given.pop("factor", None), given.pop(LONGEST, None)
    both = given.pop("attention_factor", None)
    if both is None and not ("short_mscale" in given and "long_mscale" in given):
        if factor is None and longest is None:
            raise ValueError(f"longrope needs a factor, {LONGEST} or an attention_factor")
        growth = math.log(max(factor or longest / given[ORIGINAL], 1))
        both = math.sqrt(1 + growth / math.log(max(given[ORIGINAL], 2)))
    return {"short_mscale": both, "long_mscale": both} | given


def _checked(key: str, value: object) -> object:
    if key == "truncate":
        return values.flag(key, value)
    if key == "length":
        return values.integer(key, value, 1)
    if key in (ORIGINAL, LONGEST):  # Some configs write these lengths as floats, such as 4096.0.
        return values.fixed(
            key, int(value) if isinstance(value, float) and value % 1 == 0 else value, 1
        )
    if key in ("short_factor", "long_factor"):
        return tuple(values.positive(key, each) for each in values.entries(key, value, "pair"))
    if key == "partial_rotary_factor" and not 0 <= values.finite(key, value) <= 1:
        raise ValueError(f"{key} is {value}, but must lie between 0 and 1")
    return (values.finite if key == "partial_rotary_factor" else values.positive)(key, value)


def settle(given: Config | None) -> Frozen | None:
    """Checks a scaling, and returns it in one canonical spelling with every default filled in.

    The result is None for the "default" type, which scales nothing.
    """
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(f"scaling must be a mapping with a 'rope_type', not {given!r}")
    kind = values.choice("rope_type", kind_of(given), REQUIRED)
    given = {k: v for k, v in given.items() if v is not None and k not in ("type", "rope_type")}
    if kind == "ntk_alpha" and given.get("factor") == 1:
        del given["factor"]
    known = (*REQUIRED[kind], *OPTIONAL.get(kind, ()))
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"scaling has {unknown}, but rope_type {kind!r} takes only {list(known)}")
    if missing := [key for key in REQUIRED[kind] if key not in given]:
        raise ValueError(f"scaling lacks {missing}, which rope_type {kind!r} needs")
    if kind == "default":
        return None

    result: dict[str, Any] = {k: _checked(k, v) for k, v in given.items() if k[:6] != "mscale"}
    result["rope_type"] = kind
    if kind == "yarn":
        amplitude = values.positive("the amplitude that mscale gives", _yarn_amplitude(given))
        defaults = {"attention_factor": amplitude, "beta_fast": 32.0, "beta_slow": 1.0}
        result = defaults | {"truncate": True} | result
    if kind == "longrope":
        result = _longrope(result)
    if kind == "proportional":
        result = {"factor": 1.0, "partial_rotary_factor": 1.0} | result
    if kind == "llama3" and result["high_freq_factor"] < result["low_freq_factor"]:
        raise ValueError(f"scaling is {result}, but high_freq_factor must be the larger factor")
    return Frozen(result)


def trained_length(scaling: Config | None) -> int | None:
    """Returns the length beyond which the frequencies change, or None if they never do."""
    if scaling is None or scaling["rope_type"] not in ("dynamic", "longrope"):
        return None
    length: int = scaling[LONGEST if scaling["rope_type"] == "dynamic" else ORIGINAL]
    return length


def is_extended(scaling: Config | None) -> bool:
    """Whether the scaling has been fixed at a length beyond its `trained_length`."""
    trained = trained_length(scaling)
    return scaling is not None and trained is not None and scaling.get("length", 0) > trained


def is_dynamic_and_extended(scaling: Config | None) -> bool:
    """Whether the scaling is dynamic NTK, fixed at a length beyond its trained one.

    There, every length has rates of its own.
    """
    return is_extended(scaling) and scaling is not None and scaling["rope_type"] == "dynamic"


def amplitude(scaling: Config | None) -> float:
    if scaling is not None and scaling["rope_type"] == "longrope":
        return float(scaling["long_mscale" if is_extended(scaling) else "short_mscale"])
    return float((scaling or {}).get("attention_factor", 1.0))
