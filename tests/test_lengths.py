"""Dynamic NTK scaling and longrope: one call has one length, however it is made or decided."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fastpe
from fastpe import Rotary

from .support.cases import assert_meets_contract, assert_same_bits
from .support.differentiable import leaves, needs_jit
from .support.marks import thorough_for, thorough_when
from .support.models import Wrapped
from .support.places import Emulated

DYNAMIC = Rotary(scaling={"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 16})
LONGROPE = Rotary(
    scaling={
        "rope_type": "longrope",
        "short_factor": [1.0, 1.5, 2.0, 2.5],
        "long_factor": [2.0, 4.0, 8.0, 16.0],
        "original_max_position_embeddings": 16,
        "short_mscale": 1.0,
        "long_mscale": 0.75,
    }
)
each_scaling = pytest.mark.parametrize("rotary", [DYNAMIC, LONGROPE], ids=["dynamic", "longrope"])
K = np.random.default_rng(0).uniform(-1, 1, (2, 3, 100, 8)).astype("f4")


def _by_the_papers(x, rotary, length, positions):
    """In float64, with the formulas of transformers' `modeling_rope_utils`."""
    exponents, gain = np.arange(4) / 4, 1.0
    if rotary is DYNAMIC:
        rates = (10000 * (2 * max(length, 16) / 16 - 1) ** (8 / 6)) ** -exponents
    else:
        factors = rotary.scaling["long_factor" if length > 16 else "short_factor"]
        rates, gain = 10000.0**-exponents / factors, 0.75 if length > 16 else 1.0
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * positions[..., None] * rates) * gain
    return np.concatenate([turned.real, turned.imag], -1)


@each_scaling
@pytest.mark.parametrize("offset", [2, np.array([2, 0])], ids=["int", "array"])
@pytest.mark.parametrize("lengths", [(10, 100), (100, 10), (0, 30), (3, 5)])
@thorough_for(["ptx", (100, 10)], ["ptx", (0, 30)])
def test_q_and_k_of_different_lengths(place, rotary, offset, lengths):
    given = [K[:, :, :n] for n in lengths]
    how = {"offset": place.put(offset), "align": "start"}
    results = fastpe.apply_rotary_qk(*map(place.put, given), rotary, **how)
    for x, got in zip(given, results, strict=True):
        positions = np.reshape(offset, (-1, 1, 1)) + np.arange(x.shape[2])
        exact = _by_the_papers(x, rotary, 2 + max(lengths), positions)
        assert_meets_contract(place.get(got), exact, gain=2)


def _exported(function, q, k):
    free = {"inputs": ({2: torch.export.Dim.DYNAMIC},) * 2}
    return torch.export.export(Wrapped(function), (k, q), dynamic_shapes=free).module()(q, k)


WAYS = {
    "eager": lambda f, q, k: f(q, k),
    "gradients": lambda f, q, k: f(*leaves([q, k])),
    "forward mode": lambda f, q, k: torch.func.jvp(f, (q, k), (q, k))[1],
    "vmap": lambda f, q, k: [each[0] for each in torch.func.vmap(f)(q[None], k[None])],
    "compile": lambda f, q, k: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager")(
        q, k
    ),
    "export": _exported,
    "trace": lambda f, q, k: torch.jit.trace(f, (k, q))(q, k),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("way", [*list(WAYS)[:-1], pytest.param("trace", marks=needs_jit)])
@pytest.mark.parametrize("offset", [0, torch.tensor([0, 0])], ids=["int", "array"])
@thorough_for(["compile", "portable"])
def test_every_way_through_pytorch_has_one_length(tensor_backend, way, offset):
    torch.compiler.reset()
    q, k = torch.tensor(K[:, :, :10]), torch.tensor(K)
    how = {"offset": offset, "align": "start"}
    got = WAYS[way](lambda q, k: fastpe.apply_rotary_qk(q, k, DYNAMIC, **how), q, k)
    exact = _by_the_papers(K, DYNAMIC, 100, np.arange(100))
    assert_meets_contract(got[0].detach().numpy(), exact[:, :, :10], gain=2)
    assert_meets_contract(got[1].detach().numpy(), exact, gain=2)


@pytest.mark.parametrize("shorter", [0, 1])
def test_the_gradient_of_the_shorter_alone(tensor_backend, shorter):
    given = leaves(torch.tensor(K[:, :, : 10 if k == shorter else 100]) for k in (0, 1))
    result = fastpe.apply_rotary_qk(*given, DYNAMIC, align="start")[shorter]
    (got,) = torch.autograd.grad(result, given[shorter], result.detach())
    assert_close(got, given[shorter])  # Turning back with the same angles gives x again.


def test_jax_lists_and_the_reference_have_one_length():
    import jax.numpy as jnp  # `make gpu-check` imports this file, and may lack JAX.

    exact = _by_the_papers(K, DYNAMIC, 100, np.arange(100))[:, :, :10]
    for function, put in (
        (fastpe.apply_rotary_qk, jnp.asarray),
        (fastpe.apply_rotary_qk, np.ndarray.tolist),
        (fastpe.reference.apply_rotary_qk, np.asarray),
    ):
        got, _ = function(put(K[:, :, :10]), put(K), DYNAMIC, align="start")
        np.testing.assert_allclose(got, exact, rtol=0, atol=1e-6)


