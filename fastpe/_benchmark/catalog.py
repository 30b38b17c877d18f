"""What `fastpe bench` can time.

An installed fastpe times each row of `CASES`. A checkout of its repository also has `bench/suite`,
with the cases of the published results and many more peers, and uses that instead.
"""

from __future__ import annotations

import functools
import importlib
import math
from pathlib import Path
from typing import NamedTuple

from .._cases import CASES
from . import builtin
from .contest import Builder, Contest, Setting, Sweep

#: This many elements take 64 GiB in float32, and a contest holds several such arrays.
MAX_ELEMENTS = 2**34


class Catalog(NamedTuple):
    operations: dict[str, Builder]
    #: What `--suite` times, by device.
    suites: dict[str, list[Setting]]
    sweeps: dict[str, Sweep]


def built_in() -> Catalog:
    shapes = {name: case.timed for name, case in CASES.items() if case.timed}
    builders = {name: Builder(builtin.contest, s, name == "add") for name, s in shapes.items()}
    suites = {
        device: [Setting(name, shape, device=device) for name, shape in shapes.items()]
        for device in ("cpu", "cuda")
    }
    return Catalog(builders, suites, {})


@functools.cache
def load() -> Catalog:
    # Only a checkout has the kernels in a folder of this name.
    if not (Path(__file__).parents[2] / "kernels" / "fastpe_kernels").is_dir():
        return built_in()
    suite = importlib.import_module("bench.suite")
    return Catalog(built_in().operations | suite.OPERATIONS, suite.SUITES, suite.SWEEPS)


def prepare(setting: Setting) -> Contest:
    """Checks the setting's shape, and builds its inputs and contenders."""
    build, usual, any_rank = load().operations[setting.operation]
    if len(setting.shape) != len(usual) and not (any_rank and len(setting.shape) >= 2):
        raise ValueError(
            f"shape is {setting.shape}, but {setting.operation} needs one like {usual}"
        )
    if math.prod(setting.shape) > MAX_ELEMENTS:
        raise ValueError(f"shape is {setting.shape}, but its product must be at most 2**34")
    return build(setting)
