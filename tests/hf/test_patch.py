"""What a patched model survives, and what `patch` does with one that it cannot vouch for."""

import contextlib
import copy
import functools
import gc
import io
import pickle
import sys
import types

import pytest
import torch
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama import modeling_llama

import fastpe
from fastpe.hf._functions import unwrapped

from ..support import tiny
from ..support.marks import thorough_unless, thorough_when
from ..support.processes import run_python
from .watching import own_rotations

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:fastpe.hf")]
peft, hooks = map(pytest.importorskip, ("peft", "accelerate.hooks"))  # `make gpu-check` lacks them
IDS = tiny.tokens()
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def _patched(*args, **kwargs):
    model = tiny.model(*args, **kwargs)
    fastpe.hf.patch(model)
    return model


@torch.no_grad()
def _is_exact(model):
    near, far = (model(IDS, position_ids=torch.arange(9)[None] + n).logits for n in (0, 2**24))
    return bool((near - far).abs().max() < 1e-4)


def test_one_instance_alone_and_back_again():
    model, other = tiny.model(), tiny.model()
    before, classes = model(IDS).logits, [type(each) for each in model.modules()]
    assert fastpe.hf.patch(model) == fastpe.hf.patch(model)
    assert [type(each) for each in model.modules()] == classes
    assert _is_exact(model) and not _is_exact(other) and not _is_exact(tiny.model())
    for _ in range(2):
        fastpe.hf.unpatch(model)
        assert torch.equal(model(IDS).logits, before)


def test_copies_pickles_and_saved_weights(tmp_path):
    model, plain, file = _patched(), tiny.model(), io.BytesIO()
    torch.save([model, plain], file)
    loaded, loaded_plain = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    twin = copy.deepcopy(model)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for name, each in (("patched", model), ("plain", plain)):
        each.save_pretrained(tmp_path / name)
    for path in (tmp_path / "plain").iterdir():
        assert path.read_bytes() == (tmp_path / "patched" / path.name).read_bytes()
    fastpe.hf.unpatch(model)
    assert _is_exact(twin) and _is_exact(loaded) and not _is_exact(loaded_plain)
    assert not _is_exact(AutoModelForCausalLM.from_pretrained(tmp_path / "patched"))


@pytest.mark.parametrize("first", [True, False])
def test_lora_before_or_after(first):
    model = _patched() if first else tiny.model()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "k_proj"]))
    if not first:
        fastpe.hf.patch(model)
    model(IDS, labels=IDS).loss.backward()
    assert _is_exact(model) and _is_exact(model.merge_and_unload())


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "olmo2"])
@pytest.mark.parametrize("how", ["float32", "autocast", "cast before", "cast after"])
@thorough_unless("llama", ["deepseek_v3", "float32"])
def test_the_cache_holds_the_same(name, how):
    plain, model = tiny.model(name), tiny.model(name)
    fastpe.hf.patch(model.bfloat16() if how == "cast before" else model)
    with torch.autocast("cpu", enabled=how == "autocast"):
        ours, theirs = (
            (each.bfloat16() if how.startswith("cast") else each)(IDS).past_key_values.layers[0]
            for each in (model, plain)
        )
    near = {"rtol": 0, "atol": 0.02 * theirs.keys.abs().max().item()} if how != "float32" else CLOSE
    assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), **near)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("derived", [False, True])
def test_gradient_checkpointing(reentrant, derived):
    plain, model = tiny.model().train(), tiny.model().train()
    for each in () if derived else (model, plain):
        each.model.rotary_emb.inv_freq[2] = 0.7
    with contextlib.nullcontext() if derived else pytest.warns(match="contradicts the config"):
        fastpe.hf.patch(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, plain):
        each(IDS, labels=IDS, use_cache=False).loss.backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)), **CLOSE)


