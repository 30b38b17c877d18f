"""The lines of docs/recipes.md give what the packages they stand in for gave."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import fastpe

from .support.marks import thorough_when
from .support.places import Torch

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
    config = {"model_type": "llama", **args}  # The rotary cases record only its rotary keys.
    return {"x": np.zeros_like(out), "D": out.shape[-1], "config": config, **args, **given}, out


@pytest.mark.parametrize("name", CASES)
@thorough_when(lambda _: True)
def test_the_recipe_reproduces_the_package(place, name):
    _check_recipe(name, place)


@pytest.mark.parametrize("name", CASES)
def test_the_recipe_on_the_backend_that_compiles_nothing(name, everywhere):
    everywhere()
    _check_recipe(name, Torch("cpu"))


def _check_recipe(name, place):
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


def _resized(model, table, old, new):
    """The page's function, with the arguments that the page gives for that model."""
    names = {}
    exec(re.search(r"```python\n([^`]*def resized.*?)```", _PAGE, re.S)[1], names)
    how = re.search(rf"\| {model}[^|]*\| `(mode.*)` \|", _PAGE)[1]
    return names["resized"](table, old, new, **eval(f"dict({how})"))


@pytest.mark.parametrize(("old", "new"), [((2, 8), (4, 4)), ((9, 9), (4, 6))])
def test_resizing_a_table_as_timm_does(old, new):
    resample = pytest.importorskip("timm.layers").resample_abs_pos_embed
    table = torch.rand(1, 2 + old[0] * old[1], 8)
    torch.testing.assert_close(_resized("timm", table, old, new), resample(table, new, old, 2))


def test_resizing_a_table_as_qwen3_vl_does():
    code = pytest.importorskip("transformers.vision_utils")
    if not hasattr(code, "get_vision_interpolation_indices_and_weights"):
        pytest.skip("this release of transformers resizes inside the model")
    table, grid = torch.rand(1, 36, 8), torch.tensor([[1, 4, 10]])
    how = {"mode": "bilinear", "align_corners": True, "spatial_merge_size": 2}
    rows, weights = code.get_vision_interpolation_indices_and_weights(grid, 6, **how)
    blocks = _resized("Qwen3-VL", table, (6, 6), (4, 10)).view(2, 2, 5, 2, 8).transpose(1, 2)
    torch.testing.assert_close(blocks.flatten(0, 3), (table[0, rows] * weights[..., None]).sum(1))


def test_the_coordinates_of_sam_3():
    pytest.importorskip("torchvision")
    code = pytest.importorskip("transformers.models.sam3.modeling_sam3")
    config = code.Sam3ViTConfig(hidden_size=64, num_attention_heads=1, image_size=56, window_size=2)
    for window, side in ((0, 4), (2, 2)):
        own, x = code.Sam3ViTLayer(config, window_size=window), torch.rand(1, 1, side**2, 64)
        names = {"wh": np.argwhere(np.ones((side, side)))[:, ::-1], "config": config, "W": side}
        coordinates = eval(re.search(r"coordinates are `(.*?)`", _PAGE)[1], names)
        got = fastpe.apply_rotary(x, fastpe.Rotary.from_config(config), coordinates=coordinates)
        expected = code.apply_rotary_pos_emb_2d(x, x, *own.rotary_emb(x, own.position_ids))[0]
        torch.testing.assert_close(got, expected)
