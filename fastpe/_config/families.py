"""What is known of each `model_type`. `make census` writes it, by observing transformers' code."""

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
    """Where one layer type's numbers come from, when its rope parameters do not state them."""

    #: Products and quotients of keys. The first whose keys all have values is the head's width.
    width: Sequence[str] = ("head_dim", "hidden_size/num_attention_heads")
    #: Keys, and then a default.
    base: Sequence[str | float] = ("rope_theta", 10000.0)
    #: The same for the share of channels that turn. Empty if the code always turns all.
    share: Sequence[str | float] = ()
    #: Its rope parameters, where a config has none.
    rope: Json = _NOTHING
    #: Whether rope parameters that name no layer type apply to it.
    flat: bool = True
    #: What those then mean without saying.
    implied: Json = _NOTHING


class Family(NamedTuple):
    #: By layer type, or under "" if all have one rotation.
    layers: Mapping[str, Layer] = MappingProxyType({"": Layer()})
    layout: str = "halves"
    #: A key that, when true, makes the layout interleaved, and when false, halves.
    layout_key: str | None = None
    backwards: bool = False
    #: Whether the rotated channels are a head's last.
    last: bool = False
    #: A name in `axes.SCHEMES`, and the default `mrope_section`.
    axes: str | None = None
    sections: Sequence[int] | None = None
    #: The config class's defaults, for the keys named here.
    defaults: Json = _NOTHING
    #: Other spellings of those.
    aliases: Mapping[str, str] = _NOTHING
    #: The value that each of these keys must have, or the model has no rotation.
    needs: Json = _NOTHING
    #: Layer types with no rotation.
    unrotated: Sequence[str] = ()
    #: A key that, when null, makes those layers rotate too.
    window: str | None = None
    #: Layer types that use a rotation which `layers` has under another name.
    same_as: Mapping[str, str] = _NOTHING
    #: The layout in its sparse attention's indexer, which otherwise rotates as the attention does.
    indexer: str | None = None
    #: Its code's departures: it reads "alpha", "layer bases" or longrope's "mscales", or of
    #: longrope's factors the "short only". With "remote keys", the keys in `layers` are those of
    #: the authors' own code, which transformers' config class ignores.
    reads: Sequence[str] = ()
    #: Old keys that its config class converts in a way not told here, with their harmless values.
    untold: Json = _NOTHING
    #: Keys of its own that look rotary, and change nothing here.
    harmless: Sequence[str] = ()
    #: Keys that its releases read in different ways: the values that settle it, and the other way.
    ambiguous: Json = _NOTHING
    #: Whether nothing is known of the code, so that the config's keys are all there is to go by.
    guessed: bool = False


class Parent(NamedTuple):
    """A config that holds its language model's."""

    key: str
    model_type: str
    #: Whether older files have the language model's keys at the top instead.
    flat: bool = False
    #: The type of its vision tower, whose configs may bear the parent's type.
    vision: str | None = None
    #: Whether the language model is of that type whatever its own config says.
    fixed: bool = False
    #: Where they differ from those of `model_type`.
    defaults: Json = _NOTHING


def family_from(record: Json) -> Family:
    layers = {name: Layer(**each) for name, each in record.get("layers", {"": {}}).items()}
    return Family(**{**record, "layers": layers})


#: For a config with no `model_type`, or an unknown one.
GENERIC_LAYER = Layer(
    width=("qk_rope_head_dim", "head_dim", "hidden_size/num_attention_heads"),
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
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "rotary_emb_interleaved": "rope_interleave",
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


#: The census cannot see these, which take no `position_ids` or are remote code. Tests compare all
#: but the last with transformers.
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
                (1, 50, 500, 10000),  # those of ChatGLM3 and GLM-4
                "ChatGLM2 keeps the base of 10000, and takes it as a linear scaling's factor",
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

#: Fields that replace the census's. It runs only default configs, and only transformers' code.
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
    """A string is the reason why it has no `Rotary`, and None is an unknown type."""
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
    """The family that a model class is named after: "deepseek_v3" for DeepseekV3ForCausalLM."""
    stem = re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", name).replace("_", "").lower()
    types = {re.sub("[_-]", "", each): each for each in (*census()["families"], *BY_HAND)}
    return types.get(stem) or types.get(f"{stem}text")
