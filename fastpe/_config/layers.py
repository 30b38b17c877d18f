"""Computing one layer type's `Rotary` fields, from a config and the record of its family."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from .._call import scalings, values
from .._call.scalings import LONGEST, ORIGINAL
from .._plan.frequencies import radians
from .axes import SCHEMES
from .families import Family, Json, Layer

SHARE = "partial_rotary_factor"
#: The keys that rope parameters may have, besides those of their scaling.
ROPE_KEYS = {"rope_type", "type", "rope_theta", SHARE, "mrope_section", "mrope_interleaved"}


def _first(*candidates: Any) -> Any:
    return next((each for each in candidates if each is not None), None)


def keys_in(formulas: Sequence[str | float]) -> list[str]:
    return [
        key for each in formulas if isinstance(each, str) for key in re.findall(r"[a-z]\w*", each)
    ]


def looks_rotary(key: object) -> bool:
    return bool(re.search(r"(?<![a-z])(m?rope|ntk)|rotary", str(key)))


def formula_keys(family: Family) -> list[str]:
    """Returns the config keys that set the width, base or rotated share of any layer type."""
    return keys_in(
        [f for each in family.layers.values() for f in (*each.width, *each.base, *each.share)]
    )


def keys_read(family: Family) -> set[str | None]:
    """Returns the top-level config keys that the family's record accounts for."""
    named = {family.layout_key, *family.aliases, *family.needs, *family.harmless}
    return {"rope_parameters", "rope_scaling", *named, *formula_keys(family)}


def _evaluate(formulas: Sequence[str | float], config: Json) -> Fraction | None:
    """Returns the value of the first formula whose keys all have values in the config, or None."""
    for formula in formulas:
        if not isinstance(formula, str):
            return Fraction(formula)
        if all(config.get(key) is not None for key in keys_in([formula])):
            result = Fraction(1)
            for sign, term in re.findall(r"([*/]?)(\w+)", formula):
                number = int(term) if term.isdigit() else values.positive(term, config[term])
                result *= Fraction(number) ** (-1 if sign == "/" else 1)
            return result
    return None


def _dim(config: Json, rope: Json, family: Family, layer: Layer, kind: object) -> int:
    """Returns how many of a head's channels rotate."""
    if family.guessed and config.get("rotary_dim"):
        return values.integer("rotary_dim", config["rotary_dim"])
    width = _evaluate(layer.width, config)
    if width is None:
        raise ValueError(
            f"the config has neither {' nor '.join(layer.width)}, which would give a head's width"
        )
    if not layer.share or kind == "proportional":
        return int(width)
    return int(int(width) * float(_first(rope.get(SHARE), _evaluate(layer.share, config))))


def _scaling(config: Json, rope: Json, family: Family, kind: str) -> dict[str, Any]:
    keys = (*scalings.REQUIRED[kind], *scalings.OPTIONAL.get(kind, ()))
    found, longest = {key: rope.get(key) for key in keys}, config.get(LONGEST)
    if LONGEST in found:
        found[LONGEST] = _first(longest, rope.get(LONGEST))
    if ORIGINAL in found:
        own = config.get(ORIGINAL) if "" in family.layers else None
        found[ORIGINAL] = _first(own, rope.get(ORIGINAL), longest)
    if kind == "yarn" and found["factor"] is None and longest:
        found["factor"] = longest / found[ORIGINAL]
    if kind == "proportional":
        found[SHARE] = _first(rope.get(SHARE), config.get(SHARE))
    if kind == "longrope" and "mscales" not in family.reads:
        found |= {"short_mscale": None, "long_mscale": None}
    if kind == "longrope" and "short only" in family.reads:
        found["long_factor"] = found["short_factor"]
    return found | {"rope_type": kind}


def kind_of(rope: Json, family: Family) -> str:
    """Returns the kind of scaling. "mrope" and "axial" scale nothing, so they give "default"."""
    kind = scalings.kind_of(rope if "alpha" in family.reads else {**rope, "alpha": None})
    if kind == "default" and rope.get("factor", 1) != 1 and not rope.keys() & {"type", "rope_type"}:
        raise ValueError(f"the rope parameters {dict(rope)} have a factor, but no rope_type for it")
    several_axes = kind in ("mrope", "axial")
    return "default" if several_axes else values.choice("rope_type", kind, scalings.REQUIRED)


def _axes(rope: Json, family: Family) -> str | None:
    """Returns the name of the scheme in `SCHEMES`, or None if a token has one coordinate."""
    if not family.guessed:
        return family.axes
    if "mrope_section" in rope:
        return "interleaved" if rope.get("mrope_interleaved") else "sectioned"
    return "axial" if scalings.kind_of(rope) == "axial" else None


def fields(config: Json, rope: Json, family: Family, layer: Layer) -> dict[str, Any]:
    """Returns the arguments of `Rotary` for one layer type.

    `config` must include the family's defaults, and `rope` holds this layer type's rope parameters.
    """
    kind, interleaved = kind_of(rope, family), config.get(family.layout_key or "")
    found: dict[str, Any] = {
        "base": _first(rope.get("rope_theta"), float(_evaluate(layer.base, config) or 0)),
        "layout": family.layout
        if interleaved is None
        else "interleaved"
        if interleaved
        else "halves",
        "dim": _dim(config, rope, family, layer, kind),
        "scaling": scalings.settle(_scaling(config, rope, family, kind)),
    }
    if found["dim"] % 2 and layer.share and not (family.guessed or found["scaling"]):
        # transformers computes the frequencies for the odd width, and rotates one channel more.
        odd = found["dim"]
        found |= {
            "dim": odd + 1,
            "frequencies": [found["base"] ** (-k / odd) for k in range(0, odd, 2)],
        }
    if scheme := _axes(rope, family):
        found |= SCHEMES[scheme](found, rope.get("mrope_section") or family.sections or ())
    if family.last:
        found["first"] = -found["dim"]
    if family.backwards:
        if scalings.trained_length(scaling := found.pop("scaling")):
            raise ValueError(f"no Rotary turns backwards with {kind} scaling, as this model does")
        rates = radians(found["base"], scaling, found["dim"])
        found |= {
            "frequencies": [-each for each in rates],
            "amplitude": scalings.amplitude(scaling),
        }
    return found
