"""The `fastpe check` command passes on a sound machine, and says what is wrong on any other."""

import ctypes
import sys
import types

import numpy as np
import pytest
import torch

import fastpe
from fastpe._cases import Call
from fastpe._check import calls, cells, places
from fastpe._cli import main
from fastpe._run import backends
from fastpe._torch.derivatives import sequences

from .support.mps import LikeMps
from .support.processes import run_python

ROWS = calls.by_operation()


def _table(printed):
    """The cells, by operation and then by a column's name, such as "torch cpu"."""
    libraries, names, *rows = printed.split("\n\n")[1].splitlines()
    columns = [" ".join(each) for each in zip(libraries.split(), names.split(), strict=True)]
    return {row[:12].strip(): dict(zip(columns, row[12:].split(), strict=True)) for row in rows}


def _failed(table):
    return {
        (row, column) for row in table for column in table[row] if table[row][column] == "FAILED"
    }


@pytest.fixture
def check(capsys, monkeypatch):
    """Runs the command on some rows with some libraries hidden. Returns its table and its text."""

    def run(*rows, status, without=("jax", "cupy")):
        for library in without:
            monkeypatch.setattr(places, f"_{library}", list)
        monkeypatch.setattr(calls, "by_operation", lambda: {row: ROWS[row] for row in rows or ROWS})
        got, printed = main(["check"]), capsys.readouterr().out
        assert got == status, printed
        return _table(printed), printed

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(backends, "why_no_cuda", lambda: "hidden")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)


def test_the_calls_cover_every_function():
    every = [call for row in ROWS.values() for call in row]
    public = [getattr(fastpe.reference, name) for name in fastpe.reference.__all__]
    own = {each.__name__ for each in public if each.__module__ == "fastpe.reference"}
    assert {call.function for call in every} == own


@pytest.mark.slow
def test_it_passes_here(check, no_gpu):
    table, printed = check(status=0)
    row = {"numpy cpu": "ok", "numpy portable": "ok"}
    row |= {"torch cpu": "ok+grad", "torch portable": "ok+grad"}
    assert table == dict.fromkeys(ROWS, row)
    assert "cpu features" in printed and printed.endswith("agrees with the reference.\n")


@pytest.mark.parametrize(
    "rows", [["concat"], pytest.param(list(ROWS), marks=pytest.mark.thorough)], ids=["one", "all"]
)
def test_it_passes_in_jax(check, no_gpu, rows):
    pytest.importorskip("jax")
    table, _ = check(*rows, status=0, without=["torch"])
    assert [list(table[row].values())[-1] for row in rows] == ["ok+grad"] * len(rows)


def test_it_needs_only_numpy_and_numba_and_uses_threads():
    script = """
        import sys
        for name in ("torch", "jax", "cupy", "pytest", "ml_dtypes", "mpmath", "hypothesis"):
            sys.modules[name] = None
        from fastpe._cli import main
        assert "numba" not in sys.modules
        from fastpe_kernels.cpu import launch
        from fastpe_kernels.replay.tape import value_of
        real, counts = launch._thread_team, []

        def counting(*given):
            counts.append(value_of((found := real(*given))[0]))
            return found

        launch._thread_team = counting
        assert main(["check"]) == 0
        assert max(counts) == 2
    """
    table = _table(run_python(script, CUDA_VISIBLE_DEVICES="", FASTPE_NUM_THREADS=2))
    assert table == {row: {"numpy cpu": "ok", "numpy portable": "ok"} for row in ROWS}


def _one_off(result):
    result[1, 2, 3] += 1e-6
    return result


def _one_nan(result):
    result[4, 0, 0] = np.nan
    return result


def _raise(result):
    raise OSError("planted")


@pytest.mark.parametrize(
    ("spoil", "line"),
    [
        (_one_off, "the result is wrong in 1 of 5550 values: [1, 2, 3] is "),
        (_one_nan, "the result is wrong in 1 of 5550 values: [4, 0, 0] is nan, not "),
        (lambda result: result[0], "the result has shape (37, 30), not (5, 37, 30)"),
        (lambda result: result.astype("f8"), "the result has dtype float64"),
        (_raise, "OSError: planted (tests/test_check.py:"),
    ],
)
@pytest.mark.parametrize("sound_calls", [0, 1])
def test_a_forward_fault_fails_only_its_cell(check, no_gpu, monkeypatch, spoil, line, sound_calls):
    real, changes = fastpe.nerf_features, iter([np.asarray] * sound_calls + [spoil])

    def planted(backend, **arguments):
        result = real(backend=backend, **arguments)
        return next(changes)(result) if backend == "cpu" else result

    monkeypatch.setattr(fastpe, "nerf_features", planted)
    table, printed = check("nerf", "concat", status=1)
    assert _failed(table) == {("nerf", "numpy cpu")}
    heading = f"FAILED nerf on numpy cpu, forward{', repeated' * sound_calls}: float32"
    assert f"{heading} nerf_features(points=<5x37x3>, levels=5)\n    {line}" in printed


def test_a_wrong_derivative_rule_is_found(check, no_gpu, monkeypatch):
    real = sequences._slope
    monkeypatch.setattr(sequences, "_slope", lambda *given: real(*given) * 1.0001)
    table, printed = check("encode", "concat", status=1)
    assert _failed(table) == {("encode", "torch cpu")}
    assert "FAILED encode on torch cpu, backward: float32 encode(" in printed
    assert "the gradient of positions is wrong in" in printed