@pytest.mark.parametrize("how", [{}, {"num_beams": 3}, {"cache_implementation": "static"}])
def test_generation_with_left_padding(how):
    mask = torch.tensor([[0] * 4 + [1] * 5, [1] * 9])
    ours, theirs = (
        each.generate(IDS, attention_mask=mask, min_new_tokens=6, max_new_tokens=6, **how)
        for each in (_patched(), tiny.model())
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "deepseek_v3"])
@thorough_when(lambda given: given["name"] != "llama")
def test_compile_with_a_full_graph(name):
    graphs, model, plain = [], _patched(name), tiny.model(name)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    for each in (model, plain):
        got = torch.compile(each, fullgraph=True, backend=backend)(IDS, use_cache=False).logits
        assert_close(got, plain(IDS).logits, **CLOSE)
        got.sum().backward()
    # fastpe makes the exact tables, and the compiler gets the model's own rotation to fuse.
    assert ["fastpe.rotate" in code for code in graphs] == [True, False]
    assert "fastpe.rotate_qk" not in graphs[0]


@pytest.mark.parametrize("is_first", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_compile_notices_a_patch_and_takes_any_length(is_first):
    torch.compiler.reset()
    model, plain, other = (tiny.model("granite", num_hidden_layers=1) for _ in range(3))
    gc.collect()
    (fastpe.hf.unpatch if is_first else fastpe.hf.patch)(other)  # This decides what is wrapped.
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    assert not _is_exact(compiled)
    fastpe.hf.patch(model)
    assert _is_exact(compiled)
    with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"):
        ids, positions = tiny.tokens(length=13), torch.arange(13)[None]
        assert_close(compiled(ids, position_ids=positions).logits, plain(ids).logits, **CLOSE)


@pytest.mark.thorough
def test_compile_with_gradient_checkpointing():
    torch.compiler.reset()
    # An unpatched Llama cannot be compiled like this if the `kernels` package is installed.
    plain, model = (make("cohere", num_hidden_layers=1).train() for make in (tiny.model, _patched))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for each in (torch.compile(model, fullgraph=True, backend="aot_eager"), plain):
        each(IDS, use_cache=False).logits.sin().mean().backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)), **CLOSE)


def test_export_vmap_inference_mode_and_the_meta_device():
    model, plain = _patched(num_hidden_layers=1), tiny.model(num_hidden_layers=1)
    expected, far = plain(IDS).logits, {"position_ids": torch.arange(9)[None] + 2**24}
    with torch.inference_mode():
        assert_close(model(IDS, **far).logits, expected, **CLOSE)
    model(IDS, labels=IDS).loss.backward()
    far |= {"use_cache": False, "attention_mask": torch.ones_like(IDS)}
    exported = torch.export.export(model, (IDS,), far).module()
    assert "fastpe.rotate_qk" in exported.code
    assert_close(exported(IDS, **far).logits, expected, **CLOSE)
    rotary, positions = model.model.rotary_emb, torch.arange(12).view(2, 2, 3) + 2**24
    mapped = torch.vmap(rotary, (None, 0))(expected, positions)
    assert_close(mapped[1][1], rotary(expected, positions[1])[1])
    assert rotary.to("meta")(expected.to("meta"), positions[0].to("meta"))[0].is_meta


def test_the_models_of_a_pipeline_are_patched_each_by_itself():
    model = tiny.model()
    parts = {
        "encoder": model,
        "again": model,
        "tokenizer": None,
        "lone": tiny.model().model.rotary_emb,
    }
    with pytest.warns(UserWarning, match="lone: left alone, since no layer calls"):
        report = fastpe.hf.patch(pipeline := types.SimpleNamespace(components=parts))
    assert [each.module for each in report.exact] == ["encoder.model.rotary_emb"]
    fastpe.hf.unpatch(pipeline)
    assert not _is_exact(model)


def test_under_accelerates_hooks():
    model = tiny.model()
    for each in (model.model.rotary_emb, *(layer.self_attn for layer in model.model.layers)):
        hooks.add_hook_to_module(each, hooks.ModelHook())
    fastpe.hf.patch(model)
    assert _is_exact(model)
    fastpe.hf.unpatch(model)
    assert not _is_exact(model)


def test_an_unknown_model_type_is_derived_and_checked():
    model = tiny.model("helium")
    model.config.to_dict = lambda: {"model_type": "tomorrow", "head_dim": 16}
    assert fastpe.hf.patch(model).exact and _is_exact(model)


