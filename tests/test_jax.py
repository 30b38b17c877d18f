"""JAX arrays and transformations, without x64."""

import contextlib
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastpe
from fastpe._run import jax_tables

from .support.cases import NAMES, Case, assert_case, assert_same_bits, cases
from .support.marks import CORE, TRAINED, thorough_in_rare_dtypes, thorough_unless
from .support.processes import run_python

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as for a narrowed 64-bit type
X = None


@pytest.fixture(autouse=True, scope="module")
def _make_x():
    """The first array starts JAX on the GPU, which importing this file must not do."""
    global X
    X = jnp.asarray(cases("float32")["add"].args[0])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@thorough_in_rare_dtypes
@thorough_unless(*CORE, *TRAINED)
def test_every_call_under_jit(name, dtype):
    case = cases(dtype, width=37)[name].map(lambda array: np.asarray(jnp.asarray(array)))
    named = dict(enumerate(case.args)) | case.kwargs
    arrays = {str(key): each for key, each in named.items() if isinstance(each, np.ndarray)}

    def call(traced):
        args = [traced.get(str(k), each) for k, each in enumerate(case.args)]
        return getattr(fastpe, case.name)(
            *args, **{k: traced.get(k, v) for k, v in case.kwargs.items()}
        )

    got = jax.jit(call)(arrays)
    assert isinstance(got, jax.Array) and got.dtype.name == dtype
    assert_case(case, np.asarray(got), portable=True)


def test_far_positions_from_the_host_are_not_narrowed():
    far = 2**39 + np.arange(37)
    expected = fastpe.add_positional(np.asarray(X), positions=far)
    for how in (
        {"offset": 2**39},
        {"positions": far},
        {"positions": jnp.arange(37), "offset": 2**39},
    ):
        assert_allclose(fastpe.add_positional(X, **how), expected, rtol=0, atol=6e-7)


def test_decoding_in_a_scan_equals_prefill():
    def step(t, token):
        return t + 1, fastpe.apply_rotary(
            fastpe.add_positional(token[:, None], offset=t), offset=t
        )[:, 0]

    _, decoded = jax.lax.scan(step, 2**31 - 40, X.swapaxes(0, 1))
    case = Case("add_positional", (np.asarray(X),), {"offset": 2**31 - 40})
    whole = fastpe.apply_rotary(fastpe.add_positional(*case.args, **case.kwargs), **case.kwargs)
    assert_allclose(decoded.swapaxes(0, 1), whole, rtol=0, atol=1e-6)


@pytest.mark.parametrize("call", [fastpe.add_positional, fastpe.apply_rotary])
def test_known_positions_make_a_constant_with_the_formulas_bits(call, monkeypatch):
    def constants(function):
        return [each.shape[-2:] for each in jax.make_jaxpr(function)(X).consts if each.ndim > 1]

    traced = jax.jit(lambda x, offset: call(x, offset=offset))(X, 70_000)
    for how in ({"offset": 70_000}, {"positions": np.arange(X.shape[1]) + 70_000}):
        known = functools.partial(call, **how)
        assert_same_bits(np.asarray(jax.jit(known)(X)), np.asarray(traced))
        assert constants(lambda x, known=known: known(known(x))) == [X.shape[1:]]
    monkeypatch.setattr(jax_tables, "MOST_ENTRIES", X[0].size - 1)
    assert constants(functools.partial(call, offset=5)) == []


def test_grad_jvp_and_vmap():
    times, rates = jnp.array([0.0, 3.5, 999.25]), np.repeat(100.0 ** -np.arange(2), 2)
    angles = np.asarray(times, "f8")[:, None] * rates
    slopes = np.where([1, 0, 1, 0], np.cos(angles), -np.sin(angles)) * rates
    _, tangent = jax.jvp(lambda t: fastpe.encode(t, 4), (times,), (jnp.ones(3),))
    assert_allclose(tangent, slopes, atol=1e-6)
    gradient = jax.vmap(jax.grad(lambda t: fastpe.encode(t, 4).sum()))(times)
    assert_allclose(gradient, slopes.sum(1), atol=1e-6)
    norm = jax.grad(lambda x: sum((each**2).sum() for each in fastpe.apply_rotary_qk(x, x[:1])))(X)
    assert_allclose(norm[1:], 2 * X[1:], atol=1e-5)


