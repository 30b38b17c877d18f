"""A call that is replayed gives what the ordinary code gives, and is refused as that would be."""

import ctypes
import gc
import operator
import re
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastpe
from fastpe._run import backends, pipeline, proxies, replay
from fastpe_kernels import memo
from fastpe_kernels.replay import assembler, layouts
from fastpe_kernels.replay.program import Kind, Player, Reader
from fastpe_kernels.replay.tape import Tape, Traced, greatest, least

from .support import differentiable
from .support.cases import NAMES, assert_case, assert_same_bits, cases
from .support.marks import CORE, thorough_when
from .support.places import Torch
from .support.processes import run_python


@pytest.fixture
def recorded(monkeypatch):
    """Gains an item each time that the checks and the planning run in Python."""
    calls, run = [], pipeline.run
    monkeypatch.setattr(pipeline, "run", lambda *a: calls.append(None) or run(*a))
    memo.forget()
    return calls


@pytest.mark.parametrize("name", NAMES)
@thorough_when(lambda given: given["place"] == "ptx" and given["name"] not in CORE)
def test_new_sizes_are_replayed_with_the_same_bits(place, recorded, name):
    sizes = [(9, 41), (10, 42), (9, 43), (10, 39)]
    first, *others = (cases("float32", batch=b, length=n, seed=n)[name] for b, n in sizes)
    first.run(place)
    recorded.clear()
    results = [case.run(place) for case in others]
    assert not recorded
    for case, result in zip(others, results, strict=True):
        assert_case(case, result)
        memo.forget()
        assert_same_bits(case.run(place), result)


@pytest.mark.parametrize("norm", [None, fastpe.RMSNorm()])
def test_q_and_k_together_are_replayed(place, recorded, norm):
    for length in (41, 42):
        recorded.clear()
        q, k = (place.put(np.ones((9, heads, length, 32), "f4")) for heads in (4, 2))
        fastpe.apply_rotary_qk(q, k, norm=norm)
    assert not recorded


@differentiable.every_call
def test_backward_passes_are_replayed(recorded, name):
    function, inputs = differentiable.calls("cpu")[name]
    for _ in range(2):
        recorded.clear()
        result = function(*differentiable.leaves(inputs))
        result.backward(torch.ones_like(result))
    assert not recorded


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
def test_a_thousand_lengths_and_scales_take_few_recordings(recorded, make):
    whole = np.random.default_rng(0).uniform(-1, 1, (3, 1000, 16)).astype("f4")
    pe = fastpe.reference.encode(2000, 16)
    for n in range(1, 1001):
        x, scale = whole[: 1 + n % 3, :n].copy(), 1 - n / 2000
        got = np.asarray(fastpe.add_positional(make(x), offset=n, scale=scale))
        np.testing.assert_allclose(got, scale * x + pe[n : 2 * n], atol=5e-7, rtol=0)
    assert len(recorded) < 16


@pytest.mark.parametrize("kind", [int, np.int32, np.float32, np.array, torch.tensor])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_new_scale_of_any_type_is_replayed(recorded, kind, dtype):
    x, weights = torch.ones(1, 2, dtype=dtype), torch.zeros(1, 2)
    for n in (2, 3, -7, 2**24):
        assert fastpe.add_positional(x, scale=kind(n))[0, 0] == n
        assert fastpe.fourier_features(x, weights, amplitude=kind(n))[0, 0] == n
    assert len(recorded) == 2


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
def test_a_replay_checks_as_much_as_the_first_call(make):
    x, table = make(np.zeros((2, 4, 6), "f4")), make(np.zeros((9, 6), "f4"))
    ids, wide = make(np.zeros((2, 4), "i8")), make(np.zeros((2, 5, 6), "f4"))
    add, embed = fastpe.add_positional, fastpe.embed
    for call, good, bad, error in [
        (lambda v: add(x, scale=v), 1, True, TypeError),
        (lambda v: add(x, scale=v), 1.0, True, TypeError),
        (lambda v: add(x, scale=v), 2.0, float("inf"), ValueError),
        (lambda v: add(x, scale=v), 2.0, float("nan"), ValueError),
        (lambda v: add(x, offset=v), 1, True, TypeError),
        (lambda v: add(x, offset=v), 1, 1.0, TypeError),
        (lambda v: add(x, offset=v), 2**40, 2**40 + 1, ValueError),
        (lambda v: add(x, offset=v), 0, 2**64, ValueError),
        (lambda v: add(x, offset=ids[:, 0] + v), 2**40, 2**40 + 1, ValueError),
        (lambda v: add(x, seq_axis=v), 1, 2, ValueError),
        (lambda v: add(x, table, offset=v), 5, 6, IndexError),
        (lambda v: add(x, table, offset=v), 0, -1, IndexError),
        (lambda v: add(x, table[:v]), 4, 3, IndexError),
        (lambda v: add(x, table, positions=ids + v), 8, 9, IndexError),
        (lambda v: add(x, positions=ids[:, :v]), 4, 3, ValueError),
        (lambda v: add(x, out=wide[:, :v]), 4, 3, ValueError),
        (lambda v: add(wide[:, :4], out=wide[:, v : v + 4]), 0, 1, ValueError),
        (lambda v: add(x[:, :v], fastpe.Grid((2, 2))), 4, 3, ValueError),
        (lambda v: embed(ids + v, table), 8, 9, IndexError),
        (lambda v: embed(ids + v, table), 0, -1, IndexError),
        (lambda v: fastpe.apply_rotary(x[..., :v]), 4, 5, ValueError),
        (lambda v: fastpe.concat_positional(x, v), 1, 0, ValueError),
        (lambda v: fastpe.nerf_features(x, v), 1, True, TypeError),
        (lambda v: fastpe.fourier_features(x, table, cos_first=v), True, 1, TypeError),
    ]:
        memo.forget()
        with pytest.raises(error) as cold:
            call(bad)
        call(good), call(good)
        with pytest.raises(error) as warm:
            call(bad)
        assert str(warm.value) == str(cold.value)


