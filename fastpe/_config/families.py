"""What is known about the rotation of each `model_type`.

Most records are in `census.json`, which `make census` writes by observing transformers' code. This
module defines their fields, and adds the records that the census cannot find out.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from types import MappingProxyType
from typing import Any, NamedTuple

Json = Mapping[str, Any]
_NOTHING: Json = MappingProxyType({})
NO_ROTATION = "has no rotary embedding"


class Layer(NamedTuple):
    """Where one layer type's numbers come from, when its rope parameters do not state them.

    `width`, `base` and `share` list alternatives. Each is a number, or a product or quotient of
    config keys, such as "hidden_size/num_attention_heads". The first alternative whose keys all
    have values is used.
    """

    #: The width of a head.
    width: Sequence[str] = ("head_dim", "hidden_size/num_attention_heads")
    #: The base of the frequencies.
    base: Sequence[str | float] = ("rope_theta", 10000.0)
    #: The share of a head's channels that rotate. It is empty if the code always rotates them all.
    share: Sequence[str | float] = ()
    #: The rope parameters to use if the config has none.
    rope: Json = _NOTHING
    #: Whether flat rope parameters, which name no layer type, apply to this layer type.
    flat: bool = True
    #: Defaults for the keys that such flat rope parameters leave out.
    implied: Json = _NOTHING


class Family(NamedTuple):
    """How the code of one `model_type` derives its rotation from a config."""

    #: The keys are layer types, or "" if all layers have the same rotation.
    layers: Mapping[str, Layer] = MappingProxyType({"": Layer()})
    layout: str = "halves"
    #: A key that, when true, makes the layout interleaved, and when false, halves.
    layout_key: str | None = None
    #: Whether the model rotates by the negative of the usual angle.
    backwards: bool = False
    #: Whether the rotated channels are the last of a head, instead of the first.
    last: bool = False
    #: The name of a scheme in `axes.SCHEMES`, if a token has several coordinates.
    axes: str | None = None
    #: The default `mrope_section`.
    sections: Sequence[int] | None = None
    #: The config class's defaults for the keys that this record names.
    defaults: Json = _NOTHING
    #: Other spellings of those keys, each with the key that it means.
    aliases: Mapping[str, str] = _NOTHING
    #: The value that each of these keys must have, or the model has no rotation.
    needs: Json = _NOTHING
    #: Layer types with no rotation.
    unrotated: Sequence[str] = ()
    #: A key that, when null, makes the `unrotated` layer types rotate too.
    window: str | None = None
    #: Layer types that use a rotation which `layers` has under another name.
    same_as: Mapping[str, str] = _NOTHING
    #: The layout in the indexer, the part of a sparse attention that chooses which keys to attend
    #: to. Apart from its layout, the indexer rotates as the attention does.
    indexer: str | None = None
    #: The ways in which the family's code departs from the usual:
    #: - "alpha": it reads `alpha` from the rope parameters, for NTK scaling.
    #: - "layer bases": it reads a base for each layer from `layer_rope_theta`.
    #: - "mscales": it reads longrope's `short_mscale` and `long_mscale`.
    #: - "short only": it uses longrope's `short_factor` at every length.
    #: - "remote keys": the keys in `layers` are those of the authors' own code, which
    #:   transformers' config class ignores.
    reads: Sequence[str] = ()
    #: Old keys that the config class converts in a way that this record cannot express, each with
    #: the value at which it has no effect. A file with another value needs that class to read it.
    untold: Json = _NOTHING
    #: Keys whose names look rotary but that do not affect the rotation, and so are not refused.
    harmless: Sequence[str] = ()
    #: Keys that the model's releases read in different ways. Each has the values that are known to
    #: mean our reading, and a description of the other reading for the error.
    ambiguous: Json = _NOTHING
    #: Whether nothing is known of the code, so that the config's keys are all there is to go by.
    guessed: bool = False
    #: Whether the caller has stated the layout, which settles any key that contradicts the code.
    layout_given: bool = False
    #: Whether the config is an object, whose class has filled in its defaults.
    loaded: bool = False


class Parent(NamedTuple):
    """A config, such as a multimodal model's, that holds a language model's config under `key`."""

    key: str
    model_type: str
    #: Whether older files have the language model's keys at the top instead.
    flat: bool = False
    #: The `model_type` of the vision tower, whose config may carry the parent's type instead.
    vision: str | None = None
    #: Whether the language model always has the type `model_type`, whatever its own config says.
    fixed: bool = False
    #: The defaults that the parent gives the language model, where they differ from that type's
    #: own.
    defaults: Json = _NOTHING


def family_from(record: Json) -> Family:
    layers = {name: Layer(**each) for name, each in record.get("layers", {"": {}}).items()}
    return Family(**{**record, "layers": layers})


#: `GENERIC` and its layer describe a config that has no `model_type`, or an unknown one.
GENERIC_LAYER = Layer(
    width=(
        *("qk_rope_head_dim", "head_dim", "attention_head_dim", "head_size", "d_head"),
        *("kv_channels", "hidden_size/num_attention_heads"),
    ),
    base=(
        "rope_theta",
        "rotary_emb_base",
        "rope_embedding_base",  # Phi-3-small
        "rope_freq_constant",  # OpenELM
        10000.0,
    ),
    share=("partial_rotary_factor", "rotary_pct", "rope_pct", "rotary_emb_fraction", 1.0),
)
GENERIC = Family(
    {"": GENERIC_LAYER},
    layout_key="rope_interleave",
    defaults={"alibi": False, "mla_use_nope": False},
    aliases={
        **dict.fromkeys(("dim", "model_dim", "d_model", "n_embed", "n_embd"), "hidden_size"),
        **dict.fromkeys(("num_heads", "n_heads", "n_head"), "num_attention_heads"),
        **dict.fromkeys(("rope_interleaved", "rotary_emb_interleaved"), "rope_interleave"),
    },
    needs={"alibi": False, "mla_use_nope": False},
    reads=("alpha", "mscales"),
    harmless=("rotary_dim",),
    guessed=True,
)

_BY_HEADS = "hidden_size/num_attention_heads"


def _sizes(hidden_size: int, heads: int) -> Json:
    return {"hidden_size": hidden_size, "num_attention_heads": heads}


def _dino(hidden_size: int, heads: int) -> Family:
    layer = Layer((_BY_HEADS,), ("rope_theta", 100.0))
    return Family({"": layer}, axes="axial in turns", defaults=_sizes(hidden_size, heads))


def _conformer(heads: str, kind: str) -> Family:
    layer = Layer((f"hidden_size/{heads}",), ("rotary_embedding_base", 10000.0), flat=False)
    defaults = {"hidden_size": 1024, heads: 16, "position_embeddings_type": kind}
    return Family({"": layer}, defaults=defaults, needs={"position_embeddings_type": "rotary"})


#: The census cannot observe these families, which take no `position_ids` or are remote code. Tests
#: compare all but the last with transformers.
BY_HAND = {
    "dinov3_vit": _dino(384, 6),
    "eomt_dinov3": _dino(1024, 16),
    "sapiens2": _dino(1024, 16),
    "seamless_m4t": _conformer("speech_encoder_attention_heads", "relative"),
    "wav2vec2-bert": _conformer("num_attention_heads", "relative_key"),
    "wav2vec2-conformer": _conformer("num_attention_heads", "relative")._replace(
        defaults={**_sizes(768, 12), "position_embeddings_type": "relative"}
    ),
    "roformer": Family(
        {"": Layer((_BY_HEADS,), base=(10000.0,), flat=False)},
        layout="interleaved",
        defaults=_sizes(768, 12),
        harmless=("rotary_value",),
    ),
    "chatglm": Family(
        {"": Layer(("kv_channels/2",), base=("10000*rope_ratio", 10000.0), flat=False)},
        layout="interleaved",
        harmless=("original_rope",),
        ambiguous={
            "rope_ratio": (
                # These are the values in ChatGLM3 and GLM-4.
                (1, 50, 500, 10000),
                "ChatGLM2 takes it as a linear scaling's factor, and later releases multiply the "
                "base by it: write the Rotary yourself",
            )
        },
    ),
}


def _mimo(width: str, base: str, default: float) -> Json:
    share = ("partial_rotary_factor", 0.334)
    return {"width": (width, "head_dim"), "base": (base, default), "share": share, "flat": False}


_NOMIC_WIDTHS = (
    "n_embd*rotary_emb_fraction/n_head",
    "hidden_size*rotary_emb_fraction/num_attention_heads",
    "n_embd/n_head",
    *Layer().width,
)
_COMPRESSED = ("compressed_sparse_attention", "heavily_compressed_attention", "indexer")

#: These fields replace the ones in the census, which sees only default configs and only
#: transformers' own code.
AMENDED: Mapping[str, Json] = {
    "deepseek_v4": {
        "same_as": {"sliding_attention": "main"} | dict.fromkeys(_COMPRESSED, "compress")
    },
    "dots3_note_text": {"same_as": {"indexer": "indexed_attention"}},
    "exaone4": {"window": "sliding_window"},
    "exaone_moe": {"window": "sliding_window"},
    "llama4_text": {"unrotated": ["full_attention"], "window": "attention_chunk_size"},
    "mimo_v2_flash": {
        "layers": {
            "full_attention": _mimo("head_dim", "rope_theta", 5e6),
            "sliding_attention": _mimo("swa_head_dim", "swa_rope_theta", 1e4),
        },
        "reads": ["remote keys"],
    },
    "minimax_m3_vl_text": {"indexer": "halves"},
    "nomic_bert": {
        "layers": {"": {"width": _NOMIC_WIDTHS, "base": ("rotary_emb_base", "rope_theta", 1e3)}},
        "layout_key": "rotary_emb_interleaved",
        "harmless": ["rotary_scaling_factor"],
        "reads": ["remote keys"],
    },
}
#: Types in published files that transformers' config classes replace as they load them.
_RENAMED = {
    "exaone4_5_text": "exaone4",
    "kimi_k2": "deepseek_v3",
    "rice_vit": "llava_onevision1_5_vision",
}


@functools.cache
def census() -> Json:
    found: Json = json.loads(resources.files(__package__).joinpath("census.json").read_bytes())
    return found


def look_up(model_type: str) -> Family | Parent | str | None:
    """Returns the record of a `model_type`, or None if the type is unknown.

    For a known type that has no `Rotary`, it returns the reason as a string.
    """
    known, model_type = census(), _RENAMED.get(model_type, model_type)
    if model_type in BY_HAND:
        return BY_HAND[model_type]
    if model_type in known["families"]:
        return family_from({**known["families"][model_type], **AMENDED.get(model_type, {})})
    if model_type in known["parents"]:
        return Parent(**known["parents"][model_type])
    if model_type in known["unrotated"]:
        return NO_ROTATION
    reason: str | None = known["refused"].get(model_type)
    return reason


def type_of_class(name: str) -> str | None:
    """Returns the family that a class is named after: "deepseek_v3" for DeepseekV3ForCausalLM."""
    stem = re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", name).replace("_", "").lower()
    types = {re.sub("[_-]", "", each): each for each in (*census()["families"], *BY_HAND)}
    return types.get(stem) or types.get(f"{stem}text")
