"""Writing docs/models.md from the census."""

import collections
import json
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
VISION = Path(__file__).with_name("vision.json")
_STATUS = {"exact": "exact angles", "fused": "its own cos and sin", "left": "left alone"}


def _section(title: str, about: str, head: list[str], rows: list[list[object]]) -> list[str]:
    table = [f"| {' | '.join(map(str, row))} |" for row in (head, *rows)]
    table.insert(1, "|---" * len(head) + "|")
    return [f"## {title}", "", textwrap.fill(about, 100), "", *table, ""]


def _of_transformers(census: dict) -> list[str]:
    groups = collections.defaultdict(list)
    for rotary_class, (model_type, status) in census["patched"].items():
        read = "refused" if rotary_class in census["unserved"] else "served"
        groups[status, read].append(model_type or rotary_class)
    rows = [
        [words, read, len(names), ", ".join(sorted(names))]
        for status, words in _STATUS.items()
        for read in ("served", "refused")
        if (names := groups[status, read])
    ]
    about = (
        f"These are the rotary classes of transformers {census['transformers']}, by the "
        "`model_type` of their configs. The second column says whether `Rotary.from_config` can "
        "read such a config."
    )
    return _section(
        "transformers", about, ["`patch`", "`from_config`", "classes", "families"], rows
    )


def _of_library(library: str, vision: dict) -> list[str]:
    rows = [
        [words, len(names), ", ".join(names)]
        for status, words in _STATUS.items()
        if (names := [name for name, each in vision[library].items() if each == status])
    ]
    about = (
        f"These are the models of {library} {vision['versions'][library]} in which `patch` finds a "
        "rotation, among those that can be built without arguments. A model with several rotations "
        "is listed under the one that fares worst."
    )
    return _section(library, about, ["`patch`", "models", "names"], rows)


def text(census: dict) -> str:
    vision = json.loads(VISION.read_text("utf-8"))
    about = (
        "This page says what [`patch`](transformers.md) does with each model. `make census` writes "
        "it, by running the probe on each model's rotary module and apply functions."
    )
    sections = [*_of_library("diffusers", vision), *_of_library("timm", vision)]
    head = ["# Model families", "", textwrap.fill(about, 100), ""]
    return "\n".join([*head, *_of_transformers(census), *sections])