@pytest.mark.ptx
@pytest.mark.parametrize("last", [15, 16])
@pytest.mark.parametrize(
    "where",
    [
        lambda last: {"positions": np.array([last, 0, 1])},
        lambda last: {"positions": np.array([last + 0.5, np.nan, np.inf], "f4")},
        lambda last: {"positions": np.array([200, 0, 1], "u1"), "offset": last - 200},
        lambda last: {
            "positions": np.array([[0, 1, 2], [0, 1, 9]]),
            "offset": np.array([last - 2, 0]),
        },
        lambda last: {"offset": np.array([0, last - 2], "i1")},
    ],
)
@thorough_for(15)
def test_longrope_is_decided_on_the_gpu(emulator, monkeypatch, where, last):
    place, x, how = Emulated(emulator), K[:, :, :3], where(last)
    expected = place.call(fastpe.apply_rotary, x, LONGROPE.at_length(last + 1), **how)
    q, how = place.put(x), {name: place.put(each) for name, each in how.items()}
    monkeypatch.setattr(emulator.cupy.ndarray, "get", None)  # so that no value reaches the host
    emulator.launches.clear()
    for _ in range(2):  # recorded, then replayed
        for got in fastpe.apply_rotary_qk(q, q[:, :1], LONGROPE, **how):
            np.testing.assert_array_equal(got.view, expected[:, : got.shape[1]])
    assert len(emulator.launches) == 2


@pytest.mark.gpu
def test_one_graph_of_longrope_crosses_the_trained_length():
    x, step = torch.tensor(K[:, :, :1], device="cuda"), torch.tensor([13], device="cuda")
    graph = torch.cuda.CUDAGraph()
    fastpe.apply_rotary(x, LONGROPE, positions=step)
    with torch.cuda.graph(graph):
        out = fastpe.apply_rotary(x, LONGROPE, positions=step)
        step += 1
    for position in range(13, 19):
        graph.replay()
        exact = _by_the_papers(K[:, :, :1], LONGROPE, position + 1, np.array([position]))
        assert_meets_contract(out.cpu().numpy(), exact, gain=2)


PACKED = [*range(40), *range(60)][::-1]
CELLS = np.stack([PACKED, PACKED[::-1]], -1)
ROWS = np.random.default_rng(1).uniform(-1, 1, (400, 4))


def _has_rare_types(given):
    """Whether a case would compile a kernel that no other test needs."""
    where = given["where"]
    return "cos" in where or any(hasattr(each, "dtype") for each in where.values())


@pytest.mark.parametrize("length", [0, 1, 7])
@pytest.mark.parametrize(
    ("rotary", "where"),
    [
        (None, {"positions": [1e6 + 0.3 * t for t in range(100)]}),
        (None, {"positions": np.arange(100)[::-1], "offset": [3, 4]}),
        (None, {"positions": range(5, 105)}),
        (None, {"offset": torch.tensor([200, 250], dtype=torch.uint8)}),
        (None, {"offset": np.array(100, "i1")}),
        (None, {"offset": np.int8(100)}),
        (None, {"offset": [3, 4]}),
        (Rotary(dim=8), {"cos": ROWS.tolist(), "sin": ROWS[::-1], "offset": (7, 8)}),
        (Rotary(dim=8), {"cos": ROWS, "sin": ROWS[::-1], "positions": PACKED}),
        (Rotary(dim=8), {"cos": ROWS[None, None, :1], "sin": ROWS[None, None, 1:2]}),
        (DYNAMIC, {"offset": [3, 400]}),
        (DYNAMIC, {"positions": PACKED}),
        (DYNAMIC, {"positions": np.array([PACKED, range(100)], "u2"), "offset": [900, 0]}),
        (DYNAMIC, {"positions": [np.inf, np.nan, *(t + 0.5 for t in PACKED[2:])]}),
        (LONGROPE, {"positions": torch.tensor(PACKED)[None, None]}),
        (Rotary(scaling=DYNAMIC.scaling, axes=[0, 1, 0, 1]), {"coordinates": CELLS}),
    ],
)
@thorough_when(lambda given: given["tensor_backend"] == "kernels" and _has_rare_types(given))
def test_a_query_aligned_at_the_end_equals_its_key(tensor_backend, rotary, where, length):
    k = torch.tensor(K)
    module = fastpe.nn.RotaryEmbedding(rotary, align="end")
    q, keys = module(k[:, :, 100 - length :], k, **where)
    assert q.is_contiguous()
    assert_same_bits(q.numpy(), keys[:, :, 100 - length :].numpy())
    assert_same_bits(keys.numpy(), fastpe.apply_rotary(k, rotary, **where).numpy())


@pytest.mark.slow
@pytest.mark.thorough
def test_alignment_at_the_end_compiles():
    module, k = fastpe.nn.RotaryEmbedding(DYNAMIC, align="end"), torch.tensor(K)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for where in ({"positions": torch.tensor(PACKED)}, {"offset": torch.tensor([3, 4])}, {}):
        assert_close(compiled(k[:, :, -4:], k, **where), module(k[:, :, -4:], k, **where))
