"""Streams, devices, lifetimes and errors, above an emulated driver."""

import ctypes
import gc
import importlib
import os
import sys

import numpy as np
import pytest

import fastpe
from fastpe._arrays import registry
from fastpe._arrays.base import ArrayProxy
from fastpe._arrays.cupy import CuPy
from fastpe._arrays.torch import TORCH
from fastpe._call import arguments, operations
from fastpe._plan import lowering
from fastpe._run.pipeline import execute
from fastpe._torch import internals
from fastpe_kernels import memo
from fastpe_kernels.cuda import compiler, constants, driver
from fastpe_kernels.replay.tape import Tape

from ..support.cases import NAMES, assert_case, cases
from ..support.emulator import emulated
from ..support.marks import thorough_beyond_the_core, thorough_for
from ..support.places import Emulated, NumPy, Torch
from ..support.processes import run_python

pytestmark = pytest.mark.ptx
X = cases("float32")["add"].args[0]


def test_launches_on_the_stream_that_is_current_at_each_call(emulator):
    x = emulator.cupy.asarray(X)
    for stream in (0, 77, 2, 88):
        emulator.streams[0] = stream
        fastpe.add_positional(x)
    assert [each.stream for each in emulator.launches] == [driver.LEGACY_STREAM, 77, 2, 88]


@pytest.mark.parametrize(("current", "allocator"), [(3, "current"), (0, "given")])
def test_asks_torch_for_the_tensors_own_device(monkeypatch, current, allocator):
    monkeypatch.setattr(internals, "current_stream", lambda device: 50 + device)
    monkeypatch.setattr(internals, "current_device", lambda: current)
    monkeypatch.setattr(internals, "empty_on_current_gpu", lambda *_: "current")
    monkeypatch.setattr(TORCH, "empty", lambda *_: "given")
    like = ArrayProxy(tape := Tape(), None)
    like.layout = lowering.contiguous((2, 4), "float32", 3)
    assert TORCH.current_stream(tape, like).value == 53
    assert TORCH.allocate(tape, (2, 4), "float32", like).value == allocator


def test_a_batch_reads_a_tables_row_again_before_the_cache_loses_it(emulator):
    x, table = (emulator.cupy.asarray(np.ones(s, "f4")) for s in ((16, 64, 1024), (64, 1024)))
    emulator.pick = lambda blocks: [range(8)]
    written = fastpe.add_positional(x, table).get() == 2
    assert written[:, 0].all() and not written[:, 1:].any()


@pytest.mark.parametrize("current", [0, 100])
def test_runs_on_the_arrays_device_and_leaves_the_current_one(emulator, current):
    emulator.contexts[:], emulator.streams = [current], {0: 11, 1: 22}
    with emulator.cupy.cuda.Device(1):
        x = emulator.cupy.asarray(X)
    got = fastpe.add_positional(x)
    assert (got.device.id, emulator.launches[0][:2], emulator.contexts) == (1, (1, 22), [current])
    np.testing.assert_allclose(got.get(), fastpe.reference.add_positional(X), atol=5e-7)


def test_arrays_on_different_devices_are_refused(emulator):
    x = emulator.cupy.asarray(X)
    with emulator.cupy.cuda.Device(1):
        steps = emulator.cupy.asarray(np.arange(37))
    with pytest.raises(ValueError, match="positions is on cuda:1, but x is on cuda:0"):
        fastpe.add_positional(x, positions=steps)
    with pytest.raises(ValueError, match="encoding is on the host, but x is on cuda:0"):
        fastpe.add_positional(x, X[0])
    with pytest.raises(ValueError, match="positions is on cuda:1, but x is on the host"):
        fastpe.add_positional(X, positions=steps)
    assert not emulator.launches


@pytest.mark.parametrize("name", NAMES)
@thorough_beyond_the_core
def test_a_repeated_call_only_launches(emulator, name, monkeypatch):
    case = cases("float32")[name].map(Emulated(emulator).put)
    function = getattr(fastpe, case.name)
    function(*case.args, **case.kwargs)
    assert set(emulator.waits) <= {"private"}  # the first call waits for its own upload alone
    emulator.waits.clear()
    monkeypatch.setattr(lowering, "plan", None)
    monkeypatch.setattr(emulator, "cuMemAlloc", None)
    function(*case.args, **case.kwargs)
    assert (len(emulator.launches), emulator.waits) == (2, [])


def _add_at(x, first):
    """Host positions, which become a constant on the device."""
    got = fastpe.add_positional(x, positions=np.arange(first, first + 37))
    np.testing.assert_allclose(got.get(), fastpe.reference.add_positional(X, offset=first), 0, 5e-7)


def _drop_constants():
    memo.forget()
    gc.collect()


