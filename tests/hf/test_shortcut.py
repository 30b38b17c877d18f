"""A patched rotary module computes no table of its own, unless that could change a result."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import fastpe
from census import fit, keys, models
from fastpe.hf import _angles, _marks, _shortcut

from ..support import tiny
from .watching import own_tables

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:fastpe.hf")]
X, POSITIONS = torch.zeros(1), torch.arange(14).view(2, 7)


def _twins(name="llama", cls=None):
    """Returns the rotary module of a patched model, and an unpatched copy of it."""
    model = tiny.model(name, num_hidden_layers=1)
    owner = next(each for each in model.modules() if hasattr(each, "rotary_emb"))
    if cls:
        owner.rotary_emb = cls(model.config)
    plain = copy.deepcopy(owner.rotary_emb)
    assert fastpe.hf.patch(model).exact
    return owner.rotary_emb, plain


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_cosine_is_computed_even_by_a_cast_copy(dtype):
    patched, plain = _twins()
    patched, x = copy.deepcopy(patched).to(dtype), X.to(dtype)
    patched(x, POSITIONS)  # The first call of each kind probes the module's own code.
    with torch.profiler.profile() as profile:
        cos, sin = patched(x, POSITIONS)
    assert not {"aten::cos", "aten::cos_"} & {each.key for each in profile.key_averages()}
    assert_close((cos, sin), plain(x, POSITIONS), check_stride=True)
    assert cos.untyped_storage().data_ptr() != sin.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    "positions",
    [POSITIONS[0], POSITIONS[None], POSITIONS.short(), -POSITIONS / 3, POSITIONS[:, :0]],
)
def test_unusual_positions(positions):
    patched, plain = _twins()
    try:
        expected = plain(X, positions)
    except (IndexError, RuntimeError) as error:  # Older releases of transformers need two axes.
        with pytest.raises(type(error)):
            patched(X, positions)
    else:
        assert_close(patched(X, positions), expected)


def test_the_shortcut_returns_when_an_edit_is_undone():
    patched, _ = _twins()
    for factor, runs in ((0.25, True), (4, False)):
        patched.inv_freq.numpy()[1:] *= factor
        with own_tables() as computed:
            patched(X, POSITIONS)
        assert computed.called == runs


def _swap_sections(module, _):
    module.mrope_section[:2] = module.mrope_section[1::-1]


def _replace_method(module, monkeypatch):
    monkeypatch.setattr(type(module), "recomposition_frequencies", lambda _, each: each[0])


def _override_method(module, _):
    module.recomposition_frequencies = lambda each: each[1]


def _shadow_attribute(module, monkeypatch):
    monkeypatch.setattr(type(module), "attention_scaling", property(lambda _: 2.0), raising=False)


def _replace_global(module, monkeypatch):
    stacking = mock.Mock(wraps=torch, float=torch.float, cat=lambda each, dim: each[0])
    monkeypatch.setattr(f"{type(module).__module__}.torch", stacking)


@pytest.mark.parametrize(
    "edit", [_swap_sections, _replace_method, _override_method, _shadow_attribute, _replace_global]
)
def test_an_edit_of_anything_that_forward_uses_counts(edit, monkeypatch):
    patched, plain = _twins("qwen2_vl_text")
    positions = torch.stack([POSITIONS, 2 * POSITIONS, 3 * POSITIONS])
    with own_tables() as computed:
        before = patched(X, positions)
    assert not computed.called
    for each in (patched, plain):
        edit(each, monkeypatch)
    assert_close(after := patched(X, positions), plain(X, positions), rtol=0, atol=0)
    assert before[0].shape != after[0].shape or not torch.allclose(before[0], after[0], atol=1e-3)


class _Surprising(LlamaRotaryEmbedding):
    """Does something else at a position that no probe tries."""

    def forward(self, x, position_ids):
        return super().forward(x, position_ids * (position_ids != 123_456))


class _Hiding(LlamaRotaryEmbedding):
    def forward(self, x, position_ids):
        angles = (position_ids * (position_ids != 123_456))[..., None] * self.inv_freq.repeat(2)
        return angles.cos(), angles.sin()


@pytest.mark.parametrize("cls", [_Surprising, _Hiding])
def test_other_peoples_code_always_runs_and_still_gets_exact_angles(cls):
    patched, plain = _twins(cls=cls)
    odd, far = torch.tensor([[123_456]]), POSITIONS + 2**24
    assert_close(patched(X, odd), plain(X, odd), rtol=0, atol=0)
    assert_close(patched(X, far), _twins()[0](X, far), rtol=0, atol=0)


def _derived(site):
    """Returns a rotary module with values, and its angles by layer type."""
    with contextlib.suppress(Exception):  # Some rotary modules cannot be built alone.
        subject = keys.Subject(type(site.rotary), type(site.config), fit.layer_types(site)[0])
        module = subject.module(config := subject.config(**fit.sections(subject)[1]))
        if _angles.takes_positions(type(module)):
            found = {k: _angles.derive(module, config, k) for k in _angles.layer_types(module)}
            return module, {k: angles for k, (_, angles, _) in found.items() if angles}
    return None, {}


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
def test_in_every_family_the_shortcut_gives_what_the_checked_tables_give():
    skipped = []
    for module, derived in (_derived(s) for name in models.folders() for s in models.sites(name)):
        for layer_type, angles in derived.items():
            _marks.put(module, _marks.Mark((type(module),), {layer_type: angles}, False))
            for dtype, tokens in itertools.product(
                (torch.float32, torch.bfloat16), ((1, 1), (3, 3), (2, 300))
            ):
                where = torch.randint(2000, (*tokens, angles.axis_count)).numpy()
                given = (X.to(dtype), _angles.arranged(where, angles.order), layer_type)
                with own_tables() as computed:
                    got = module(*given[: 3 if layer_type else 2])
                with mock.patch.object(_shortcut, "take", return_value=None):
                    assert_close(got, module(*given[: 3 if layer_type else 2]), rtol=0, atol=0)
                skipped.append(not computed.called)
    assert sum(skipped) > 0.95 * len(skipped)
