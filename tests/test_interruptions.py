"""Signals, forks and other threads' imports, at the worst moments."""

import sys

import pytest

from .support.marks import thorough_for
from .support.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and interval timers")


@pytest.mark.parametrize("wrap", ["numpy.asarray", "__import__('torch').from_numpy"])
@thorough_for("numpy.asarray")
def test_a_thousand_interrupts_arrive_as_themselves(wrap):
    script = f"""
        import gc, random, signal, numpy, fastpe
        x = {wrap}(numpy.ones((2, 1024, 1024), "f4"))
        expected = numpy.asarray(fastpe.add_positional(x))
        gc.collect()  # a compile's garbage has weakref callbacks, where Python drops exceptions
        def interrupt(*_):
            raise kind
        signal.signal(signal.SIGALRM, interrupt)
        random.seed(0)
        arrived = 0
        for k in range(1000):
            kind = (KeyboardInterrupt, TimeoutError)[k % 2]
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                while True:
                    # A new base is planned in Python, and a known one is replayed.
                    fastpe.add_positional(x, fastpe.Sinusoidal(2 + k) if k % 5 == 0 else None)
            except BaseException as error:
                arrived += type(error) is kind
            if k % 10 == 0:
                assert numpy.array_equal(fastpe.add_positional(x), expected)
        print(arrived)
    """
    assert run_python(script, FASTPE_NUM_THREADS=2) == "1000"


def test_interrupts_all_through_the_first_compile(tmp_path):
    script = """
        import signal, numpy, fastpe
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        interrupts, got = 0, None
        while got is None:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                got = fastpe.add_positional(numpy.zeros((1, 2), "f4"))
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
        print(interrupts > 10, got.tolist())
    """
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path) == "True [[0.0, 1.0]]"


def test_numba_that_the_caller_left_half_imported(tmp_path):
    script = """
        import sys, numpy, fastpe
        def interrupt(event, arguments):
            if event == "import" and arguments[0] == "numba.core.decorators" and not done:
                done.append(True)
                raise KeyboardInterrupt
        done = []
        sys.addaudithook(interrupt)
        try:
            import numba
        except KeyboardInterrupt:
            try:
                print(fastpe.add_positional(numpy.zeros((1, 2), "f4")).tolist())
            except fastpe.BackendError as error:
                print(error)
    """
    assert "restart Python" in run_python(script, FASTPE_CACHE_DIR=tmp_path)


def test_a_fork_waits_for_every_import_that_a_call_makes():
    script = """
        import sys, numpy, torch, fastpe
        from fastpe_kernels import loading
        def note(event, arguments):
            if event == "import" and not loading.LOCK._is_owned():
                unguarded.append(arguments[0])
        unguarded, x = [], numpy.zeros((4, 512, 512), "f4")
        sys.addaudithook(note)
        for each in (x, torch.from_numpy(x), torch.from_numpy(x).requires_grad_()):
            fastpe.add_positional(each, positions=fastpe.packed_positions([0, 512]))
            fastpe.embed([[1]], each[0])
            fastpe.apply_rotary(each, backend="reference")
            fastpe.fourier_features(each[0], x[0])
        fastpe.encode(3, 4, dtype="bfloat16")
        print(unguarded)
    """
    assert run_python(script) == "[]"


@pytest.mark.parametrize("module", ["fastpe_kernels.cpu.launch", "fastpe_kernels.cpu.kernel"])
def test_fork_during_another_threads_first_call(module, tmp_path):
    script = f"""
        import os, signal, sys, threading, time, numpy, fastpe
        def linger(event, arguments):
            if event == "exec" and {module!r} in sys.modules and not inside.is_set():
                inside.set()
                time.sleep(0.3)
        inside = threading.Event()
        sys.addaudithook(linger)
        threading.Thread(target=fastpe.add_positional, args=[numpy.zeros((2, 4), "f4")]).start()
        inside.wait()
        if os.fork() == 0:
            signal.alarm(120)
            os._exit(int(7 * fastpe.add_positional(numpy.zeros((2, 4), "f4"))[0, 1]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    cold = {"FASTPE_CACHE_DIR": tmp_path} if module.endswith("kernel") else {}
    assert run_python(script, **cold) == "7"


def test_numpy_calls_while_another_thread_imports_torch():
    script = """
        import queue, sys, threading, numpy, fastpe
        x, stops, resumed = numpy.zeros((4, 512, 512), "f4"), queue.Queue(), threading.Semaphore(0)
        fastpe.add_positional(x)
        # The import is held at each of these, while torch is only partly defined.
        points = {"torch._C", "torch._tensor", "torch.nn", "torch.autograd", "torch.storage"}
        def pause(event, arguments):
            if event == "import" and arguments[0] in points:
                points.remove(arguments[0])
                stops.put(arguments[0])
                resumed.acquire()
        sys.addaudithook(pause)
        threading.Thread(target=lambda: (__import__("torch"), stops.put(None)), daemon=True).start()
        for during, _ in enumerate(iter(stops.get, None), 1):
            assert fastpe.add_positional(x, fastpe.Sinusoidal(2 + during))[3, 0, 1] == 1
            assert fastpe.encode(2, 2)[0, 1] == fastpe.packed_positions([0, 2])[1] == 1
            resumed.release()
        print(during > 3)
    """
    assert run_python(script) == "True"
