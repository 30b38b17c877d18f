"""The lines of docs/recipes.md give what the packages they stand in for gave."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import fastpe

FOLDER = Path(__file__).parent / "data" / "golden"
CASES = {case["name"]: case for case in json.loads((FOLDER / "index.json").read_text())}
_PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text(encoding="utf-8")
RECIPES = {
    name: call
    for names, call in re.findall(r"<!-- (.*) --> \| `(.*)` \|", _PAGE)
    for name in names.split()
}


def _variables(name):
    """What the page's line refers to, and the recorded result in our layout."""
    case, given = CASES[name], dict(np.load(FOLDER / CASES[name]["file"]))
    out, args = given.pop("out"), case["args"]
    if name.startswith(("dit_2d", "mae_2d", "video_3d")):
        sizes = args.get("grid_size") or args.get("spatial_size", [args.get("side")] * 2)[::-1]
        given |= {"T": args.get("temporal_size"), "H": sizes[0], "W": sizes[1]}
    if name.startswith("video_3d") or case["family"] == "relative":
        out = out.reshape(-1, out.shape[-1])
    if "input_ids" in given:
        given["mask"] = given["input_ids"] != args["padding_idx"]
    if "attention_mask" in given:
        given["mask"] = given["attention_mask"]
    return {"x": np.zeros_like(out), "D": out.shape[-1], "config": args, **args, **given}, out


@pytest.mark.parametrize("name", CASES)
def test_the_recipe_reproduces_the_package(place, name):
    variables, expected = _variables(name)
    kernels = ("add_positional", "encode", "apply_rotary", "fourier_features", "nerf_features")

    def there(function):
        return lambda first, *rest, **how: place.call(function, np.asarray(first), *rest, **how)

    names = {each: getattr(fastpe, each) for each in fastpe.__all__}
    names |= {each: there(getattr(fastpe, each)) for each in kernels}
    names |= {"pi": np.pi, "log": np.log, "sqrt": np.sqrt}
    got = eval(RECIPES[name], variables | names)
    assert got.shape == expected.shape
    assert abs(got - expected).max() <= 1e-4
