"""The compiled PTX over many layouts and at CUDA's limits, and proof that faults would be seen."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastpe

from ..support.cases import assert_case, assert_meets_contract, cases
from ..support.emulator import emulated
from ..support.executor import Fault
from ..support.marks import thorough_beyond_the_core
from ..support.places import Emulated

pytestmark = pytest.mark.ptx


@st.composite
def views(draw, shape, dtype):
    """A view of that shape: permuted, with gaps, reversed, and starting anywhere."""
    order = draw(st.one_of(st.just(range(len(shape))), st.permutations(range(len(shape)))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    stored = [shape[k] * abs(steps[k]) + draw(st.sampled_from([0, 0, 8, 1])) for k in order]
    size = int(np.prod(stored)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 32, np.uint8)
    start = -raw.ctypes.data % 16 + draw(st.sampled_from([0, 0, 0, 8, 1]))
    whole = raw[start : start + size].view(dtype).reshape(stored).transpose(np.argsort(order))
    return whole[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, shape))]


@pytest.mark.thorough
@settings(max_examples=150)
@given(st.data())
def test_each_output_is_written_exactly_once(data):
    draw = data.draw
    tokens = draw(st.lists(st.integers(1, 13), min_size=1, max_size=3))
    shape = (*tokens, draw(st.sampled_from([2, 6, 8, 16, 48])))
    dtype = draw(st.sampled_from(["float16", "float32"]))
    name = draw(st.sampled_from(["add_positional", "apply_rotary", "concat_positional"]))
    more = [draw(st.sampled_from([3, 8]))] if name == "concat_positional" else []
    how = {
        "offset": draw(st.integers(-(10**6), 10**6)),
        "seq_axis": draw(st.integers(0, len(tokens) - 1)),
    }
    x = draw(views(shape, dtype))
    x[...] = np.random.default_rng(0).uniform(-1, 1, shape)
    exact = getattr(fastpe.reference, name)(x, *more, **how)
    with emulated(multiprocessors=draw(st.sampled_from([0, 132]))) as emulator:
        place = Emulated(emulator)
        source, out = place.put(x), place.put(draw(views(exact.shape, dtype)))
        getattr(fastpe, name)(source, *more, **how, out=out)
    assert_meets_contract(out.get(), exact, gain=2 if name == "apply_rotary" else 1, reach=2e6)
    _assert_written_once(out)
    assert not source.memory.writes.any()


def _assert_written_once(out):
    expected = np.zeros_like(out.memory.writes)
    start, size = out.data.ptr - out.memory.ptr, out.dtype.itemsize
    np.ndarray((*out.shape, size), "u1", expected, start, (*out.strides, 1))[...] = 1
    np.testing.assert_array_equal(out.memory.writes, expected)


@pytest.mark.parametrize("name", cases("float32"))
@pytest.mark.parametrize("width", [32, 37])
@thorough_beyond_the_core
def test_every_operation_writes_once(name, width):
    with emulated(multiprocessors=0) as emulator:  # every thread takes its full share of rows
        case = cases("float32", width)[name]
        moved = case.map(Emulated(emulator).put)
        out = getattr(fastpe, case.name)(*moved.args, **moved.kwargs)
    assert len(emulator.launches) == 1
    assert_case(case, out.get())
    _assert_written_once(out)


@pytest.mark.parametrize("shape", [(1, 2**21 + 3, 1024), (1, 2**31 + 5, 1), (2**22 + 1, 1, 1023)])
def test_the_last_threads_of_an_array_past_2_to_the_31_elements(emulator, shape):
    x = emulator.cupy.empty(shape, "f2")  # untouched, so it takes no memory
    x.view[-1, -1] = 0.25
    emulator.pick = lambda blocks: [range(blocks - 16, blocks)]
    fastpe.add_positional(x, out=x)
    exact = fastpe.reference.add_positional(np.full((1, shape[2]), 0.25), offset=shape[1] - 1)
    assert_meets_contract(x.view[-1, -1:], exact, reach=2**31)


@pytest.mark.parametrize("multiprocessors", [0, 132])
@pytest.mark.parametrize(
    ("shape", "order", "lean"),
    [
        ((3, 9, 5, 32), (0, 2, 1, 3), True),  # heads split from a projection: three axes
        ((6, 7, 1100), (0, 1, 2), True),  # a row in three uneven pieces
        ((2, 3, 5, 1024), (0, 2, 1, 3), False),  # pieces and three axes are too many for the grid
        ((1, 300, 60), (0, 1, 2), True),  # blocks that are no whole number of warps
    ],
)
def test_the_grids_own_axes_cover_each_output_once(shape, order, lean, multiprocessors):
    x = np.random.default_rng(0).uniform(-1, 1, shape).astype("f4").transpose(order)
    with emulated(multiprocessors=multiprocessors) as emulator:
        out = fastpe.add_positional(Emulated(emulator).put(x), offset=5)
    assert ("%ctaid.y" in emulator.launches[0].ptx) == lean
    assert_meets_contract(out.get(), fastpe.reference.add_positional(x, offset=5))
    _assert_written_once(out)


@pytest.mark.parametrize("shape", [(1, 4 * 2**16 + 4, 1024), (2, 2**19 + 1, 1024), (5, 2**22, 128)])
def test_more_blocks_or_longer_steps_than_a_lean_form_has(emulator, shape):
    x = emulator.cupy.empty(shape, "f4")
    x.view[-1, -1] = 0.25
    emulator.pick = lambda blocks: [range(blocks - 16, blocks)]
    fastpe.add_positional(x, out=x)
    exact = fastpe.reference.add_positional(np.full((1, shape[2]), 0.25), offset=shape[1] - 1)
    assert_meets_contract(x.view[-1, -1:], exact, reach=2**22)


def _replace(pattern, replacement):
    def edit(ptx):
        edited, count = re.subn(pattern, replacement, ptx)
        assert count, f"nothing in the PTX matches {pattern}"
        return edited

    return edit


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (_replace(r"(st\.global\S+\s+\[%rd\d+)\]", r"\1+4]"), Fault, "misaligned"),
        (_replace(r"(st\.global\S+\s+\[%rd\d+)\]", r"\1+16]"), Fault, "write out of bounds"),
        (_replace(r"(ld\.global\.v4\.f32.*\[%rd\d+)\]", r"\1+-16]"), Fault, "read out of bounds"),
        (_replace(r"0x78;", "0xF8;"), AssertionError, "largest error"),
        (_replace(r"0f40C90FDA", "0f40C90FE2"), AssertionError, "largest error"),
        (_replace(r"st\.global.*;", ""), AssertionError, "largest error is nan"),
        (_replace(r"(st\.global.*;)", r"\1\1"), AssertionError, "not equal"),
        (_replace(r"lop3\.b32", "popc.b32"), NotImplementedError, "popc"),
    ],
)
def test_a_planted_fault_is_caught(emulator, edit, error, message):
    case, emulator.edit = cases("float32")["add"], edit
    with pytest.raises(error, match=message):
        out = fastpe.add_positional(Emulated(emulator).put(case.args[0]), **case.kwargs)
        assert_case(case, out.get())
        _assert_written_once(out)
