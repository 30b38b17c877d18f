"""A rotation that could mean two things is refused, and the argument that it names settles it."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fastpe
from fastpe import Rotary

from .support.cases import assert_same_bits
from .support.differentiable import needs_jit
from .support.marks import thorough_for
from .support.models import Wrapped

K = np.random.default_rng(0).uniform(-1, 1, (2, 3, 5, 32)).astype("f4")
TABLES = np.random.default_rng(1).uniform(-1, 1, (2, 2, 9, 32)).astype("f4")
WHERE = {
    "nothing": {},
    "offset": {"offset": 7},
    "offsets": {"offset": np.array([127, 3], "i1")},
    "positions": {"positions": np.array([[9, 2, 4, 4, 1], [0, 1, 2, 3, 8]])},
    "matrices": {"cos": TABLES[0, 0], "sin": TABLES[1, 0], "offset": 3},
    "rows": {"cos": TABLES[0, :, :5], "sin": TABLES[1, :, :5]},
}


def _compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


@pytest.mark.parametrize("function", [fastpe.apply_rotary_qk, fastpe.reference.apply_rotary_qk])
@pytest.mark.parametrize("lengths", [(1, 5), (5, 2)])
def test_different_lengths_need_align(function, lengths):
    function(K, K)  # The recording that this leaves must not serve the next call.
    with pytest.raises(ValueError, match=f"q has {lengths[0]} tokens .* align="):
        function(*(K[:, :, :n] for n in lengths))
    with pytest.raises(ValueError, match="align is 'left'"):
        function(K, K, align="left")


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("align", ["start", "end"])
@thorough_for(["ptx", "matrices"], ["ptx", "rows"], ["ptx", "offsets"])
def test_queries_get_the_positions_of_the_keys_that_they_are_aligned_with(place, align, where):
    how = {name: place.put(each) for name, each in WHERE[where].items()}
    expected = place.get(fastpe.apply_rotary(place.put(K), **how))
    for length in (2, 1, 5):
        own = slice(length) if align == "start" else slice(-length, None)
        both = place.put(K[:, :, own].copy()), place.put(K.copy())
        fastpe.apply_rotary_qk(*both, **how, align=align, out=both)
        assert_same_bits(place.get(both[0]), expected[:, :, own])
        assert_same_bits(place.get(both[1]), expected)


def test_a_bad_out_of_keys_leaves_the_queries_unwritten():
    q = K[:, :, :1].copy()
    with pytest.raises(ValueError, match="out has shape"):
        fastpe.apply_rotary_qk(q, K, align="end", out=(q, K[0].copy()))
    assert_same_bits(q, K[:, :, :1])


@pytest.mark.parametrize("where", ["offsets", "positions"])
@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(_compiled, marks=pytest.mark.slow)])
@thorough_for([_compiled, "positions"])
def test_the_gradients_of_aligned_queries(where, wrap):
    how = {name: torch.tensor(each) for name, each in WHERE[where].items()}
    k, q = (torch.tensor(each, requires_grad=True) for each in (K, K[:, :, 3:]))
    both = wrap(lambda q, k: fastpe.apply_rotary_qk(q, k, **how, align="end"))(q, k)
    of_q, of_k = torch.autograd.grad(both, (q, k), (q.detach(), k.detach()))
    assert_close(of_q, of_k[:, :, 3:], rtol=0, atol=0)


def test_an_exported_alignment_under_vmap():
    module = Wrapped(lambda q, k: fastpe.apply_rotary_qk(q, fastpe.add_positional(k), align="end"))
    k = torch.tensor(K)
    program = torch.export.export(module, (k[0, :, 3:], k[0])).module()
    of_q, of_k = torch.vmap(program, (2, 0))(k[:, :, 3:].movedim(0, 2), k)
    assert_close(of_k, fastpe.apply_rotary(fastpe.add_positional(k)))
    assert_close(of_q, fastpe.apply_rotary(k)[:, :, 3:])


@needs_jit
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_saved_program_refuses_what_the_call_does():
    k, cos = torch.tensor(K), torch.tensor(TABLES[0, 0])
    module = Wrapped(lambda q, k, cos: fastpe.apply_rotary_qk(q, k, cos=cos, sin=cos))
    traced = torch.jit.trace(module, (k, k, cos))
    with pytest.raises(RuntimeError, match="align="):
        traced(k[:, :, :1], k, cos)
    with pytest.raises(RuntimeError, match="can mean two things"):
        traced(k, k, cos[:, :16])
    with pytest.raises(ValueError, match="align="):
        torch.fx.symbolic_trace(fastpe.nn.RotaryEmbedding())(k[:, :, :1], k)


def test_tables_of_half_the_heads_width_need_a_dim():
    from transformers.models.glm import modeling_glm  # `make gpu-check` may lack transformers.

    x, cos, sin = (torch.tensor(each) for each in (K, *TABLES[:, :, :5, :8]))
    of_glm = [each.repeat(1, 1, 2) for each in (cos, sin)]
    with pytest.raises(ValueError, match=r"Rotary\(dim=32\) if .* Rotary\(dim=16\) if"):
        fastpe.apply_rotary(x, cos=of_glm[0], sin=of_glm[1])
    got = fastpe.apply_rotary(x, Rotary(layout="interleaved", dim=16), cos=cos, sin=sin)
    assert_close(got, modeling_glm.apply_rotary_pos_emb(x, x, *of_glm)[0])


@pytest.mark.parametrize(
    "rotary",
    [
        Rotary.axial((16, 16)),
        Rotary.axial((2, 2)),
        *(
            Rotary.from_config({"model_type": name})
            for name in ("qwen2_vl_vision", "pixtral", "dinov3_vit", "kimi_k25_vision")
        ),
    ],
)
@pytest.mark.parametrize("how", [{}, {"positions": np.arange(5)}])
def test_a_grids_rotation_needs_coordinates(rotary, how):
    with pytest.raises(ValueError, match="pass coordinates, with a last axis of size 2"):
        fastpe.apply_rotary(np.zeros((5, rotary.dim)), rotary, **how)


@pytest.mark.parametrize("name", ["qwen2_vl_text", "qwen3_vl_text", "ernie4_5_vl_moe_text"])
def test_a_multimodal_models_text_needs_none(name):
    rotary = Rotary.from_config({"model_type": name})
    x, at = np.ones((5, rotary.dim), "f4"), np.arange(5)[:, None].repeat(3, 1)
    expected = fastpe.reference.apply_rotary(x, rotary, coordinates=at)
    np.testing.assert_allclose(fastpe.apply_rotary(x, rotary), expected, atol=1e-6)


def test_an_index_that_is_known_to_be_outside_a_table(place):
    x, table = place.put(K[0]), place.put(TABLES[0, 0])
    fastpe.add_positional(x, table, offset=4)
    for how, words in (
        ({"offset": 5}, "position 9 is outside"),
        ({"offset": -1}, "position -1 is outside"),
        ({"positions": np.array([0, 1, 9, 2, 3])}, "position 9 is outside"),
    ):
        with pytest.raises(IndexError, match=words):
            fastpe.add_positional(x, table, **how)
    with pytest.raises(IndexError, match="id -1 is outside"):
        fastpe.embed([[3, -1]], table)
    with pytest.raises(IndexError, match=r"5 tokens fit at no offset|position 4 is outside"):
        fastpe.add_positional(x, place.put(TABLES[0, 0, :4]), offset=place.put(np.array(0)))
