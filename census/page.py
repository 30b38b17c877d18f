"""Writing docs/models.md from the census."""

import collections
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_STATUS = {"exact": "exact angles", "fused": "its own cos and sin", "left": "left alone"}


def text(census: dict) -> str:
    groups = collections.defaultdict(list)
    for rotary_class, (model_type, status) in census["patched"].items():
        read = "refused" if rotary_class in census["unserved"] else "served"
        groups[list(_STATUS).index(status), read].append(model_type or rotary_class)
    rows = [
        f"| {list(_STATUS.values())[status]} | {read} | {len(names)} | {', '.join(sorted(names))} |"
        for (status, read), names in sorted(
            groups.items(), key=lambda g: (g[0][0], g[0][1] != "served")
        )
    ]
    about = (
        f"Each rotary class of transformers {census['transformers']}, by the `model_type` of its "
        "config. `make census` writes this page, by running the probe of "
        "[`patch`](transformers.md) on each class with the apply function that its attention "
        "layers call."
    )
    head = ["| `patch` | `from_config` | classes | families |", "|---|---|---|---|"]
    return "\n".join(["# Model families", "", textwrap.fill(about, 100), "", *head, *rows, ""])
