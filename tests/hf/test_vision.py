"""`fastpe.hf.patch` on diffusers and timm. Run: make test-vision"""

import copy
import functools
import inspect
import json
import pickle
import re

import pytest
import torch
from torch.testing import assert_close

import fastpe
from census import page

from .watching import assert_same, own_rotations, own_tables

diffusers, timm = map(pytest.importorskip, ("diffusers", "timm"))

from census import vision as census  # noqa: E402

from . import vision  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:fastpe.hf")]


def _output(model, arguments):
    torch.manual_seed(1)
    found = model(*arguments)
    while not isinstance(found, torch.Tensor):
        found = found[0]
    return found


def _results(model, arguments):
    """The output, and every parameter's gradient."""
    model.zero_grad()
    (output := _output(model, arguments)).sin().mean().backward()
    return [output.detach(), *(p.grad.clone() for p in model.parameters() if p.grad is not None)]


@pytest.mark.parametrize("name", vision.BUILDERS)
def test_outputs_and_gradients_match_and_every_rotation_is_fused(name):
    model, arguments = vision.build(name)
    other, expected = copy.deepcopy(model), _results(model, arguments)
    report = fastpe.hf.patch(model)
    assert report.parts == (report.exact if name.startswith("flux") else report.fused)
    assert "patched by fastpe" in repr(model)
    if name.startswith(("flux", "wan")):
        assert report.norms and all(each.norm for each in report.norms)
    with own_rotations() as unfused:
        assert_same(_results(model, arguments), expected)
    assert not unfused
    with own_rotations():
        assert_same(_results(pickle.loads(pickle.dumps(model)), arguments), expected)
    fastpe.hf.unpatch(model)
    for each in (model, other):
        assert torch.equal(_output(each, arguments), expected[0])


@pytest.mark.parametrize("name", vision.BUILDERS)
@torch.no_grad()
def test_bfloat16_is_as_near_to_float32_as_without_the_patch(name):
    model, arguments = vision.build(name)
    expected, errors = _output(model, arguments), []
    for _ in range(2):
        with torch.autocast("cpu"):
            errors.append((_output(model, arguments) - expected).norm())
        fastpe.hf.patch(model)
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.parametrize("name", ["flux", "qwen_image", "wan", "eva02"])
def test_compile_with_a_full_graph_and_checkpointing(name):
    model, arguments = vision.build(name)
    expected, graphs = _results(model, arguments), []
    fastpe.hf.patch(model)
    (getattr(model, "set_grad_checkpointing", None) or model.enable_gradient_checkpointing)()
    assert_same(_results(model, arguments), expected)

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_same(_results(compiled, arguments), expected)
    # Flux gets exact tables, and Qwen-Image's complex product is one that Inductor cannot fuse.
    assert ("fastpe.rotate" in graphs[0]) == (name in ("flux", "qwen_image"))
    assert name != "flux" or "f64" not in graphs[0]


def test_ltx2_whose_tables_differ_by_head():
    class Layer(torch.nn.Module):
        def forward(self, x, tables):
            from diffusers.models.transformers.transformer_ltx2 import apply_split_rotary_emb

            return apply_split_rotary_emb(x, tables)

    layer, x, tables = Layer(), torch.rand(2, 5, 3 * 8), tuple(torch.rand(2, 2, 3, 5, 4))
    expected = layer(x, tables)
    fastpe.hf.patch(layer)
    with own_rotations():
        assert_close(layer(x, tables), expected)


def test_a_pipeline():
    transformer, arguments = vision.build("flux")
    others = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, **others, transformer=transformer)
    prompt = {"prompt_embeds": arguments[1], "pooled_prompt_embeds": arguments[2]}

    def latents():
        how = {"height": 48, "width": 64, "num_inference_steps": 2, "output_type": "latent"}
        return pipeline(**prompt, **how, latents=arguments[0]).images

    expected = latents()
    assert str(fastpe.hf.patch(pipeline)).startswith(
        "transformer.pos_embed, apply_rotary_emb: repl"
    )
    with own_rotations() as unfused:
        assert_same([latents()], [expected])
    fastpe.hf.unpatch(pipeline)
    assert torch.equal(latents(), expected) and not unfused