def test_what_a_graph_uses_is_kept_and_other_memory_is_used_again(emulator, monkeypatch):
    monkeypatch.setattr(constants, "RELEASE_BYTES", 0)
    x, emulator.streams = emulator.cupy.asarray(X), {0: 7}
    _add_at(x, 0)
    emulator.captured.add(7)
    _add_at(x, 0)
    emulator.captured.clear()
    captured = {address: memory.bytes.tobytes() for address, memory in emulator.owned.items()}
    for first in range(1, 20):
        _drop_constants()
        _add_at(x, first)
    assert len(captured) == 2 and len(emulator.owned) <= 6
    assert all(emulator.owned[at].bytes.tobytes() == held for at, held in captured.items())


def test_memory_waits_for_its_own_readers_and_never_during_a_capture(emulator, monkeypatch):
    monkeypatch.setattr(constants, "RELEASE_BYTES", 0)
    x, emulator.streams = emulator.cupy.asarray(X), {0: 7}
    _add_at(x, 0)
    read_by_7 = {address: memory.bytes.tobytes() for address, memory in emulator.owned.items()}
    emulator.captured.add(7)
    for stream in (8, 8, 8, 7):  # the emulator faults at a wait for a captured stream
        emulator.streams[0] = stream
        _drop_constants()
        _add_at(x, len(emulator.launches))
    assert all(emulator.owned[at].bytes.tobytes() == held for at, held in read_by_7.items())
    emulator.captured.clear()
    _add_at(x, 0)
    assert emulator.waits[-1] == 7


def test_host_arrays_can_use_the_device_after_it_is_reset(emulator):
    for _ in range(3):
        for _ in range(2):  # recorded, then replayed
            got = fastpe.add_positional(X, backend="cuda")
            np.testing.assert_allclose(got, fastpe.reference.add_positional(X), atol=5e-7)
        emulator.reset()
    assert emulator.retained == 3  # once for each life of the context


@pytest.mark.parametrize("ending", ["pass", "1 / 0"], ids=["finished", "failed"])
@thorough_for("pass")
def test_numba_can_close_the_device_though_our_thread_imported_it(ending):
    script = f"""
        import contextlib
        from unittest import mock
        from fastpe_kernels import loading

        @loading.once
        def compiling():
            import numba.cuda
            {ending}

        with contextlib.suppress(ZeroDivisionError):
            compiling()
        from numba import cuda
        from numba.cuda.cudadrv import devices
        gpu = mock.Mock()
        devices._runtime.gpus, devices.driver = [gpu], mock.Mock(pop_active_context=lambda: None)
        cuda.close()
        print(gpu.reset.call_count)
    """
    assert run_python(script) == "1"


