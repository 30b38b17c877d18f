"""Finding which part of a config has the rotation, and which family's code applies it.

The functions here add a message to `doubts` for each guess, as those of `reading` do.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain

from . import families, layers
from .families import GENERIC, GENERIC_LAYER, Family, Json, Parent

#: The keys under which remote code keeps its language model's config. They are tried first: if a
#: file uses one of them, the config object has only defaults under transformers' own key.
_REMOTE_KEYS = ("llm_config", "language_config")
#: These keys mark the config of a vision tower.
_OF_VISION = {"depth", "patch_size", "spatial_patch_size"}
#: Older configs give local and global layers separate bases. This maps each key for the local base
#: to the key for the global one.
_TWO_BASES = {
    "rope_local_base_freq": "rope_theta",
    "swa_rope_theta": "rope_theta",
    "local_rope_theta": "global_rope_theta",
}


def _as_mapping(config: object) -> Json:
    found = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(found, Mapping):
        raise TypeError(
            f"the config must be a mapping or have to_dict(), not {type(config).__name__}"
        )
    return found


def _guess(config: Json) -> Family:
    """Returns the generic family, with two layer types if the config has two bases."""
    for local, wide in _TWO_BASES.items():
        if config.get(local) or (wide != "rope_theta" and config.get(wide)):
            sliding = GENERIC_LAYER._replace(base=(local, wide, 10000.0), flat=wide != "rope_theta")
            full = GENERIC_LAYER._replace(base=(wide, 10000.0))
            return GENERIC._replace(layers={"full_attention": full, "sliding_attention": sliding})
    return GENERIC


def _nested(config: Json, parent: Parent | None) -> Json | None:
    """Returns the language model's config, with the type and defaults from its parent, or None."""
    keys = [each for each in _REMOTE_KEYS if isinstance(config.get(each), Mapping)]
    keys += [parent.key] if parent else ["text_config", "thinker_config"]
    key = next((each for each in keys if config.get(each) is not None), None)
    if key is None:
        return None
    inner, name = _as_mapping(config[key]), config.get("model_type")
    own = inner.get("model_type")
    if parent and (parent.fixed or not own or own in (name, parent.model_type)):
        return {**parent.defaults, **inner, "model_type": parent.model_type}
    return {**inner, "model_type": f"{name}'s {key}"} if name and not own else inner


def _type_of_classes(config: Json, doubts: list[str]) -> str | None:
    """Returns the known type whose model classes the config names, if it has that type's keys too.

    A name alone is not enough: phi-msft's PhiForCausalLM is not transformers' class of that name.
    """
    remote = config.get("auto_map") or {}
    classes = [str(each) for auto, each in remote.items() if auto.startswith("AutoModel")]
    classes = classes or list(config.get("architectures") or ())
    types = {families.type_of_class(each.rpartition(".")[2]) for each in classes}
    name = types.pop() if len(types) == 1 else None
    if not (name and isinstance(family := families.look_up(name), Family)):
        return None
    if name == "deepseek_v2" and config.get("use_mla") is False:
        family = Family()
    given = {key for key, value in config.items() if value is not None}
    foreign = given & layers.keys_read(GENERIC) - layers.keys_read(family)
    widths = (layers.keys_in([f]) for each in family.layers.values() for f in each.width)
    if any(map(layers.looks_rotary, foreign)) or not any(map(given.issuperset, widths)):
        return None
    bases = [each.base for each in family.layers.values()]
    is_usual = all(each[-1] == GENERIC_LAYER.base[-1] for each in bases)
    if not is_usual and given.isdisjoint(["rope_parameters", *layers.keys_in([*chain(*bases)])]):
        doubts.append(f"it names a class of {name!r} but no base: add the model's rope_theta")
    return name


def _refusal(config: Json, name: str, reason: str) -> ValueError:
    keys = [k for k, v in config.items() if v and (layers.looks_rotary(k) or k == "auto_map")]
    if keys and reason == families.NO_ROTATION:
        reason += (
            f" in transformers, but the config has {keys}. If other code runs this model and "
            "rotates, pass the config of the part that rotates under its own model_type, or none"
        )
    return ValueError(f"a model of type {name!r} {reason}")


def model_of(given: object, doubts: list[str]) -> tuple[Json, Family]:
    """Returns the config of the model that rotates, which may be a nested one, and its family."""
    config = _as_mapping(given)
    # A config.json of timm's has no model_type, and transformers knows it by this key.
    name = config.get("model_type") or ("timm_wrapper" if "pretrained_cfg" in config else None)
    if config.get("use_mla") is False:
        # The code of DeepSeek-VL2 and DeepSeek-OCR then uses Llama's attention, which has no
        # separate width for the rotated part.
        config = {**config, "qk_rope_head_dim": None}
        if name == "deepseek_v2":
            return model_of({**config, "head_dim": None, "model_type": "llama"}, doubts)
    found = families.look_up(name) if name else None
    if isinstance(found, Family):
        return config, found
    if (inner := _nested(config, found if isinstance(found, Parent) else None)) is not None:
        return model_of(inner, doubts)
    of_vision = config.keys() & _OF_VISION and "vision_config" not in config
    if isinstance(found, Parent):
        own = (of_vision and found.vision) or (found.flat and found.model_type)
        if not own:
            raise ValueError(f"a config of type {name!r} needs its {found.key}, the language model")
        return model_of({**config, "model_type": own}, doubts)
    if found is not None:
        # Remote code may add a rotation to a known type, as Jina's does to XLM-RoBERTa.
        if of_vision or config.get("position_embedding_type") not in ("rotary", "rope"):
            raise _refusal(config, str(name), found)
    elif named := _type_of_classes(config, doubts):
        return model_of({**config, "model_type": named}, doubts)
    elif of_vision and "vocab_size" not in config:
        doubts.append(
            "it looks like a vision tower's, but no known model_type says how its axes share the "
            "channels: pass the config object's vision_config, or use Rotary.axial"
        )
    return config, _guess(config)