def test_wan_keeps_its_processor_and_whatever_is_done_to_it(monkeypatch):
    model, arguments = vision.build("wan")
    other, processor = copy.deepcopy(model), model.blocks[0].attn1.processor
    stock = type(processor).__call__
    source = inspect.getsource(stock)
    fastpe.hf.patch(model)
    assert model.blocks[0].attn1.processor is processor and inspect.getsource(stock) == source
    monkeypatch.setattr(type(processor), "__call__", lambda *a, **k: 2 * stock(*a, **k))
    for each in (model, other):
        each.fuse_qkv_projections()
    with own_rotations() as unfused:
        assert_same([_output(model, arguments)], [_output(other, arguments)])
    assert not unfused


def test_a_processor_whose_own_function_is_no_rotation_is_left_alone():
    class Processor:
        def __call__(self, _attention, x, _context, _mask, tables):
            def apply_rotary_emb(x, cos, sin):
                return x * cos + x * sin

            return apply_rotary_emb(x, *tables)

    model, _ = vision.build("wan")
    model.set_attn_processor(Processor())
    with pytest.raises(ValueError, match="apply_rotary_emb: left alone"):
        fastpe.hf.patch(model)


@pytest.mark.parametrize("name", ["flux", "flux2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_flux_computes_no_table_of_its_own(name, dtype):
    module = (model := vision.build(name)[0]).pos_embed
    ids = torch.randint(200, (9, len(module.axes_dim))).to(dtype)
    expected = module(ids)
    fastpe.hf.patch(model)
    with own_tables() as computed:
        assert_close(module(ids), expected, rtol=0, atol=1e-6, check_stride=True)
    assert not computed.called
    exported = torch.export.export(module, (ids,))
    assert "float64" not in str(exported) and "aten.cos" not in str(exported)
    assert_close(exported.module()(ids), expected, rtol=0, atol=1e-6)


def _halve_the_tables(_module, monkeypatch):
    own = diffusers.models.embeddings.get_1d_rotary_pos_embed
    name = "diffusers.models.transformers.transformer_flux.get_1d_rotary_pos_embed"
    monkeypatch.setattr(name, lambda *args, **kwargs: [t / 2 for t in own(*args, **kwargs)])


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lambda module, _: setattr(module, "theta", 50),
        lambda module, _: module.axes_dim.reverse(),
        _halve_the_tables,
    ],
)
def test_an_edit_of_fluxs_tables_counts(edit, compiles, monkeypatch):
    model, (*_, ids, _) = vision.build("flux")
    model.pos_embed.axes_dim = list(model.pos_embed.axes_dim)
    plain = copy.deepcopy(model.pos_embed)
    fastpe.hf.patch(model)
    torch.compiler.reset()
    run = torch.compile(model.pos_embed, fullgraph=True, backend="eager", disable=not compiles)
    assert_close(before := run(ids), plain(ids))
    for each in (model.pos_embed, plain):
        edit(each, monkeypatch)
    assert_close(run(ids), plain(ids))
    assert not torch.allclose(before[0], plain(ids)[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_timms_models_can_still_be_scripted_and_traced():
    model, (x,) = vision.build("eva02")
    other = copy.deepcopy(model.eval())
    fastpe.hf.patch(model)
    for each in (model, other):
        assert_same([torch.fx.symbolic_trace(each)(x)], [other(x)])
        if hasattr(torch.jit, "script"):
            assert_same([torch.jit.script(each)(x)], [other(x)])
    assert_same([torch.export.export(model, (x,)).module()(x)], [other(x)])


@pytest.mark.parametrize(
    "build",
    [
        lambda: vision.build("cogvideox", rotates=False)[0],
        functools.partial(timm.create_model, "eva_large_patch14_196", depth=1),
    ],
)
def test_a_model_whose_rotation_is_switched_off_has_nothing_to_patch(build):
    with torch.device("meta"):
        model = build()
    with pytest.raises(ValueError, match="no rotary module"):
        fastpe.hf.patch(model)


def test_the_guides_example():
    guide = (page.PAGE.parent / "transformers.md").read_text("utf-8")
    exec(re.search(r"```py\n(.*?)```", guide, re.S)[1], {})


def test_the_census_is_current():
    stored = json.loads(page.VISION.read_text("utf-8"))
    if stored["versions"] != census.versions():
        pytest.skip("the census describes other releases: run make census")
    for name in (
        "FluxTransformer2DModel",
        "WanTransformer3DModel",
        "PRXTransformer2DModel",
    ):
        assert census.of_diffusers(name) == stored["diffusers"][name]