def test_export_with_a_symbolic_length():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, s, 32"), "float32")
    exported = jax.export.export(jax.jit(lambda x: fastpe.add_positional(x, "whisper")))(shape)
    exact = fastpe.reference.add_positional(X, "whisper")
    assert_allclose(exported.call(X), exact, rtol=0, atol=5e-7)


def test_export_with_a_grid_of_any_size():
    add = jax.jit(lambda x: fastpe.add_positional(x, fastpe.Grid((None, None)), channel_axis=1))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8, h, w"), "float32")
    x = np.ones((2, 8, 5, 3), "f4")
    exact = fastpe.reference.add_positional(x, fastpe.Grid((5, 3)), channel_axis=1)
    assert_allclose(jax.export.export(add)(shape).call(x), exact, rtol=0, atol=5e-7)


def test_an_index_outside_a_table_gives_nan():
    got = fastpe.embed(jnp.array([0, -1, 37, 1, 2]), X[0], X[1, :4], positions=jnp.arange(5))
    assert np.isnan(got).all(1).tolist() == [False, True, True, False, True]


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, t: fastpe.add_positional(x, x[:3]), "position 3 is outside"),
        (lambda x, t: fastpe.add_positional(x, x, offset=-1), "position -1 is outside"),
        (lambda x, t: fastpe.add_positional(x, x[:3], offset=t), "4 tokens fit at no offset"),
        (lambda x, t: fastpe.apply_rotary(x, cos=x, sin=x, positions=[0, 1, 9, 2]), "position 9"),
        (lambda x, t: fastpe.embed(np.array([4]), x), "id 4 is outside"),
    ],
)
def test_an_index_that_is_known_to_be_outside_is_refused(wrap, call, words):
    with pytest.raises(IndexError, match=words):
        wrap(call)(jnp.zeros((4, 8)), jnp.array(0))


def test_a_key_is_the_seed_that_its_two_words_spell():
    x, seed = jnp.ones((4, 64)), 2**32 + 7
    key = jax.random.wrap_key_data(jnp.array([1, 7], "uint32"))
    got, expected = (fastpe.add_positional(x, dropout=0.5, seed=each) for each in (key, seed))
    assert ((got == 0) == (expected == 0)).all()


def test_queries_at_the_end_with_an_offset_for_each_row():
    k, offset = jnp.asarray(X[:2, :5, :8]), jnp.array([3, 70])
    got, keys = fastpe.apply_rotary_qk(k[:, 3:], k, offset=offset, align="end")
    assert np.allclose(got, keys[:, 3:], atol=1e-6)


def test_the_helpers_and_other_backends():
    mask = jnp.array([[0, 1, 1]])
    assert jax.jit(fastpe.padded_positions)(mask).tolist() == [[0, 0, 1]]
    assert jax.jit(fastpe.padded_coordinates)(mask).shape == (1, 3, 1)
    assert jax.jit(lambda ends: fastpe.packed_positions(ends, 3))(
        jnp.array([0, 1, 3])
    ).tolist() == [0, 0, 1]
    assert isinstance(fastpe.encode(3, 4, mask=mask[0]), jax.Array)
    assert_same_bits(
        np.asarray(fastpe.add_positional(X, backend="cpu")), fastpe.add_positional(np.asarray(X))
    )


def test_what_is_refused():
    dynamic = fastpe.Rotary(scaling={"type": "dynamic", "factor": 2, "max_position_embeddings": 4})
    with pytest.raises(TypeError, match="cannot be written"):
        fastpe.add_positional(X, out=X)
    with pytest.raises(TypeError, match="jax_enable_x64"):
        fastpe.encode(jnp.arange(2), 2, dtype="float64")
    with pytest.raises(ValueError, match="at_length"):
        jax.jit(lambda t: fastpe.apply_rotary(X, dynamic, offset=t))(3)


