import functools
import gc
import logging
import os
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import settings

from fastpe._run.backends import why_no_cuda
from fastpe._torch import portable
from fastpe_kernels import memo
from fastpe_kernels.cuda import compiler

from .support import places
from .support.cases import NAMES
from .support.emulator import emulated

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

gc.set_threshold(50_000)  # Numba makes millions of objects, and each full pass also walks torch's

# Otherwise JAX takes three quarters of a GPU's memory, in each worker.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The workers inherit this. Otherwise one's idle OpenMP threads spin on the core that another needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

#: The ways in which a file can come to have a `gpu` test.
_FOR_A_GPU = re.compile(r"mark\.gpu|\bPLACES\b|def \w+\([^)]*\b(place|device)\b")
#: Packages that `make gpu-check` does not ask for.
_OPTIONAL = ("jax", "matplotlib", "onnx", "onnxruntime", "transformers", "yaml")
#: `make test-oldest` cannot install this beside the oldest NumPy.
_NEEDS_NUMPY_2 = ("jax",) if np.__version__.startswith("1.") else ()
_why_no_gpu = functools.cache(why_no_cuda)


if os.environ.get("FASTPE_TEST_UNPOOLED"):  # so that compute-sanitizer knows each array's bounds
    import cupy

    cupy.cuda.set_allocator(None)


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only files that may have such tests, and so needs no other's packages."""
    if collection_path.stem.removeprefix("test_") in _NEEDS_NUMPY_2:
        return True
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return not _FOR_A_GPU.search(collection_path.read_text("utf-8")) or None


def pytest_itemcollected(item):
    for mark in item.iter_markers("thorough_when"):
        if mark.args[0](item.callspec.params) and not item.get_closest_marker("gpu"):
            item.add_marker("thorough")
            break
    if "run_python" in item.function.__code__.co_names:
        item.add_marker("slow")
    name = getattr(item, "callspec", None) and item.callspec.params.get("name")
    # Tests that share kernels go to one worker, or two would compile them at the same time.
    if name in NAMES:
        item.add_marker(pytest.mark.xdist_group(name))
    elif not item.get_closest_marker("gpu"):  # A GPU's machine has many workers to keep busy.
        item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_modifyitems(config, items):
    """Thousands of tests need a GPU. Without one, dropping them is much faster than skipping."""
    if "gpu" not in config.option.markexpr and not os.environ.get("FASTPE_REQUIRE_GPU"):
        absent = [each for each in items if each.get_closest_marker("gpu") and _why_no_gpu()]
        config.hook.pytest_deselected(items=absent)
        items[:] = [each for each in items if not (absent and each.get_closest_marker("gpu"))]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        if os.environ.get("FASTPE_REQUIRE_GPU"):
            pytest.fail(reason)
        pytest.skip(f"no GPU: {reason}")
    if item.get_closest_marker("ptx"):
        if not compiler.installed():
            reason = "numba-cuda is not installed (NVIDIA ships no compiler for macOS)"
        elif not shutil.which(os.environ.get("CC", "cc")):
            reason = "running PTX on the CPU needs a C compiler"
        else:
            return
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ModuleNotFoundError as error:
        optional = _OPTIONAL if item.get_closest_marker("gpu") else _NEEDS_NUMPY_2
        if str(error.name).partition(".")[0] in optional:
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """Each `gc.collect()` would take seconds to walk all that earlier compiles and imports keep."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _independent_of_other_tests():
    """Seeds the global generators, and afterwards undoes any change to the logging levels."""
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    yield
    for name in ("fastpe", "fastpe.cache"):
        logging.getLogger(name).setLevel("NOTSET")


@pytest.fixture
def emulator():
    with emulated() as running:
        yield running


@pytest.fixture(params=places.PLACES)
def place(request):
    """Every library on every backend that has kernels."""
    return places.place_for(request)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each of PyTorch's devices."""
    return request.param


@pytest.fixture
def everywhere(monkeypatch):
    """A function that turns the CPU into a device with no kernel, as MPS and ROCm are."""

    def switch():
        monkeypatch.setattr(portable, "is_wanted", lambda _: True)
        memo.forget()

    return switch


@pytest.fixture(params=["kernels", "portable"])
def tensor_backend(request, everywhere):
    """Runs a test on each backend that tensors get without asking."""
    if request.param == "portable":
        everywhere()
    return request.param
