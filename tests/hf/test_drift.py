"""Apart from the rotation's own arithmetic, a patched model does what an unpatched one would."""

import collections
import contextlib
import copy
import functools
import io
import pickle
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import fastpe
from fastpe.hf import _shortcut

from ..support import tiny
from ..support.marks import thorough_unless
from .watching import own_rotations

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:fastpe.hf", "ignore::FutureWarning"),
]
IDS = tiny.tokens()
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 8}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
LONGROPE |= {"original_max_position_embeddings": 64}


class Twins:
    """A model that gets patched and one that does not, to which a user does the same things."""

    def __init__(self, stack, name="llama", **changes):
        self.stack, self.calls = stack, collections.Counter()
        self.models = [tiny.model(name, **changes).train() for _ in range(2)]
        self.family = sys.modules[type(self.models[0]).__module__]
        self.apply = self.family.apply_rotary_pos_emb
        self.attention = type(self.models[0].model.layers[0].self_attn)
        self.rotary = type(self.models[0].model.rotary_emb)
        #: Whether a part of the rotation itself is no longer the model's, so that `patch` refuses.
        self.replaced = False

    def each(self, change):
        for model in self.models:
            change(model)

    def wrap(self, owner, name, change, keeps_name=True):
        """Wraps a function or a method, so that it counts its calls and changes its result."""
        inner = getattr(owner, name)

        def wrapper(*args, **kwargs):
            self.calls[name] += 1
            return change(inner(*args, **kwargs))

        wrapper = functools.wraps(inner, updated=())(wrapper) if keeps_name else wrapper
        self.stack.enter_context(mock.patch.object(owner, name, wrapper))

    def observed(self, model, length):
        """Returns the logits, the gradients and the calls of wrappers in one training step."""
        self.calls.clear()
        model.zero_grad()
        positions = torch.arange(length)[None].clone()
        logits = model(tiny.tokens(length=length), position_ids=positions, use_cache=False).logits
        positions += 5  # A data loader refills its buffer before the backward pass.
        logits.sin().mean().backward()
        return [logits.detach(), *(each.grad for each in model.parameters())], dict(self.calls)

    def compare(self, length=9):
        (ours, our_calls), (theirs, their_calls) = (self.observed(m, length) for m in self.models)
        assert our_calls == their_calls
        for a, b in zip(ours, theirs, strict=True):
            assert_close(a, b, rtol=0, atol=1e-4 * float(b.abs().max()) + 1e-7)


def _patch(twins):
    refusal = pytest.raises(ValueError, match="apply_rotary_pos_emb: left alone")
    with warnings.catch_warnings(), refusal if twins.replaced else contextlib.nullcontext():
        warnings.filterwarnings("ignore", ".*contradicts the config")
        fastpe.hf.patch(twins.models[0])


def _scaled(pair):
    return 0.9 * pair[0], pair[1]


def _edit_in_place(_module, _inputs, tables):
    cos, sin = tables
    cos[..., -3:] = abs(cos[..., :3]) * (cos[..., 1:4] > 0)
    sin.data[:, 2].mul_(0.5)


def _shift_positions(_module, args, kwargs):
    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": 2 * kwargs["position_ids"]}
    return (args[0], 2 * args[1], *args[2:]), kwargs


def _edit_for_one_layer(_module, args, kwargs):
    cos, sin = kwargs["position_embeddings"]
    return args, kwargs | {"position_embeddings": (cos.flip(1), -sin)}


def _scale_frequencies(model):
    for name, each in model.model.rotary_emb.named_buffers():
        if name.endswith("inv_freq"):
            each.data[1] *= 1.02


def _replace_frequencies(model):
    for name, each in list(model.model.rotary_emb.named_buffers()):
        setattr(model.model.rotary_emb, name, each / 3)


def _replace_rotary_forward(twins):
    """Puts in a function that has a closure, and whose calls count."""
    own = twins.rotary.forward

    def forward(self, x, position_ids, layer_type=None):
        twins.calls["replacement"] += 1
        return own(self, x, position_ids.clamp(max=6), *filter(None, [layer_type]))

    twins.stack.enter_context(mock.patch.object(twins.rotary, "forward", forward))


def _scale_attention(model):
    for name in vars(model.model.rotary_emb):
        if name.endswith("attention_scaling"):
            setattr(model.model.rotary_emb, name, 1.1)


