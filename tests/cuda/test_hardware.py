"""What only a real GPU can show: streams, graphs, huge arrays and several devices."""

import concurrent.futures
import time

import numpy as np
import pytest
import torch

import fastpe

from ..support import differentiable
from ..support.cases import NAMES, assert_case, assert_meets_contract, cases
from ..support.places import NumPy, Torch
from ..support.processes import run_python

pytestmark = pytest.mark.gpu
HALF_A_SECOND = 10**9  # in GPU cycles


def _table(length, width, encoding=None, offset=0):
    return fastpe.reference.encode(np.arange(length) + offset, width, encoding)


def test_a_torch_side_stream_orders_the_call_and_the_host_does_not_wait():
    x, stream = torch.zeros(4, 64, 256, device="cuda"), torch.cuda.Stream()
    fastpe.add_positional(x + 1)
    with torch.cuda.stream(stream):
        stream.wait_stream(torch.cuda.default_stream())
        torch.cuda._sleep(HALF_A_SECOND)
        x += 1
        got = fastpe.add_positional(x, fastpe.Sinusoidal(base=123))  # uploads new frequencies
        assert not stream.query()
    stream.synchronize()
    assert_meets_contract(got[3].cpu().numpy(), 1 + _table(64, 256, fastpe.Sinusoidal(base=123)))


def test_a_cupy_side_stream():
    import cupy

    x, stream = cupy.zeros((64, 256), "f4"), cupy.cuda.Stream(non_blocking=True)
    fastpe.add_positional(x + 1)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.launch_host_func(time.sleep, 0.5)
        x += 1
        got = fastpe.add_positional(x)
        assert not stream.done
        assert_meets_contract(got.get(), 1 + _table(64, 256))


def test_a_numba_array_keeps_its_stream():
    from numba import cuda

    stream = cuda.stream()
    got = fastpe.add_positional(cuda.to_device(np.ones((64, 256), "f4"), stream=stream))
    assert got.stream is stream
    host = got.copy_to_host(stream=stream)
    stream.synchronize()
    assert_meets_contract(host, 1 + _table(64, 256))


@pytest.mark.parametrize("name", NAMES)
def test_every_operation_replays_in_a_graph(name):
    case, place = cases("float32")[name], Torch("cuda")
    moved, graph = case.map(place.put), torch.cuda.CUDAGraph()
    function = getattr(fastpe, case.name)
    function(*moved.args, **moved.kwargs)
    with torch.cuda.graph(graph):
        out = function(*moved.args, **moved.kwargs)
    out.fill_(np.nan)
    graph.replay()
    assert_case(case, place.get(out))


def test_a_captured_decode_step_advances_and_outlives_the_caches(monkeypatch):
    from fastpe_kernels import memo
    from fastpe_kernels.cuda import constants

    x, step = torch.zeros(2, 1, 64, device="cuda"), torch.tensor(5, device="cuda")
    graph = torch.cuda.CUDAGraph()
    fastpe.add_positional(x, offset=step)
    with torch.cuda.graph(graph):
        out = fastpe.add_positional(x, offset=step)
        step += 1
    monkeypatch.setattr(constants, "RELEASE_BYTES", 0)
    for position in range(5, 9):
        memo.forget()
        fastpe.add_positional(x, fastpe.Sinusoidal(base=position))
        graph.replay()
        assert_meets_contract(out[1].cpu().numpy(), _table(1, 64, offset=position))


@pytest.mark.parametrize("name", differentiable.NAMES)
def test_gradients_do_not_wait_for_the_gpu(name):
    function, inputs = differentiable.calls("cuda")[name]

    def both():
        result = function(*(given := differentiable.leaves(inputs)))
        return torch.autograd.grad(result, given, result.detach())

    expected = both()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = both()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(got, expected)


def test_host_arguments_are_captured_when_x_needs_a_gradient():
    x, graph = torch.zeros(3, 8, device="cuda", requires_grad=True), torch.cuda.CUDAGraph()
    fastpe.add_positional(x, positions=[5, 6, 7])
    with torch.cuda.graph(graph):
        out = fastpe.add_positional(x, positions=[5, 6, 7])
    graph.replay()
    assert_meets_contract(out.detach().cpu().numpy(), _table(3, 8, offset=5))


def test_numba_closes_the_device_and_host_arrays_can_still_use_it():
    script = """
        import numpy, fastpe
        from fastpe_kernels.cuda import driver
        lives = set()
        for _ in range(3):
            print(fastpe.add_positional(numpy.zeros((2, 8), "f4"), backend="cuda")[0, 1])
            lives.add(driver.incarnation(0))
            from numba import cuda
            cuda.close()
        print(len(lives))
    """
    assert run_python(script).split() == ["1.0", "1.0", "1.0", "3"]


def test_a_cupy_graph_with_host_weights():
    import cupy

    case = cases("float32")["fourier"]
    points, weights = cupy.asarray(case.args[0]), case.args[1]
    out = fastpe.fourier_features(points, weights, **case.kwargs)
    out.fill(np.nan)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        fastpe.fourier_features(points, weights, **case.kwargs, out=out)
        stream.end_capture().launch()
        assert_case(case, out.get())


@pytest.mark.parametrize("shape", [(1, 2**21 + 3, 1024), (1, 2**32 + 5, 1), (2**22 + 1, 1, 1023)])
def test_more_than_2_to_the_31_elements(shape):
    if torch.cuda.mem_get_info()[0] < 2.5 * np.prod(shape):
        pytest.skip("not enough GPU memory")
    x = torch.zeros(shape, dtype=torch.float16, device="cuda")
    fastpe.add_positional(x, out=x)
    for batch, position in ((0, 0), (shape[0] // 2, shape[1] // 2), (shape[0] - 1, shape[1] - 1)):
        got = x[batch, position : position + 1].cpu().numpy()
        assert_meets_contract(got, _table(1, shape[2], offset=position), reach=2**32)
    del x
    torch.cuda.empty_cache()


def test_a_second_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    got = fastpe.add_positional(torch.zeros(64, 256, device="cuda:1"))
    assert (got.device.index, torch.cuda.current_device()) == (1, 0)
    assert_meets_contract(got.cpu().numpy(), _table(64, 256))


def test_threads_that_have_no_context_yet():
    x = torch.zeros(8, 64, device="cuda")
    outs = [torch.empty_like(x) for _ in range(200)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda t: fastpe.add_positional(x, offset=t, out=outs[t]), range(200)))
    for t, out in enumerate(outs):
        assert_meets_contract(out.cpu().numpy(), _table(8, 64, offset=t), reach=208)


@pytest.mark.parametrize("name", NAMES)
def test_host_arrays_go_there_and_back(name):
    case = cases("float32")[name]
    assert_case(case, case.run(NumPy(), backend="cuda"))


def test_tensors_need_no_cupy_and_a_forked_child_is_told_what_to_do():
    script = """
        import os, sys
        sys.modules["cupy"] = None
        import torch, fastpe
        x = torch.zeros(2, 8, dtype=torch.bfloat16, device="cuda")
        print(fastpe.add_positional(x)[0, 1].item(), flush=True)
        if os.fork() == 0:
            try:
                fastpe.add_positional(torch.zeros(2, 8), backend="cuda")
            except fastpe.BackendError as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script).split() == ["1.0", "True"]
