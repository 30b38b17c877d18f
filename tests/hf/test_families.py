"""`fastpe.hf.patch` on many families: the same results, wherever the text starts."""

import pytest
import torch

import fastpe
from census import models, page

from ..support import tiny
from ..support.marks import thorough_when
from .watching import assert_same, own_rotations, own_tables

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:fastpe.hf")]
#: Each of these rotates in the same way as some family that is not listed.
LIKE_ANOTHER = {"mistral", "mixtral", "qwen2", "qwen3_moe", "gemma", "gemma2", "stablelm", "olmo3"}
LIKE_ANOTHER |= {"persimmon", "helium", "granite", "starcoder2", "apertus", "smollm3", "cohere2"}


def _results(model, *args, **kwargs):
    """The first output, and every parameter's gradient."""
    model.zero_grad()
    output = model(*args, **kwargs)[0]
    (output * torch.linspace(-1, 1, output.shape[-1])).sin().mean().backward()
    return [output.detach(), *(p.grad.clone() for p in model.parameters() if p.grad is not None)]


def _patched_alike(model, *args):
    """Patches the model, checks that every rotation is ours and no result changes, and reports."""
    expected, report = _results(model, *args), fastpe.hf.patch(model)
    with own_rotations() as unfused:
        assert_same(_results(model, *args), expected)
    assert not unfused
    return report


@pytest.mark.parametrize("name", tiny.FAMILIES)
@thorough_when(lambda given: given["name"] in LIKE_ANOTHER)
def test_logits_and_gradients_match_and_a_shift_changes_nothing(name):
    if name == "gptj" and not models.rotary_classes(name):
        pytest.skip("it has no rotary module in this transformers")
    model, ids, positions = tiny.model(name), tiny.tokens(), torch.arange(9).expand(2, 9)
    if "mrope_section" in getattr(model.config, "rope_parameters", ()):
        positions = torch.stack([positions, positions // 3, positions % 3])

    def at(shift):
        return _results(
            model, ids, attention_mask=torch.ones_like(ids), position_ids=positions + shift
        )

    expected = at(0)
    far = 2000 if name == "gptj" else 2**24  # Its table ends there, patched or not.
    if name != "gptj":
        assert (at(far)[0] - expected[0]).abs().max() > 0.01 * expected[0].abs().max()
    report = fastpe.hf.patch(model)
    assert report.exact == report.parts
    with own_rotations() as unfused, own_tables() as computed:
        assert_same(at(0), expected)
        assert_same(at(far), expected)
    assert not unfused and computed.called == (name == "gptj")


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_the_vision_towers_of_qwen(name):
    torch.manual_seed(0)
    sizes = {"depth": 2, "num_heads": 2, "hidden_size": 32, "embed_dim": 32, "out_hidden_size": 32}
    more = {"intermediate_size": 8, "patch_size": 2, "window_size": 8, "initializer_range": 0.3}
    (site,) = (each for each in models.sites(name) if "Vision" in type(each.rotary).__name__)
    model = type(site.owner)(type(site.config)(**sizes, **more, deepstack_visual_indexes=[]))
    pixels, grid = torch.rand(8 * 6 + 4 * 2, 3 * 2 * 2 * 2), torch.tensor([[1, 8, 6], [1, 4, 2]])
    assert _patched_alike(model, pixels, grid).exact


def test_the_vision_tower_of_gemma_4_which_rotates_each_axis_by_itself():
    model = tiny.model(
        "gemma4_vision", patch_size=2, pooling_kernel_size=2, position_embedding_size=4
    )
    pixels = torch.rand(2, 8, 3 * 2 * 2)
    positions = torch.cartesian_prod(torch.arange(2), torch.arange(4)).expand(2, 8, 2)
    assert _patched_alike(model, pixels, positions).exact


def test_dinov3_which_does_not_rotate_its_first_tokens():
    model = tiny.model("dinov3_vit", num_register_tokens=2)
    pixels = torch.rand(2, 3, 32, 48)
    report = _patched_alike(model, pixels)
    assert report.fused == report.parts


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {
            "rope_type": "longrope",
            "short_factor": [1.0] * 8,
            "long_factor": [3.0] * 8,
            "original_max_position_embeddings": 6,
        },
    ],
)
def test_a_scaling_that_follows_the_length(rope):
    model = tiny.model(rope_parameters=rope, max_position_embeddings=8)
    expected = [_results(model, tiny.tokens(length=n)) for n in (5, 20)]
    assert fastpe.hf.patch(model).exact
    for length, each in zip((5, 20), expected, strict=True):
        assert_same(_results(model, tiny.tokens(length=length)), each)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_compiling_a_scaling_that_follows_the_length(kind):
    rope = {"factor": 2.0} if kind == "dynamic" else {"original_max_position_embeddings": 6}
    rope |= {} if kind == "dynamic" else {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    sizes = {"max_position_embeddings": 8, "num_hidden_layers": 1}
    plain, model = (tiny.model(rope_parameters={"rope_type": kind, **rope}, **sizes) for _ in "ab")
    fastpe.hf.patch(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=kind == "longrope")
    with torch.no_grad():
        for ids in (tiny.tokens(length=n) for n in (5, 20, 12)):
            assert_same([compiled(ids).logits], [plain(ids).logits])


def test_the_page_of_families_is_current_and_most_text_rotations_are_exact():
    census = fastpe._config.families.census()
    assert page.PAGE.read_text("utf-8") == page.text(census)
    text = [status for name, status in census["patched"].items() if "vision" not in name]
    assert text.count("exact") >= 0.85 * len(text)