@pytest.mark.parametrize("learned", [False, True])
def test_other_frequencies_are_fused_with_the_models_own_tables(learned):
    model = tiny.model()
    rotary = model.model.rotary_emb
    if learned:
        rotary.register_parameter("gain", torch.nn.Parameter(torch.ones(())))
    else:
        rotary.inv_freq[-2] *= 1.01
    expected = model(IDS).logits
    with contextlib.nullcontext() if learned else pytest.warns(match="contradicts the config"):
        report = fastpe.hf.patch(model)
    assert report.fused == report.parts and "own cos and sin" in str(report)
    with torch.profiler.profile() as profile:
        assert_close(model(IDS).logits, expected, **CLOSE)
    assert "aten::neg" not in {each.key for each in profile.key_averages()}


def test_code_that_uses_the_tables_itself_gets_them():
    model, seen = tiny.model(), []

    def look(_layer, _args, kwargs):
        cos, sin = kwargs["position_embeddings"]
        seen.append(
            [cos.shape, 2 * cos[:, 1:] - sin.mean(), torch.cat([cos, -sin]), cos.to(torch.half)]
        )

    model.model.layers[0].self_attn.register_forward_pre_hook(look, with_kwargs=True)
    model(IDS)
    fastpe.hf.patch(model)
    model(IDS)
    # They are the model's own kind of tensor, with the exact values that the layers rotate by.
    assert_close(*seen, check_stride=True)


def test_what_is_no_rotation_is_left_alone(monkeypatch):
    both = torch.nn.ModuleList([tiny.model(), tiny.model("qwen2")])
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    expected, classes = both[0](IDS).logits, [type(each) for each in both[0].modules()]
    with pytest.raises(ValueError, match=r"nothing in this .* can be patched.*no rotation"):
        fastpe.hf.patch(both[0])
    with pytest.warns(UserWarning, match=r"0\.model\.rotary_emb.*left alone"):
        report = fastpe.hf.patch(both)
    assert (len(report.left), len(report.exact)) == (1, 1) and _is_exact(both[1])
    assert [type(each) for each in both[0].modules()] == classes
    assert torch.equal(both[0](IDS).logits, expected)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("bert", r"no rotary module.* embeddings\.position_embeddings\.weight.*fastpe\.embed"),
        ("gpt2", r"no rotary module.* wpe\.weight.*fastpe\.embed"),
        ("whisper", r'no rotary module.*add_positional\(x, "whisper"\)'),
        ("t5", r"no rotary module.*other positional encodings"),
        ("esm", r"no rotary module.*position_embeddings"),  # Its rotation is switched off.
        ("roformer", r"rotates in the method RoFormerSelfAttention\.apply_rot.*apply_rotary"),
        ("llama", r"meta device.*load the weights first"),
    ],
)
def test_a_model_with_nothing_to_patch_is_told_why(name, advice):
    with torch.device("meta"):
        model = AutoModel.from_config(CONFIG_MAPPING[name](vocab_size=60000, num_hidden_layers=1))
    with pytest.raises(ValueError, match=advice):
        fastpe.hf.patch(model)


def test_what_is_no_model_is_refused():
    with pytest.raises(ValueError, match="no rotary module"):
        fastpe.hf.patch(torch.nn.Linear(2, 2))
    for function in (fastpe.hf.patch, fastpe.hf.unpatch):
        with pytest.raises(TypeError, match="Module or a diffusers pipeline, not str"):
            function("llama")


def test_print_shows_the_patch():
    model = tiny.model()
    before = repr(model)
    fastpe.hf.patch(model)
    assert repr(model).count("patched by fastpe") == 2
    fastpe.hf.unpatch(model)
    assert repr(model) == before


def _gradients(model):
    model.zero_grad()
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize("first", [True, False])
def test_a_layer_whose_forward_is_checkpointed_or_called_directly(first):
    model = (_patched if first else tiny.model)("qwen3")
    for attn in (layer.self_attn for layer in model.model.layers):
        attn.forward = functools.partial(checkpoint, attn.forward, use_reentrant=False)
    if not first:
        assert len(fastpe.hf.patch(model).norms) == 4
    with own_rotations() as unfused:
        assert_close(_gradients(model), _gradients(tiny.model("qwen3")), **CLOSE)
    assert not unfused