def _pickled(twins):
    if twins.family.apply_rotary_pos_emb is not twins.apply:
        return  # With the `kernels` package, not even a plain model can then be loaded.
    torch.save(twins.models, file := io.BytesIO())
    twins.models = torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _checkpoint(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.disable_input_require_grads()  # Its hook could not be pickled, and no weight is frozen.


def _use_eager_attention(twins):
    twins.each(lambda model: model.set_attn_implementation("eager"))
    twins.wrap(twins.family, "eager_attention_forward", _scaled)


def _replace_apply_function(twins):
    def apply_rotary_pos_emb(q, k, cos, sin):
        return tuple(x * cos[:, None] + x.flip(-1) * sin[:, None] for x in (q, k))

    with_ours = mock.patch.object(twins.family, "apply_rotary_pos_emb", apply_rotary_pos_emb)
    twins.stack.enter_context(with_ours)
    twins.replaced = True


def _wrap_helper(twins):
    twins.wrap(twins.family, "rotate_half", torch.neg)
    twins.replaced = True


def _swap_rotary_module(twins):
    for model in twins.models:
        model.model.rotary_emb = twins.rotary(model.config)
        _scale_frequencies(model)


def _edit_norms(model):
    for name, each in model.named_modules():
        if name.endswith("k_norm"):
            each.eps = each.variance_epsilon = 0.3
            each.weight.data[1] = -2


ACTIONS = {
    "patch": _patch,
    "unpatch": lambda t: fastpe.hf.unpatch(t.models[0]),
    "patch another": lambda t: fastpe.hf.patch(tiny.model("qwen2", num_hidden_layers=1)),
    "wrap attention": lambda t: t.wrap(t.attention, "forward", _scaled),
    "wrap attention bare": lambda t: t.wrap(t.attention, "forward", _scaled, keeps_name=False),
    "wrap eager attention": _use_eager_attention,
    "wrap apply": lambda t: t.wrap(t.family, "apply_rotary_pos_emb", _scaled),
    "wrap apply bare": lambda t: t.wrap(t.family, "apply_rotary_pos_emb", _scaled, False),
    "replace apply": _replace_apply_function,
    "wrap rotate_half": _wrap_helper,
    "wrap rotary": lambda t: t.wrap(t.rotary, "forward", _scaled),
    "watch rotary": lambda t: t.wrap(t.rotary, "forward", tuple, keeps_name=False),
    "edit tables": lambda t: t.each(
        lambda m: m.model.rotary_emb.register_forward_hook(_edit_in_place)
    ),
    "edit tables first": lambda t: t.each(
        lambda m: m.model.rotary_emb.register_forward_hook(_edit_in_place, prepend=True)
    ),
    "edit positions": lambda t: t.each(
        lambda m: m.model.rotary_emb.register_forward_pre_hook(_shift_positions, with_kwargs=True)
    ),
    "edit one layer's tables": lambda t: t.each(
        lambda m: m.model.layers[1].self_attn.register_forward_pre_hook(
            _edit_for_one_layer, with_kwargs=True
        )
    ),
    "edit frequencies": lambda t: t.each(_scale_frequencies),
    "edit attention scaling": lambda t: t.each(_scale_attention),
    "replace frequencies": lambda t: t.each(_replace_frequencies),
    "replace rotary forward": _replace_rotary_forward,
    "take no shortcut, as on a GPU": lambda t: t.stack.enter_context(
        mock.patch.object(_shortcut, "take", return_value=None)
    ),
    "edit norms": lambda t: t.each(_edit_norms),
    "swap rotary": _swap_rotary_module,
    "checkpoint": lambda t: t.each(lambda m: _checkpoint(m, False)),
    "checkpoint reentrant": lambda t: t.each(lambda m: _checkpoint(m, True)),
    "double": lambda t: t.each(torch.nn.Module.double),
    "copy": lambda t: setattr(t, "models", copy.deepcopy(t.models)),
    "pickle": _pickled,
    "longer input": lambda t: t.compare(length=21),
}


def _play(names, *args, **kwargs):
    with contextlib.ExitStack() as stack:
        twins = Twins(stack, *args, **kwargs)
        for name in names:
            ACTIONS[name](twins)
        twins.compare()


@pytest.mark.parametrize("action", list(ACTIONS)[1:])
def test_each_action_before_and_after_a_patch(action):
    _play(["patch", action])
    _play([action, "patch"])


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from([*ACTIONS, "patch", "patch"]), min_size=3, max_size=8),
    st.sampled_from([("llama", {}), ("llama", DYNAMIC), ("gemma3_text", {}), ("olmo2", {})]),
)
def test_random_sequences_of_actions(names, kind):
    _play(["patch", *names], kind[0], **kind[1])


