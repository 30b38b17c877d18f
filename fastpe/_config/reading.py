"""Turning an old or new config into the fields of a `Rotary`.

Where a config can be read in two ways, the functions here take the usual one, and add a sentence to
`doubts` that names the cause and the remedy. `Rotary.from_config` refuses a config with any doubt.
`patch` may still use the reading, because it compares that with the model's own code.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .._call import scalings
from . import finding, layers
from .families import Family, Json, Layer

#: Older names of layer types, which config objects replace and files keep.
_NEW_NAMES = {
    "attention": "full_attention",
    "mamba": "linear_attention",
    "deepseek_sparse_attention": "indexed_attention",
    "minimax_m3_sparse": "indexed_attention",
    "qwen_sparse_attention": "indexed_attention",
}
#: Layer types that a model may have although its file lists none.
_ATTENDING = re.compile(r"(full|sliding|chunked|window|indexed)_attention|hybrid")
#: No model in transformers rotates in layers of these types.
_RECURRENT = ("linear_attention", "conv")

#: The keys are layer types, or "" for all layers. A value is None if those layers do not rotate.
FieldsByLayerType = dict[str, Json | None]


def _with_defaults(config: Json, family: Family) -> dict[str, Any]:
    renamed = {family.aliases[key]: config[key] for key in family.aliases if key in config}
    return {**family.defaults, **renamed, **config}


def _layer_config(config: Json, layer: Layer, layer_type: str) -> tuple[Json, Layer]:
    """Applies what `per_layer_config` says about the first layer of that type."""
    own, types = config.get("per_layer_config"), list(config.get("layer_types") or ())
    if own is None or layer_type not in types:
        return config, layer
    changes = {int(k): each for k, each in own.items()}.get(types.index(layer_type), {})
    # The layer's own `head_dim` supersedes keys such as `global_head_dim` and `swa_head_dim`.
    width = [re.sub("^(global|swa)_", "", each) for each in layer.width]
    return {**config, **changes}, layer._replace(width=width)


def _unread(config: Json, rope: Json, family: Family, layer: Layer) -> list[str]:
    """Returns the keys that look rotary and are set, but that the family's code does not read.

    Remote code's keys for the share of rotated channels, such as `rotary_pct`, are refused at once.
    """
    kind = layers.kind_of(rope, family)
    read = layers.keys_read(family)
    inner = {*layers.ROPE_KEYS, *scalings.REQUIRED[kind], *scalings.OPTIONAL.get(kind, ()), *read}
    if kind == "ntk_alpha":  # HunYuan's configs carry YaRN's keys too, which its code skips
        inner |= {"factor", *scalings.OPTIONAL["yarn"]}
    if not (family.axes or family.guessed):
        inner -= {"mrope_section", "mrope_interleaved"}
    if not (layer.share or kind == "proportional" or layers.SHARE in family.harmless):
        inner.remove(layers.SHARE)
    if kind == "proportional":
        read.add(layers.SHARE)
    stray = {k: v for k, v in config.items() if layers.looks_rotary(k) and k not in read}
    stated = {"rope_interleave": family.layout, "indexer_rope_interleave": family.indexer}
    for key, layout in stated.items():
        # A stated layout is in doubt only if the code uses the other one.
        if layout and stray.get(key) is not None:
            stray[key] = not family.layout_given and bool(stray[key]) != (layout == "interleaved")
    for key in ("attn_config", "attention_config") if family.guessed else ():
        inside = config[key] if isinstance(config.get(key), Mapping) else {}
        stray |= {f"{key}.{k}": v for k, v in inside.items() if layers.looks_rotary(k)}
    stray |= {k: v for k, v in rope.items() if k not in inner and k not in layer.implied}
    for key in ("rope_pct", "rotary_emb_fraction", "rotary_pct"):
        if stray.get(key) not in (None, 1):
            raise ValueError(
                f"the config has {key}={stray[key]}, which transformers' code for this model_type "
                "does not read. If the model's own code does, pass layout= and no model_type"
            )
    return [key for key, value in stray.items() if (value and value != 1.0) or value is True]


def _lost(config: Json, rope: Json, family: Family, layer: Layer) -> list[str]:
    """Returns a doubt for each value that was dropped, where a default would take its place.

    That happens when a config object's `rope_scaling` is replaced, since the base and the share of
    rotated channels are stored with it.
    """
    lost = []
    for key, formulas in (("rope_theta", layer.base), (layers.SHARE, layer.share)):
        spellings = layers.keys_in(formulas)
        if any(each is not None for each in (rope.get(key), *map(config.get, spellings))):
            continue
        # A config class has already put its default into its object's rope parameters.
        is_lost = family.loaded and bool(rope and spellings)
        if key == "rope_theta":
            is_lost = is_lost or key in rope or any(each in config for each in spellings)
        else:
            is_lost = is_lost and formulas[-1] != 1
        if is_lost:
            lost.append(
                f"{key} has lost its value, as happens when rope_scaling is replaced: put the "
                "model's own value into rope_parameters"
            )
    return lost


def _with_remote_keys(
    config: Json, rope: Json, layer: Layer, doubts: list[str]
) -> tuple[Json, Json]:
    """Lets the keys of the authors' code win over defaults that transformers' class filled in."""
    rope = dict(rope)
    for key, formulas in (("rope_theta", layer.base), (layers.SHARE, layer.share)):
        own = config.get(str(formulas[0])) if formulas else None
        if own is not None and rope.get(key) not in (None, own):
            usual = rope[key]
            rope[key] = own if usual == formulas[-1] else usual
            doubts.append(
                f"the authors' code reads {formulas[0]}={own}, but transformers' reads "
                f"{key}={usual}: give both the value that your model uses"
            )
    factor = config.get("rotary_scaling_factor")  # Nomic's spelling of dynamic NTK scaling
    if factor and scalings.kind_of(rope) == "default":
        rope |= {"rope_type": "dynamic", "factor": factor}
        config = {**config, layers.LONGEST: config.get("max_trained_positions", 2048)}
    return config, rope


def _by_layer_type(
    config: Json, family: Family, asked: str | None, doubts: list[str]
) -> FieldsByLayerType:
    """Returns the fields for each layer type that the model has, or for the `asked` one."""
    spellings = ("rope_parameters", "rope_scaling")[:: 1 if family.guessed else -1]
    given: object = next(filter(None, map(config.get, spellings)), {})
    if not isinstance(given, Mapping):
        raise TypeError(f"the rope parameters must be a mapping, not {given!r}")
    nested = any(isinstance(each, Mapping) for each in given.values())
    names = list(family.layers)
    if nested:
        own = [key for key, each in given.items() if isinstance(each, Mapping | None)]
        names = [name for name in dict.fromkeys((*names, *own)) if name]
    present = [asked] if asked in names else config.get("layer_types") or names
    names = [name for name in names if name in present] or names
    windowless = config.get(family.window or "", True) is None
    found: FieldsByLayerType = {} if windowless else dict.fromkeys(family.unrotated)
    for name in names:
        layer = family.layers.get(name, next(iter(family.layers.values())))
        if nested and name in given and given[name] is None:
            found[name] = None
            continue
        rope = (given.get(name) if nested else given if layer.flat else None) or layer.rope
        rope = rope if nested else {**layer.implied, **rope}
        own_config, layer = _layer_config(config, layer, name)
        if "remote keys" in family.reads:
            own_config, rope = _with_remote_keys(own_config, rope, layer, doubts)
        found.setdefault(name, layers.fields(own_config, rope, family, layer))
        unread = _unread(config, rope, family, layer)
        doubts += [
            f"the key {key!r} is not understood: remove it if the model's code ignores it"
            for key in unread
        ]
        doubts += _lost(own_config, rope, family, layer)
    return found


def _by_layer_number(found: FieldsByLayerType, config: Json, family: Family) -> FieldsByLayerType:
    """Splits `found` further, for the few configs that list a base or a scaling for each layer."""
    if (usual := found.get("")) is None:
        return found
    scaled, bases = config.get("rope_scaling_layers"), config.get("layer_rope_theta")
    if (
        scaled is not None
        and usual.get("scaling")
        and len(scaled) != config.get("num_hidden_layers")
    ):
        return {"scaled": usual, "unscaled": {**usual, "scaling": None}}
    if bases is None or "layer bases" not in family.reads:
        return found
    types = config.get("layer_types") or [""] * len(bases)
    found = dict.fromkeys(filter(None, types))
    for name, base in zip(types, bases, strict=False):
        if base and (found.get(name) or {"base": base})["base"] != base:
            raise ValueError(f"layer_rope_theta is {bases}, which differs within a layer type")
        if base:
            found[name] = {**usual, "base": base}
    return found


def _choose(
    found: FieldsByLayerType,
    config: Json,
    family: Family,
    layer_type: str | None,
    doubts: list[str],
) -> Json:
    """Returns the fields for `layer_type`. If that is None, all rotating layers must agree."""
    rotated = {name: each for name, each in found.items() if each is not None}
    listed = config.get("layer_types") or ()
    known = sorted({*found, *listed, *family.same_as, *["indexer"] * bool(family.indexer)} - {""})
    if layer_type is None and rotated:
        first, *others = rotated.values()
        if all(each == first for each in others):
            return first
        raise ValueError(f"the rotation differs between {sorted(rotated)}: pass one as layer_type")
    if layer_type not in known and (listed or "" not in found):
        raise ValueError(f"layer_type is {layer_type!r}, but the model's are {known}")
    usual = None if layer_type in _RECURRENT and not family.guessed else found.get("")
    if (chosen := found.get(layer_type or "", usual)) is None:
        raise ValueError(f"this model's {layer_type!r} layers have no rotary embedding")
    if layer_type == "indexer" and family.indexer:
        return {**chosen, "layout": family.indexer}
    if layer_type and layer_type not in known and not _ATTENDING.fullmatch(layer_type):
        choices = f", or pass one of {known}" if known else ""
        doubts.append(f"layer_type {layer_type!r} is unknown: leave it out{choices}")
    return chosen


def _with_new_names(config: Json, family: Family, asked: str | None) -> tuple[Json, str | None]:
    """Replaces old names of layer types, both in the config and in `asked`.

    An old name stays if the config has rope parameters under it.
    """
    ropes = config.get("rope_parameters") or config.get("rope_scaling")
    kept = ropes if isinstance(ropes, Mapping) else ()
    new = {old: name for old, name in _NEW_NAMES.items() if old not in kept}
    types = [new.get(each, each) for each in config.get("layer_types") or ()]
    name = {**new, **family.same_as}.get(asked or "", asked)
    return {**config, "layer_types": types}, name


def fields_for_family(
    config: Json, family: Family, layer_type: str | None, doubts: list[str]
) -> Json:
    """Returns the arguments of `Rotary` for a known family, and adds to `doubts`."""
    config, layer_type = _with_new_names(_with_defaults(config, family), family, layer_type)
    for key, needed in family.needs.items():
        if config[key] != needed and (config[key] or needed):
            off = f"with {key}={config[key]!r}, the model applies no rotary embedding"
            # Zamba 2 can be given a rotation although this key is off, so it is only in doubt.
            if key != "use_mem_rope":
                raise ValueError(off)
            doubts.append(off)
    untold = [key for key in family.untold if config.get(key) not in (None, family.untold[key])]
    if untold and not config.get("rope_parameters"):
        raise ValueError(
            f"only transformers' own config class can read {untold} for this model_type: pass "
            "AutoConfig.from_pretrained(...) in place of the file's content"
        )
    for key, (settled, otherwise) in family.ambiguous.items():
        if config.get(key) not in (None, *settled):
            doubts.append(f"{key}={config[key]} has two readings, since {otherwise}")
    found = _by_layer_type(config, family, layer_type, doubts)
    return _choose(_by_layer_number(found, config, family), config, family, layer_type, doubts)


def fields(config: object, layer_type: str | None, layout: str | None, doubts: list[str]) -> Json:
    """Returns the arguments of `Rotary` for a config. A `layout` replaces the config's own."""
    own, family = finding.model_of(config, doubts)
    family = family._replace(layout_given=bool(layout), loaded=not isinstance(config, Mapping))
    found = fields_for_family(own, family, layer_type, doubts)
    if layout:
        return {**found, "layout": layout}
    if family.guessed and _with_defaults(own, family).get(family.layout_key or "") is None:
        name = own.get("model_type")
        doubts.append(
            (f"no code is known for model_type {name!r}" if name else "it has no model_type")
            + ', and no key says how the channels are paired: pass layout="halves" if the model '
            'uses rotate_half, or layout="interleaved" if it pairs neighbours'
        )
    return found
