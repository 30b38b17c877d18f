"""Collecting what was observed of the installed transformers, in the form of `census.json`."""

import contextlib
import hashlib
import re

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto.configuration_auto import model_type_to_module_name

from fastpe._config import families
from fastpe._config.families import Family, Layer, Parent
from fastpe.hf import _functions, _survey

from . import attention, fit, keys, models

#: What `patch` can do with a rotation, from the best to the worst.
STATUSES = ("exact", "fused", "left")
_SHARED = ("modeling_rope_utils.py", "configuration_utils.py")
_TEXT_KEYS = ("text_config", "thinker_config", "decoder", "decoder_config", "llm_config")
_OF_TIMM = (
    "wraps a timm model, whose rotation, if it has one, is set in timm's code and not in the "
    "config: docs/recipes.md has the calls for EVA and DINOv3, or you can pass cos and sin"
)
_REFUSED = {
    "llama4_vision_model": "does not rotate by position_ids: docs/recipes.md has its call",
    "timm_backbone": _OF_TIMM,
    "timm_wrapper": _OF_TIMM,
    "vjepa2": "rotates a pair's two channels by different angles, which no Rotary expresses",
}


def digest(folder: str) -> str:
    """Returns a hash of the code that the folder's records come from, to show when it changes."""
    own = (models.MODELS / folder).glob("[cm]o[nd][fe]*.py")
    paths = [
        *sorted(p for p in own if "modular" not in p.name),
        *(models.MODELS.parent / n for n in _SHARED),
    ]
    return hashlib.sha256("".join(p.read_text("utf-8") for p in paths).encode()).hexdigest()[:8]


def _non_default_fields(record: Family | Layer | Parent) -> dict:
    """Returns the record as JSON data, without the fields that have their default values."""

    def plain(value: object) -> object:
        if isinstance(value, Layer):
            return _non_default_fields(value)
        if hasattr(value, "items"):
            return {key: plain(each) for key, each in value.items()}
        return list(value) if isinstance(value, tuple) else value

    usual = type(record)._field_defaults
    fields = {name: plain(value) for name, value in record._asdict().items()}
    return {name: v for name, v in fields.items() if name not in usual or v != plain(usual[name])}


def _patch_status(site: models.Site) -> str:
    """Returns the worst status that `patch` gives the apply functions that the layers call."""
    subject = keys.Subject(type(site.rotary), type(site.config), fit.layer_types(site)[0])
    # Some rotary modules cannot be built alone, or have no frequencies to read.
    with contextlib.suppress(Exception):
        config = subject.config(**fit.sections(subject)[1])
        found = _survey.examine(subject.module(config), attention.layers(site.owner), config)
        called = list(filter(None, fit.apply_functions(site).values()))
        users = (_functions.used_by(type(each)) for each in attention.layers(site.owner))
        names = {name for used in users for name, each in used.items() if each in called}
        statuses = {each.status for each in found.outcomes if each.function in names}
        return max(statuses, key=STATUSES.index)
    return "left"


def of_folder(folder: str) -> dict:
    """Observes one model folder of transformers.

    The result has the records of its families, the reasons for the types that are refused, the
    rotary classes that `from_config` supports, and the status that `patch` gives each type.
    """
    found: dict = {"families": {}, "refused": {}, "supported": set(), "patched": {}}
    for site in models.sites(folder):
        name, class_name = site.config.model_type, type(site.rotary).__name__
        if name:
            statuses = _patch_status(site), found["patched"].get(name, "exact")
            found["patched"][name] = max(statuses, key=STATUSES.index)
        try:
            family = families.BY_HAND.get(name) or fit.family_of(site)
        except fit.UnexplainedError as reason:
            found["refused"][name] = str(reason)
            continue
        found["supported"].add(class_name)
        if name and name not in families.BY_HAND:
            found["families"].setdefault(name, _non_default_fields(family))
    return found


def _parent(config_class: type, known: dict) -> Parent | None:
    """Returns the `Parent` record of a config class that holds a language model, or None."""
    key = next((key for key in _TEXT_KEYS if key in config_class.sub_configs), None)
    # Some config classes cannot be built without arguments.
    with contextlib.suppress(Exception):
        inner: PreTrainedConfig = getattr(config := config_class(), key)
        parent = Parent(key, inner.model_type, fixed=config_class.sub_configs[key] is type(inner))
        with contextlib.suppress(Exception):
            flat = getattr(config_class(hidden_size=7680), key).hidden_size == 7680
            parent = parent._replace(flat=flat)
        with contextlib.suppress(Exception):
            tower = type(config.vision_config)
            loaded = config_class(vision_config={"model_type": config_class.model_type})
            if type(loaded.vision_config) is tower:
                parent = parent._replace(vision=tower.model_type)
        with contextlib.suppress(Exception):
            own, usual = getattr(config_class(**{key: {"vocab_size": 10**6}}), key), type(inner)()
            named = {*known[inner.model_type].get("defaults", ()), "head_dim"}
            differ = {
                k: getattr(own, k)
                for k in sorted(named & set(keys.defaults(type(inner))))
                if getattr(own, k) != getattr(usual, k)
            }
            if own.rope_parameters["rope_theta"] != usual.rope_parameters["rope_theta"]:
                differ["rope_theta"] = own.rope_parameters["rope_theta"]
            parent = parent._replace(defaults=differ)
        return parent
    return None


def _add_remaining_types(found: dict) -> None:
    """Adds the model types that have no rotary module of their own.

    They are other names for known families, configs that hold another config, and models with no
    rotation.
    """
    for name in sorted(CONFIG_MAPPING):
        if name in found["families"] or name in families.BY_HAND:
            continue
        config_class = CONFIG_MAPPING[name]
        code = "".join(
            p.read_text("utf-8") for p in models.sources(model_type_to_module_name(name))
        )
        if config_class.model_type in found["families"]:
            for part in ("families", "patched"):
                found[part][name] = found[part][config_class.model_type]
        elif parent := _parent(config_class, found["families"]):
            found["parents"][name] = _non_default_fields(parent)
        elif name in found["refused"] or any(
            re.search("rope|rotary", k) for k in keys.defaults(config_class)
        ):
            continue
        elif config_class.sub_configs and (
            models.MENTIONS_ROTATION.search(code)
            or "AutoModel" in code
            or AutoConfig in config_class.sub_configs.values()  # This may be any model.
        ):
            found["refused"][name] = (
                f"has no rotation of its own: try {' or '.join(config_class.sub_configs)}"
            )
        elif code:
            found["unrotated"].append(name)


def merge(by_folder: dict[str, dict]) -> dict:
    """Returns the content of `census.json`, from the result of `of_folder` for each folder."""
    found: dict = {"transformers": transformers.__version__, "families": {}, "parents": {}}
    found |= {"refused": dict(_REFUSED), "patched": {}, "unrotated": []}
    for each in by_folder.values():
        for part in ("families", "refused", "patched"):
            found[part] = each[part] | found[part]
    _add_remaining_types(found)
    found["refused"] = {
        k: v
        for k, v in found["refused"].items()
        if k and k not in found["parents"] | found["families"]
    }
    classes = [
        (name, name in each["supported"])
        for f, each in by_folder.items()
        for name in models.rotary_classes(f)
    ]
    found |= {
        "classes": len(classes),
        "unserved": sorted(name for name, supported in classes if not supported),
    }
    return found | {"digests": {folder: digest(folder) for folder in by_folder}}
