"""The recipes of docs/norm.md, against the q and k that each model's own code attends with."""

import importlib
import re
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fastpe

PAGE = (Path(__file__).parents[1] / "docs/norm.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"\| ([\w ]+) \| `(apply_rotary_qk.*)` \|", PAGE))
HEADS, WIDTH, LENGTH = 4, 16, 12


class _Attended(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.pair = [each.transpose(1, 2) for each in (*args, *kwargs.values())[:2]]
        return func(*args, **kwargs)


def _check(name, attn, projections, tables, run):
    torch.manual_seed(0)
    for each in attn.parameters():
        torch.nn.init.uniform_(each, -1, 1)
    x = torch.randn(2, LENGTH, HEADS * WIDTH)
    with _Attended() as attended:
        run(x)
    q, k = (getattr(attn, each)(x).unflatten(-1, (-1, WIDTH)) for each in projections)
    got = eval(RECIPES[name], {**vars(fastpe), "attn": attn, "q": q, "k": k} | tables)
    torch.testing.assert_close(list(got), attended.pair, rtol=0, atol=3e-6)
    weights = [each for name, each in attn.named_parameters() if "norm" in name]
    torch.testing.assert_close(
        *(torch.autograd.grad(pair, weights, (q, k)) for pair in (got, attended.pair)),
        rtol=1e-5,
        atol=1e-4,
    )


@pytest.mark.parametrize("name", ["Qwen3", "Gemma 3", "OLMo 2"])
def test_transformers(name):
    family = name.lower().replace(" ", "")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    prefix, kind = family.capitalize(), ["sliding_attention"] * (name == "Gemma 3")
    config = getattr(module, f"{prefix}{'Text' * len(kind)}Config")(
        hidden_size=HEADS * WIDTH,
        head_dim=WIDTH,
        num_attention_heads=HEADS,
        num_key_value_heads=2,
        attn_implementation="sdpa",
    )
    attn, positions = getattr(module, f"{prefix}Attention")(config, 0), torch.arange(LENGTH)[None]
    cos, sin = getattr(module, f"{prefix}RotaryEmbedding")(config)(torch.ones(1), positions, *kind)
    tables = {"cos": cos, "sin": sin}
    _check(name, attn, ("q_proj", "k_proj"), tables, lambda x: attn(x, (cos, sin), None))


@pytest.mark.parametrize("name", ["Flux", "Wan"])
def test_diffusers(name):
    module = pytest.importorskip(f"diffusers.models.transformers.transformer_{name.lower()}")
    processor = getattr(module, f"{name}AttnProcessor")()
    attn = getattr(module, f"{name}Attention")(HEADS * WIDTH, HEADS, WIDTH, processor=processor)
    if name == "Flux":
        cos, sin = module.FluxPosEmbed(10000, [4, 6, 6])(torch.randint(9, (LENGTH, 3)))
    else:
        cos, sin = module.WanRotaryPosEmbed(WIDTH, (1, 1, 1), 8)(torch.ones(1, 1, 2, 2, 3))
    tables = {"cos": cos, "sin": sin}
    _check(name, attn, ("to_q", "to_k"), tables, lambda x: attn(x, None, None, (cos, sin)))