def test_an_out_that_has_become_read_only():
    x, out = np.zeros((2, 4), "f4"), np.zeros((2, 4), "f4")
    fastpe.add_positional(x, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fastpe.add_positional(x, out=out)


def test_a_replay_follows_the_state_of_pytorch():
    x, out = torch.ones(2, 4), torch.empty(2, 4)
    pe = fastpe.add_positional(x) - 1
    torch.testing.assert_close(fastpe.add_positional(torch._neg_view(x)), pe - 1)
    torch.testing.assert_close(fastpe.add_positional(torch._efficientzerotensor(2, 4)), pe)
    wrapped = fastpe.add_positional(torch._to_functional_tensor(x))
    torch.testing.assert_close(torch._from_functional_tensor(wrapped), pe + 1)
    with torch.autograd.forward_ad.dual_level():
        dual = fastpe.add_positional(torch.autograd.forward_ad.make_dual(x, 3 * x))
        assert (torch.autograd.forward_ad.unpack_dual(dual).tangent == 3).all()
    for version in (1, 2):
        assert fastpe.add_positional(x, out=out)._version == version
    x.requires_grad_()
    assert fastpe.add_positional(x).requires_grad
    with pytest.raises(RuntimeError, match="out= do not support"):
        fastpe.add_positional(x, out=out)
    with torch.no_grad():
        assert not fastpe.add_positional(x).requires_grad


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_no_array_is_kept_and_no_reference_is_lost(make):
    memo.forget()
    encoding, alive = fastpe.Sinusoidal(base=77.0), []
    gc.disable()
    try:
        for _ in range(2):  # recorded, then replayed
            x = make((2, 4))
            alive += [weakref.ref(x), weakref.ref(fastpe.add_positional(x, encoding))]
        before = [sys.getrefcount(each) for each in (x, encoding, type(x), x.dtype)]
        for offset in range(100):
            fastpe.add_positional(x, encoding, offset=offset)
        assert [sys.getrefcount(each) for each in (x, encoding, type(x), x.dtype)] == before
        del x
        assert [each() for each in alive] == [None] * 4
    finally:
        gc.enable()


def test_the_recordings_of_one_kind_of_call_are_bounded(monkeypatch):
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 5)
    memo.forget()
    for width in range(2, 40):
        fastpe.add_positional(np.zeros((2, width), "f4"))
    held = [each for cache in memo._caches for each in cache.values() if type(each) is tuple]
    assert max(map(len, held)) == 5


def test_a_numpy_with_another_layout_is_noticed(monkeypatch):
    fields = list(layouts.NumPyArray._fields_)
    fields.insert(1, ("new", ctypes.c_void_p))
    assert layouts.numpy_reader.__wrapped__() == Reader(Kind.NUMPY)
    monkeypatch.setattr(layouts, "NumPyArray", type("A", (ctypes.Structure,), {"_fields_": fields}))
    assert layouts.numpy_reader.__wrapped__() is None
    assert layouts.dlpack_reader(np.ndarray) is None