def test_shards_need_no_gather():
    script = """
        import jax, numpy, fastpe
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        x = numpy.random.rand(4, 6, 8).astype("f4")
        call = lambda x: fastpe.apply_rotary(fastpe.add_positional(x, offset=5))
        for spec in (PartitionSpec("d"), PartitionSpec(None, "d")):
            sharded = jax.device_put(x, NamedSharding(Mesh(jax.devices(), ("d",)), spec))
            program = jax.jit(call).lower(sharded).compile()
            assert not any(word in program.as_text() for word in ("all-", "collective"))
            got = program(sharded)
            assert got.sharding.is_equivalent_to(sharded.sharding, 3)
            assert abs(got - call(x)).max() < 1e-6
        print(len(got.addressable_shards))
    """
    assert run_python(script, JAX_NUM_CPU_DEVICES=2, JAX_PLATFORMS="cpu") == "2"


@contextlib.contextmanager
def _compiles():
    """Gains an item for each program that XLA compiles."""
    events = []

    def listen(event, _seconds, **_):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_eager_calls_compile_nothing_for_a_new_number():
    dynamic = fastpe.Rotary(scaling={"type": "dynamic", "factor": 2, "max_position_embeddings": 4})
    x, weights = jnp.ones((2, 1, 8)), jnp.ones((3, 8)) / 8

    def step(module, t):
        return (
            module.add_positional(x, scale=t / 7, offset=t),
            module.add_positional(x, offset=2**31 + t),
            module.fourier_features(x, weights, amplitude=1 / t),
            module.apply_rotary(x, dynamic, offset=t),
            module.apply_rotary(x, dynamic, positions=jnp.array([t + 0.5])),
        )

    with _compiles() as events:
        step(fastpe, 10)
        assert events
        events.clear()
        results = {t: step(fastpe, t) for t in range(11, 15)}
        assert not events
    for t, found in results.items():
        for got, exact in zip(found, step(fastpe.reference, t), strict=True):
            assert_allclose(got, exact, rtol=0, atol=1e-6)


@pytest.mark.thorough
def test_the_programs_of_many_encodings_are_let_go():
    x, client = jnp.ones((1, 2)), jax.devices()[0].client
    counts = []
    for base in range(2, 42):
        fastpe.add_positional(x, fastpe.Sinusoidal(base))
        if base in (36, 41):
            gc.collect()
            counts.append(len(client.live_executables()))
    assert counts[1] <= counts[0]


def test_a_scale_that_is_an_array_gets_a_gradient():
    x = jnp.arange(8.0).reshape(2, 4)
    exact = fastpe.reference.add_positional(x, scale=2)
    assert_allclose(fastpe.add_positional(x, scale=jnp.sqrt(4)), exact, rtol=0, atol=2e-6)
    assert jax.jit(jax.grad(lambda s: fastpe.add_positional(x, scale=s).sum()))(2.0) == 28


@pytest.mark.parametrize("name", ["add-real", "embed-table", "rotate-axes", "fourier", "nerf"])
def test_under_the_strict_modes(name):
    case = cases("bfloat16")[name].map(lambda array: np.asarray(jnp.asarray(array)))
    moved, mask = case.map(jnp.asarray), jnp.array([[False, True]])
    function = functools.partial(getattr(fastpe, case.name), **moved.kwargs)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
        jax.checking_leaks(),
        jax.debug_nans(True),
    ):
        results = function(*moved.args), jax.jit(lambda: function(*moved.args))()
        helped = fastpe.padded_positions(mask), fastpe.padded_coordinates(mask)
    for got in results:
        assert_case(case, np.asarray(got), portable=True)
    assert helped[0].tolist() == [[0, 0]]