def test_an_exception_in_the_reference_hides_no_other_row(check, no_gpu, monkeypatch):
    monkeypatch.setitem(ROWS, "nerf", [calls.Prepared("nerf_features", Call(()), {}, {})])
    table, printed = check("nerf", "concat", status=1)
    assert _failed(table) == {("nerf", column) for column in table["nerf"]}
    assert "TypeError: nerf_features() missing" in printed


def test_a_library_that_does_not_start_is_a_failure(check, no_gpu, monkeypatch, tmp_path):
    (tmp_path / "jax.py").write_text("import a_missing_part_of_jax")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    table, printed = check("concat", status=1, without=())
    assert table["concat"]["torch cpu"] == "ok+grad"
    assert "FAILED jax does not start\n    ModuleNotFoundError: No module named 'a_miss" in printed


def test_another_accelerator_gets_the_portable_bounds_and_no_float64(
    no_gpu, monkeypatch, everywhere
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cpu"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    everywhere()
    place = places._torch()[-1]

    def backward(*given):
        with LikeMps():
            return place.backward(*given)

    strict = place._replace(backward=backward)
    assert place.name == "cpu:0"
    assert [each for row in ROWS.values() for each in cells.failures(strict, row)] == []


def _complete_cupy(emulator):
    """Gives the emulator's CuPy streams and graphs. A captured launch runs only when replayed."""
    cupy, run, held = emulator.cupy, emulator.cuLaunchKernel, []

    def launch_or_hold(*given):
        *head, stream, params, extra = given
        if stream not in emulator.captured:
            return run(*given)
        words = (ctypes.c_size_t * 5)(*(ctypes.c_size_t * 5).from_address(extra))
        size = ctypes.c_size_t(ctypes.c_size_t.from_address(words[3]).value)
        buffer = ctypes.create_string_buffer(ctypes.string_at(words[1], size.value))
        words[1], words[3] = ctypes.addressof(buffer), ctypes.addressof(size)
        held.append(((*head, stream, params, ctypes.addressof(words)), words, size, buffer))
        return (0,)

    def replay():
        emulator.cuCtxPushCurrent(emulator.cuDevicePrimaryCtxRetain(0)[1])
        for arguments, *_ in held:
            run(*arguments)
        held.clear()
        emulator.cuCtxPopCurrent()

    class Stream:
        def __init__(self, non_blocking):
            self.launch_host_func = self.synchronize = lambda *_: None

        def __enter__(self):
            emulator.streams[0] = 7
            return self

        def __exit__(self, *_):
            del emulator.streams[0]

        def begin_capture(self):
            emulator.captured.add(7)

        def end_capture(self):
            emulator.captured.remove(7)
            return types.SimpleNamespace(launch=replay)

    emulator.cuLaunchKernel, cupy.cuda.Stream = launch_or_hold, Stream
    cupy.cuda.runtime = types.SimpleNamespace(getDeviceCount=lambda: 1)
    cupy.cuda.Device.__init__.__defaults__ = (0,)
    cupy.cuda.Device.synchronize = lambda _: None
    cupy.zeros_like = lambda array: cupy.asarray(np.zeros_like(array.view))
    cupy.ndarray.fill = lambda array, value: array.view.fill(value)


#: Each row compiles CUDA kernels of its own, so only `make test-all` runs them all.
EMULATED_ROWS = pytest.mark.parametrize(
    "rows",
    [["rotary-qk"], pytest.param(list(ROWS), marks=pytest.mark.thorough)],
    ids=["one", "all"],
)


@pytest.mark.ptx
@EMULATED_ROWS
def test_host_arrays_use_a_gpu_that_has_no_array_library(check, emulator, rows):
    table, _ = check(*rows, status=0, without=("torch", "cupy", "jax"))
    assert [table[row]["numpy cuda"] for row in rows] == ["ok"] * len(rows)
    assert len(emulator.launches) >= 2 * len(rows)


@pytest.mark.ptx
@EMULATED_ROWS
def test_cupy_runs_directly_on_a_stream_and_in_a_graph(check, emulator, rows):
    _complete_cupy(emulator)
    table, _ = check(*rows, status=0, without=("torch", "jax"))
    columns = ["numpy cpu", "numpy portable", "cupy cuda:0", "cupy stream", "cupy graph"]
    assert table == {row: dict.fromkeys(columns, "ok") for row in rows}
    assert {each.stream for each in emulator.launches} == {1, 7}  # 1 is the default stream.


@pytest.mark.ptx
def test_a_launch_that_escapes_the_capture_is_found(check, emulator):
    _complete_cupy(emulator)
    emulator.cupy.cuda.get_current_stream = lambda _: types.SimpleNamespace(ptr=0)
    table, printed = check("rotary-qk", status=1, without=("torch", "jax"))
    assert _failed(table) == {("rotary-qk", "cupy graph")}
    assert "the second result is wrong in 4736 of 4736 values: [0, 0, 0, 0] is nan" in printed


@pytest.mark.gpu
def test_it_passes_on_a_gpu(check):
    table, _ = check(status=0, without=["jax"])
    for row in table.values():
        assert (row["torch cuda:0"], row["torch stream"], row["torch graph"]) == (
            "ok+grad",
            "ok",
            "ok",
        )