def apply_rotary(x, cos, sin):
    return x * cos + modeling_llama.rotate_half(x) * sin


class _Rotating(GradientCheckpointingLayer):
    calls = 0

    def forward(self, x, cos, sin):
        self.calls += 1
        return apply_rotary(x, cos, sin).sin()


def test_checkpointing_stays_on_under_an_accelerate_hook():
    layer, x = _Rotating(), torch.rand(2, 3, 5, 8, requires_grad=True)
    layer.gradient_checkpointing = True
    layer._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)
    fastpe.hf.patch(hooks.add_hook_to_module(layer, hooks.ModelHook()))
    with own_rotations() as unfused:
        layer(x, *torch.rand(2, 5, 8)).sum().backward()
    assert layer.calls == 2 and not unfused


@pytest.mark.parametrize("first", [True, False])
def test_a_parametrization_can_be_removed(first):
    model = _patched() if first else tiny.model()
    attn = model.model.layers[0].self_attn
    attn.gain = torch.nn.Parameter(torch.ones(1))
    parametrize.register_parametrization(attn, "gain", torch.nn.Identity())
    if not first:
        fastpe.hf.patch(model)
    parametrize.remove_parametrizations(attn, "gain")
    assert type(attn) is modeling_llama.LlamaAttention
    with own_rotations() as unfused:
        assert _is_exact(pickle.loads(pickle.dumps(model)))
    assert not unfused


def test_a_float16_model_with_dynamic_scaling_under_bfloat16_autocast():
    how = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 4}
    given = torch.zeros(1, dtype=torch.float16), torch.arange(9)[None]
    with torch.autocast("cpu"):
        ours, theirs = (m(**how).half().model.rotary_emb(*given) for m in (_patched, tiny.model))
    assert_close(ours, theirs, rtol=0, atol=2e-3)


def test_what_the_kernels_package_has_replaced_is_reported_as_left():
    kernels = pytest.importorskip("kernels", "0.19")

    def kernelized(name, forward):
        kernel, model = (
            type("Kernel", (torch.nn.Module,), {"forward": forward}),
            tiny.model("qwen3"),
        )
        repository = type("Repository", (), {"load": lambda _: kernel})()
        with kernels.use_kernel_mapping({name: {"cpu": repository}}, inherit_mapping=False):
            return kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")

    with pytest.raises(ValueError, match=r"apply_rotary_pos_emb: left alone.* has replaced it"):
        fastpe.hf.patch(kernelized("rotary_pos_emb", lambda _, q, k, cos, sin, axis=1: (q, k)))
    report = fastpe.hf.patch(kernelized("RMSNorm", lambda _, x: x))
    assert report.exact and {each.status for each in report.norms} == {"left"}


def test_the_last_unpatch_leaves_nothing_in_the_library():
    model = tiny.model("exaone4")  # No other test patches this family.
    family = sys.modules[type(model).__module__]

    def state():
        members = [*vars(family).values(), *(type(each).forward for each in model.modules())]
        return set(vars(family)), [
            f.__code__ for each in members for f in unwrapped(each) if f.__globals__ is vars(family)
        ]

    before = state()
    fastpe.hf.patch(model)
    twin = copy.deepcopy(model)
    fastpe.hf.unpatch(model)
    assert state() != before
    with own_rotations():
        twin(IDS)
    fastpe.hf.unpatch(twin)
    assert state() == before


def test_the_report_of_a_16_bit_model_says_that_a_text_can_change():
    assert "greedy text" in str(fastpe.hf.patch(tiny.model().bfloat16()))
    assert "greedy text" not in str(fastpe.hf.patch(tiny.model()))


def test_a_pickle_works_in_a_process_that_has_patched_nothing(tmp_path):
    torch.save([_patched(), IDS, tiny.model()(IDS).logits], path := tmp_path / "model.pt")
    run_python(f"""
        import torch
        model, ids, expected = torch.load({str(path)!r}, weights_only=False)
        with torch.profiler.profile() as profile:
            far = model(ids, position_ids=torch.arange(9)[None] + 2**24).logits
        torch.testing.assert_close(far, expected, rtol=1e-4, atol=1e-4)
        assert "aten::neg" not in [each.key for each in profile.key_averages()]
    """)