def test_arrays_that_native_code_cannot_read_are_still_replayed():
    script = """
        import numpy, torch, fastpe
        from fastpe._run import pipeline
        from fastpe_kernels.replay import layouts
        layouts.numpy_reader = layouts.dlpack_reader = lambda *_: None
        for make in (numpy.zeros, torch.zeros):
            fastpe.add_positional(make((3, 2)))
        pipeline.run = None
        for make in (numpy.zeros, torch.zeros):
            print(f"{fastpe.add_positional(make((5, 2)))[4, 0]:.5f}")
    """
    assert run_python(script).split() == ["-0.75680"] * 2


def test_a_misread_array_is_never_read_that_way_again(monkeypatch, recorded):
    x = np.zeros((3, 2))
    fastpe.add_positional(x)
    memo.forget()
    monkeypatch.setitem(proxies.READERS, np.ndarray, proxies.READERS[np.ndarray])
    with monkeypatch.context() as patch:
        patch.setattr(assembler, "packed_inputs", lambda tape: b"other words")
        first = fastpe.add_positional(x)
    assert proxies.READERS[np.ndarray].kind is Kind.DESCRIBED
    assert_same_bits(fastpe.add_positional(x), first)
    memo.forget()


STEPS = [
    operator.add,
    operator.sub,
    lambda a, b: a * b % 1000,
    lambda a, b: a // (abs(b) + 1),
    lambda a, b: a % 8 - b,
    lambda a, b: (a & b) | 4,
    lambda a, b: least(a, b) - greatest(7, b),
    lambda a, b: a if a < b else -b,
    lambda a, b: a + 1 if a == b else a,
    lambda a, b: b if a else 3,
    lambda a, b: len(range(a % 3)) + b,
]
small = st.integers(-6, 6)


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), small, small), min_size=1, max_size=8),
    st.lists(st.tuples(small, small, small), min_size=20, max_size=20),
)
def test_recordings_compute_what_python_does(steps, calls):
    def function(*numbers):
        for step, left, right in steps:
            numbers += (step(numbers[left % len(numbers)], numbers[right % len(numbers)]),)
        return numbers

    def miss(key, inputs, arguments, _names):
        tape = Tape()
        tape.inputs = [Traced(tape, each) for each in arguments]
        result = tape.call(list, function(*tape.inputs))
        assert assembler.packed_inputs(tape) == inputs
        recordings[key] = (*recordings.get(key, ()), assembler.assemble(tape, result))
        missed.append(arguments)
        return result.value

    recordings, missed = {}, []
    player = Player({int: Reader(Kind.INTEGER)}, recordings.get, miss)
    replayed = backends.builtin("replay.interpreter", player)
    for numbers in calls * 2:
        assert replayed(*numbers) == list(function(*numbers))
    assert len(missed) == len(set(missed))


def test_with_replay_off_every_call_runs_in_python():
    script = """
        import numpy, torch, fastpe
        from fastpe._run import checks
        sizes, check = [], checks.check
        checks.check = lambda t, r: sizes.append(r.arrays.source.shape[0]) or check(t, r)
        x = torch.ones(3, 2, requires_grad=True)
        for _ in range(2):
            fastpe.add_positional(numpy.zeros((5, 2)))
            fastpe.apply_rotary_qk(x, x)[0].sum().backward()
        print(sizes, {type(each).__name__ for each in sizes}, x.grad[0].tolist())
    """
    assert run_python(script, FASTPE_REPLAY=0) == f"{[5, 3, 3, 3] * 2} {{'int'}} [2.0, 2.0]"


def test_the_log_shows_the_plan_and_the_recording_of_the_architecture_page(caplog):
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")
    shown = re.findall(r"```text\n((?:plan|recording):.*?)```", page, re.DOTALL)
    memo.forget()
    with caplog.at_level("DEBUG", "fastpe"):
        fastpe.add_positional(np.zeros((2, 16, 512), "f4"), offset=7)
    assert len(shown) == len(caplog.messages) == 2
    for excerpt, message in zip(shown, caplog.messages, strict=True):
        pattern = re.escape(excerpt.strip()).replace(re.escape("..."), ".*")
        assert re.fullmatch(pattern, message, re.DOTALL)


@pytest.mark.parametrize("name", NAMES)
def test_every_recording_can_be_printed(caplog, name):
    memo.forget()
    with caplog.at_level("DEBUG", "fastpe.replay"):
        cases("float32")[name].run(Torch("cpu"))
    (listing,) = caplog.messages
    assert re.fullmatch(r"recording:\n(    (guard |t\d+ = ).*\n)+    return t\d+", listing)
    assert "cpu.entry(" in listing and "is_neg(" in listing