def test_without_nvjitlink_no_other_linker_is_tried(emulator, tmp_path, monkeypatch):
    def version():
        raise RuntimeError("libnvJitLink.so was not found")

    monkeypatch.setenv("FASTPE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("cuda.bindings.nvjitlink.version", version)
    monkeypatch.setattr("cuda.core.Program", None)
    emulator.architecture = 87  # a GPU that no earlier test has compiled for
    with pytest.raises(fastpe.BackendError, match=r"needs nvJitLink.*cuda13"):
        fastpe.add_positional(emulator.cupy.asarray(X))


def test_the_portable_backend_refuses_a_numba_array(emulator, monkeypatch):
    from numba.cuda.cudadrv.devicearray import DeviceNDArray
    from numba.cuda.cudadrv.driver import MemoryPointer

    held = emulator.cupy.asarray(X)
    memory = MemoryPointer(None, ctypes.c_void_p(held.data.ptr), X.nbytes)
    x = DeviceNDArray(X.shape, X.strides, X.dtype, gpu_data=memory)
    monkeypatch.setattr("numba.cuda.device_array", None)  # so that nothing can be allocated
    for function, given, out in (
        (fastpe.add_positional, (x,), None),
        (fastpe.add_positional, (x,), x),
        (fastpe.apply_rotary_qk, (x, x), None),
        (fastpe.embed, ([0, 1], DeviceNDArray((37, 32), (128, 4), "f4", gpu_data=memory)), None),
        (fastpe.nerf_features, (x, 2), None),
    ):
        with pytest.raises(fastpe.BackendError, match="cannot run on a Numba device array"):
            function(*given, out=out, backend="portable")
    assert (held.get() == X).all()


def test_another_toolkit_gets_another_cubin(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTPE_CACHE_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    compiled = []
    monkeypatch.setattr(compiler, "_compile", lambda *key: compiled.append(key) or b"ptx\0cubin")

    def in_a_new_process():
        compiler.toolkit.cache_clear()
        importlib.invalidate_caches()
        compiler.image.__wrapped__("variant", "form", 90)
        compiler.toolkit.cache_clear()
        return len(compiled)

    assert [in_a_new_process(), in_a_new_process()] == [1, 1]
    (installed := tmp_path / "nvidia_cuda_nvcc_cu12-12.9.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: nvidia-cuda-nvcc-cu12\nVersion: 12.9.0\n")
    assert in_a_new_process() == 2
    (system := tmp_path / "cuda/nvvm/lib64").mkdir(parents=True)
    (system / "libnvvm.so").touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    assert in_a_new_process() == 3


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("host", [NumPy(), Torch("cpu")], ids=["numpy", "torch"])
@thorough_beyond_the_core
def test_host_arrays_go_there_and_back(emulator, name, host):
    case = cases("bfloat16")[name].map(np.asfortranarray)
    out = np.asfortranarray(np.zeros(case.exact().shape, "bfloat16"))
    assert_case(case, case.run(host, backend="cuda"))
    assert_case(case, case.run(host, backend="cuda", out=out))
    assert len(emulator.launches) == 2
    assert len(emulator.owned) <= 1  # the frequencies


def test_the_gradient_kernel(emulator):
    rng = np.random.default_rng(0)
    weights, phase = rng.uniform(-9, 9, (16, 3)), rng.uniform(-1, 1, 16)
    for dtype, dim, tolerance in (
        ("f4", 32, 2e-5),
        ("f4", 31, 2e-5),
        ("f2", 32, 2e-2),
        ("f8", 32, 1e-12),
    ):
        points, gradient = (rng.uniform(-1, 1, (2, 70, n)).astype(dtype) for n in (3, dim))
        request = arguments.fourier(
            emulator.cupy.asarray(points),
            dim,
            "halves",
            True,
            weights=weights,
            phase=phase,
            amplitude=2,
        )
        got = execute(
            request.having(operation=operations.PULLBACK, source=emulator.cupy.asarray(gradient))
        )
        angles = points @ weights.T + phase
        slopes = 2 * np.concatenate([-np.sin(angles), np.cos(angles)], -1)[..., :dim]
        expected = (gradient * slopes) @ np.tile(weights, (2, 1))[:dim]
        np.testing.assert_allclose(got.get(), expected, np.finfo(dtype).eps, tolerance)


def test_an_old_driver():
    with (
        pytest.raises(fastpe.BackendError, match=r"CUDA 11\.8.*update the driver"),
        emulated(version=11080),
    ):
        pass


def test_a_missing_package(emulator, monkeypatch):
    monkeypatch.setattr(compiler, "installed", lambda: False)
    assert "cuda" not in fastpe.available_backends()
    with pytest.raises(fastpe.BackendError, match=r"numba-cuda is missing.*cuda13"):
        fastpe.add_positional(X, backend="cuda")
    driver._start.cache_clear()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(fastpe.BackendError, match="cuda-bindings is missing"):
        fastpe.add_positional(emulator.cupy.asarray(X))


def test_cuda_before_a_fork(emulator, monkeypatch):
    x = emulator.cupy.asarray(X)
    fastpe.add_positional(x)
    monkeypatch.setattr(driver, "_started_in", os.getpid() + 1)
    status = emulator.api.CUresult.CUDA_ERROR_NOT_INITIALIZED
    monkeypatch.setattr(emulator, "cuCtxGetCurrent", lambda: (status, None))
    for encoding in (None, "whisper"):  # a call that is planned already, and one that is not
        with pytest.raises(fastpe.BackendError, match="spawn"):
            fastpe.add_positional(x, encoding)


def test_a_failed_launch_is_reported_and_restores_the_context(emulator, monkeypatch):
    status = emulator.api.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    monkeypatch.setattr(emulator, "cuLaunchKernel", lambda *_: (status,))
    with pytest.raises(fastpe.BackendError, match="ILLEGAL_ADDRESS"):
        fastpe.add_positional(emulator.cupy.asarray(X))
    assert emulator.contexts == [0]


@pytest.mark.thorough
def test_a_later_process_imports_no_compiler(tmp_path):
    script = """
        import sys, numpy, fastpe
        from tests.support.emulator import emulated
        with emulated() as emulator:
            got = fastpe.add_positional(emulator.cupy.asarray(numpy.zeros((2, 4), "f4"))).get()
        print(round(float(got[1, 0]), 6), "numba" in sys.modules)
    """
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path) == "0.841471 True"
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path) == "0.841471 False"
    (stored,) = tmp_path.glob("cuda-*")
    stored.write_bytes(stored.read_bytes()[:-9])
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path) == "0.841471 True"


def test_a_graph_must_not_freeze_a_seed_that_nobody_chose(emulator):
    x, emulator.streams = emulator.cupy.asarray(X), {0: 7}
    fastpe.add_positional(x, dropout=0.5)
    emulator.captured.add(7)
    with pytest.raises(ValueError, match="would repeat one mask"):
        fastpe.add_positional(x, dropout=0.5)


def test_a_call_waits_for_an_array_of_another_library_on_another_stream(emulator, monkeypatch):
    class Other(emulator.cupy.ndarray):
        pass

    other, stream = CuPy(), [7]
    monkeypatch.setattr(other, "stream", lambda _: stream[0])
    monkeypatch.setitem(registry.LIBRARIES, Other, other)
    x, at = emulator.cupy.asarray(X), emulator.cupy.asarray(np.arange(X.shape[-2]))
    at, emulator.streams = Other(at.memory, at.view), {0: 7}
    fastpe.add_positional(x, positions=at)
    emulator.waits.clear()
    for stream[0] in (7, 9, 7):
        fastpe.add_positional(x, positions=at)
    assert emulator.waits == [9]
