"""Writing docs/models.md from the census."""

import json
from pathlib import Path

from fastpe._config import families

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
VISION = Path(__file__).with_name("vision.json")
_STATUS = {"exact": "exact", "fused": "fused", "left": "left alone"}
_INTRODUCTION = """\
# Models

Search this page for your model: by `config.model_type` for transformers, by its class for
diffusers, and by its name for timm. The page lists only models that have a rotary embedding. BERT,
GPT-2, Whisper, ViT and other models that add a table are in the [recipes](recipes.md).

The column `patch` says what [`fastpe.hf.patch`](transformers.md) does with the model. A model with
several rotations is listed under the one that fares worst.

| `patch` | meaning |
|---|---|
| exact | The model rotates with fastpe's kernel, and with exact angles. |
| fused | The model rotates with fastpe's kernel, and with its own cos and sin. |
| left alone | At least one rotation stays the model's own. |

`make census` writes this page, by running each model's rotation beside fastpe's.
"""
_OF_TRANSFORMERS = """\
`from_config` says whether [`Rotary.from_config`](rotary.md#from-a-config) reads the model's config.
If you call `apply_rotary` yourself and the last column is not empty, pass that as `coordinates`.
**Other coordinates give wrong results and no error.** A row and a column count patches from 0, in a
grid of `H` rows and `W` columns. The [recipes](recipes.md#several-axes) have examples.
"""
_OF_PARENTS = """\
These configs hold other configs, so look their parts up in the table above. `from_config` returns
the language model's rotation, and the tower's if you pass `config.vision_config`. A checkpoint may
name another language model than the default one that is shown here.
"""
_ROWS_FIRST = """
    cohere_compass_vision dots3_note_vision_encoder ernie4_5_vl_moe_vision exaone4_5_vision
    glm4v_moe_vision glm4v_vision glm5_next_vision glm_ocr_vision kimi_k25_vision lfm3_vl_vision
    llava_onevision1_5_vision ovis2_5_vision paddleocr_vl_vision pixtral
    qwen2_5_omni_vision_encoder qwen2_5_vl_vision qwen2_vl_vision qwen3_5_moe_vision qwen3_5_vision
    qwen3_omni_moe_vision_encoder qwen3_vl_moe_vision qwen3_vl_vision qwen4_exp_vision
    qwen4_moe_vision qwen4_vision step3p5_vision video_llama_3_vision
"""
#: The coordinates that each model gives its rotary module. They are computed outside that module,
#: where the census does not look, so a new vision model must be added here from its source.
_COORDINATES = {
    name: coordinates
    for coordinates, names in {
        "(row, column)": _ROWS_FIRST,
        "(column, row)": "edgetam_video gemma4_vision sam2_video sam3_tracker_video",
        "(column, row) * `window_size` / `W`": "sam3_vit_model",
        "(column + 1, row + 1)": "muse_glimmer_vision muse_spark_vision",
        "(row + 1, column + 1)": "inkling2_vision",
        "(frame, row, column)": "minimax_m3_vl_vision",
        "(row, column); the class token's angles are learned": "mlcd mlcd_vision_model",
        "((2 row + 1) / `H` - 1, (2 column + 1) / `W` - 1)": "dinov3_vit eomt_dinov3 sapiens2",
    }.items()
    for name in names.split()
}


def _section(title: str, about: str, head: list[str], rows: list[list[str]]) -> str:
    table = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    table.insert(1, "|---" * len(head) + "|")
    return "\n".join([f"## {title}", "", about, *table, ""])


def _row(name: str, status: str | None) -> list[str]:
    family, coordinates = families.look_up(name), ""
    if isinstance(family, families.Family) and family.axes:
        is_grid = family.axes.startswith("axial")
        coordinates = _COORDINATES[name] if is_grid else "`position_ids.movedim(0, -1)`"
    is_read = "no" if isinstance(family, str) else "yes"
    return [f"`{name}`", _STATUS.get(status, "untested"), is_read, coordinates]


def _of_transformers(census: dict) -> list[str]:
    # RoFormer has no rotary class for the census to find, and rotates in a method.
    patched = census["patched"] | {"roformer": "left"}
    names = sorted({*patched, *families.BY_HAND}, key=str.lower)
    rows = [_row(name, patched.get(name)) for name in names]
    parts = {
        name: [
            f"`{part}`" if part in names else ""
            for part in (each["model_type"], each.get("vision", f"{name}_vision"))
        ]
        for name, each in sorted(census["parents"].items())
        if name not in names
    }
    return [
        _section(
            f"transformers {census['transformers']}",
            _OF_TRANSFORMERS,
            ["`model_type`", "`patch`", "`from_config`", "coordinates"],
            rows,
        ),
        _section(
            "Models of transformers that have several parts",
            _OF_PARENTS,
            ["`model_type`", "language model", "vision tower, if it rotates"],
            [[f"`{name}`", *each] for name, each in parts.items() if any(each)],
        ),
    ]


def _of_library(library: str, vision: dict) -> str:
    about = "The table has the models that can be built without arguments.\n"
    rows = [[f"`{name}`", _STATUS[status]] for name, status in vision[library].items()]
    return _section(f"{library} {vision['versions'][library]}", about, ["model", "`patch`"], rows)


def text(census: dict) -> str:
    vision = json.loads(VISION.read_text("utf-8"))
    libraries = [_of_library(each, vision) for each in ("diffusers", "timm")]
    return "\n".join([_INTRODUCTION, *_of_transformers(census), *libraries])
