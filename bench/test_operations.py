"""The cases of `fastpe bench --suite` under pytest-benchmark, one group for each.

    pytest bench -k "cpu and rotary"

This times one contender after another. The published figures come from `fastpe bench`, which
alternates them.
"""

import functools

import pytest

import fastpe
from bench.suite import SUITES
from fastpe._benchmark.catalog import prepare
from fastpe._benchmark.timing import error_of

CONTENDERS = ["fastpe", "copy", "fill", "clone", "torch", "build-then-add", "torch.compile"]
CONTENDERS += [
    "positional-encodings",
    "RBFSampler",
    "onnxruntime",
    "fastpe (NumPy)",
    "NumPy",
    "fastpe (CuPy)",
    "CuPy",
]
case_for = functools.lru_cache(maxsize=1)(prepare)


@pytest.mark.parametrize("name", CONTENDERS)
@pytest.mark.parametrize(
    "setting", [*SUITES["cpu"], *SUITES["cuda"]], ids=lambda s: f"{s.device} {s.label}"
)
def test_speed(benchmark, setting, name):
    if setting.device not in fastpe.available_backends():
        pytest.skip(f"no {setting.device} backend")
    if setting.huge_pages:
        pytest.skip("needs a process of its own: set THP_MEM_ALLOC_ENABLE=1 for the other cases")
    case = case_for(setting)
    if name not in case.contenders:
        pytest.skip("not a contender in this case")
    benchmark.group = f"{setting.device} {setting.label}"
    benchmark.extra_info["error"] = error_of(name, case)  # raises if the result is wrong
    call = case.contenders[name]
    if setting.device == "cuda":
        import torch

        benchmark(lambda: (call(), torch.cuda.synchronize()))
    elif case.before:
        benchmark.pedantic(call, setup=lambda: (case.before(), None)[1], rounds=200)
    else:
        benchmark(call)
