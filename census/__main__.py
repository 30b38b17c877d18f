"""Rewrites fastpe/_config/census.json and docs/models.md. Run: make census"""

import json
import textwrap
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import transformers

from . import models, page, record

TARGET = Path(__file__).parents[1] / "fastpe" / "_config" / "census.json"


def _text(value: object) -> str:
    """Formats JSON with a line for each model type, so that a new release gives a readable diff."""
    if isinstance(value, dict) and not all(len(each) == 8 for each in value.values()):
        return (
            "{\n"
            + ",\n".join(f" {json.dumps(k)}: {json.dumps(value[k])}" for k in sorted(value))
            + "\n}"
        )
    return textwrap.fill(json.dumps(value), 100, break_on_hyphens=False, break_long_words=False)


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    folders = models.folders()
    with ProcessPoolExecutor() as pool:
        found = record.merge(dict(zip(folders, pool.map(record.of_folder, folders), strict=True)))
    parts = (f"{json.dumps(key)}: {_text(value)}" for key, value in found.items())
    TARGET.write_text("{\n" + ",\n".join(parts) + "\n}\n", "utf-8")
    page.PAGE.write_text(page.text(found), "utf-8")
    print(f"from_config refuses {len(found['unserved'])} of {found['classes']} rotary classes")


if __name__ == "__main__":
    main()
