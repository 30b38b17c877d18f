"""The cases of `fastpe bench --suite` under pytest-benchmark, one group for each.

    pytest bench -k "cpu and rotary"

This times one contender after another. The published figures come from `fastpe bench`, which
alternates them.
"""

import functools

import pytest

import fastpe
from fastpe._benchmark.bouts import prepare
from fastpe._benchmark.settings import SUITES
from fastpe._benchmark.timing import error_of

CONTENDERS = ["fastpe", "copy", "fill", "torch", "build-then-add", "torch.compile"]
CONTENDERS += [
    "positional-encodings",
    "RBFSampler",
    "fastpe (NumPy)",
    "NumPy",
    "fastpe (CuPy)",
    "CuPy",
]
bout_for = functools.lru_cache(maxsize=1)(prepare)


@pytest.mark.parametrize("name", CONTENDERS)
@pytest.mark.parametrize(
    "setting", [*SUITES["cpu"], *SUITES["cuda"]], ids=lambda s: f"{s.device} {s.label}"
)
def test_speed(benchmark, setting, name):
    if setting.device not in fastpe.available_backends():
        pytest.skip(f"no {setting.device} backend")
    bout = bout_for(setting)
    if name not in bout.contenders:
        pytest.skip("not a contender in this case")
    benchmark.group = f"{setting.device} {setting.label}"
    benchmark.extra_info["error"] = error_of(name, bout)  # raises if the result is wrong
    call = bout.contenders[name]
    if setting.device == "cuda":
        import torch

        benchmark(lambda: (call(), torch.cuda.synchronize()))
    elif bout.before:
        benchmark.pedantic(call, setup=lambda: (bout.before(), None)[1], rounds=200)
    else:
        benchmark(call)