def test_code_that_changes_between_two_patches():
    _play(["patch", "unpatch"])
    with own_rotations() as unfused:
        _play(["wrap attention", "wrap eager attention", "patch"])
    assert not unfused


@pytest.mark.parametrize("action", ["wrap apply", "wrap apply bare", "wrap attention bare"])
def test_the_kernel_still_runs_inside_a_wrapper(action):
    with own_rotations() as unfused:
        _play([action, "patch"])
    assert not unfused


def test_dynamic_scaling_remembers_the_longest_input_as_the_models_own_does():
    _play(["patch", "longer input"], **DYNAMIC)


def _true_tables(rotary, positions):
    """Returns cos and sin from the reference, in the form of Llama's."""
    unit = torch.tensor([1.0] * 8 + [0.0] * 8).expand(len(positions), 16).numpy()
    turned = fastpe.reference.apply_rotary(unit, rotary, positions=positions.numpy())
    return tuple(each.repeat(1, 2)[None] for each in torch.from_numpy(turned).chunk(2, -1))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("steps", ["cp", "pc", "pcp", "pcb", "cbp"])
@pytest.mark.parametrize(
    "changes", [{}, DYNAMIC, {"rope_parameters": LONGROPE}], ids=["plain", "dynamic", "longrope"]
)
@thorough_unless({}, "pcp")
def test_angles_are_exact_however_a_cast_has_rounded_the_frequencies(dtype, steps, changes):
    """The steps are to cast, to patch, and to cast back to float32."""
    model = tiny.model(num_hidden_layers=1, **copy.deepcopy(changes))
    for step in steps:
        if step == "p":
            assert fastpe.hf.patch(model).exact
        else:
            model.to(dtype if step == "c" else torch.float32)
    for start in (0, 8000):
        positions = torch.arange(start, start + 7)
        got = model.model.rotary_emb(torch.zeros(1, dtype=model.dtype), positions[None])
        expected = _true_tables(fastpe.Rotary.from_config(model.config), positions)
        assert_close(got, tuple(each.to(model.dtype) for each in expected))


def test_a_small_edit_is_not_mistaken_for_rounding():
    models, arguments = (tiny.model(), tiny.model()), (torch.zeros(1), torch.tensor([[8000]]))
    fastpe.hf.patch(models[0])
    for each in models:
        each.model.rotary_emb.inv_freq[0] *= 1.0001
    assert_close(*(each.model.rotary_emb(*arguments) for each in models), rtol=0, atol=0)


def test_learning_the_frequencies_after_a_patch():
    gradients = []
    for model in (tiny.model(), tiny.model()):
        if not gradients:
            fastpe.hf.patch(model)
        rates = model.model.rotary_emb.inv_freq.requires_grad_()
        # Older releases of transformers give the frequencies no gradient, patched or not.
        loss = model(IDS, labels=IDS).loss
        gradients.append(torch.autograd.grad(loss, rates, allow_unused=True))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("garbage", [0.0, float("nan"), 3e38])
def test_frequencies_that_contradict_the_config_get_a_warning(garbage):
    model = tiny.model()
    model.model.rotary_emb.to_empty(device="cpu").inv_freq.fill_(garbage)
    expected = model(IDS).logits
    with pytest.warns(UserWarning, match=r"inv_freq in model\.rotary_emb contradicts the config"):
        assert not fastpe.hf.patch(model).exact
    assert_close(model(IDS).logits, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_other_models_keep_their_bits_and_can_be_pickled():
    patched, other = tiny.model(), tiny.model()
    before, expected = modeling_llama.apply_rotary_pos_emb, other(IDS).logits
    fastpe.hf.patch(patched)
    seen = []

    def run_the_other_in_a_thread(*_):
        thread = threading.Thread(target=lambda: seen.append(other(IDS).logits))
        thread.start()
        thread.join()

    def fail(*_):
        raise KeyboardInterrupt

    patched.model.layers[0].self_attn.q_proj.register_forward_hook(run_the_other_in_a_thread)
    patched.model.layers[1].self_attn.q_proj.register_forward_hook(fail)
    with pytest.raises(KeyboardInterrupt):
        patched(IDS)
    assert torch.equal(seen[0], expected) and torch.equal(other(IDS).logits, expected)
    assert modeling_llama.apply_rotary_pos_emb is before
    assert pickle.loads(pickle.dumps(before)) is before
    assert torch.equal(pickle.loads(pickle.dumps(other))(IDS).logits, expected)
