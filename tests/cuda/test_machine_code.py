"""What the compiled kernels are made of, on each architecture."""

import importlib.metadata
import re
import shutil
import subprocess

import numpy as np
import pytest

import fastpe

from ..support.cases import assert_case, cases
from ..support.emulator import emulated
from ..support.executor import instructions
from ..support.places import Emulated

pytestmark = pytest.mark.ptx
MODERN = [80, 90, 120]
VECTOR_DTYPES = ["float32", "float16", "bfloat16"]
INTEGER_CASES = ["add", "add-positions", "add-table", "add-grid", "concat", "embed", "encode"]
INTEGER_CASES += ["rotate", "rotate-pairs"]


def _sass(cubin, folder):
    tool = shutil.which("nvdisasm")
    if tool is None:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
        tool = next(file for file in files if file.name == "nvdisasm").locate()
    (folder / "kernel.cubin").write_bytes(cubin)
    text = subprocess.run(
        [tool, "-c", folder / "kernel.cubin"], capture_output=True, check=True, text=True
    )
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)", text.stdout)


def _launch(case, architecture):
    with emulated(architecture) as emulator:
        got = case.run(Emulated(emulator))
        assert_case(case, got)
        (launch,) = emulator.launches
    assert f".target sm_{architecture}" in launch.ptx
    return launch, got


def _assert_lean(launch, folder, reads=True, float64=False):
    sass = _sass(launch.cubin, folder)
    stores = [each for each in sass if each.startswith("STG")]
    assert stores and all(".128" in each for each in stores)
    # A division would bring MUFU, for its reciprocal.
    assert not [each for each in sass if each.startswith(("LDL", "STL", "MUFU", "BAR"))]
    assert not re.search(r"\.local|\.shared|\b(div|rem)\.|\bcall\b", launch.ptx)
    if not float64:
        assert not [each for each in sass if re.match(r"D(ADD|MUL|FMA)|.*F64", each)]
    if reads:  # several wide loads with no store between them
        body = [opcode for _, opcode, _ in instructions(launch.ptx) if opcode]
        wide = "".join(op[0] for op in body if re.match(r"(ld|st)\.global\.v4", op))
        assert "llllssss" in wide


@pytest.mark.parametrize("architecture", MODERN)
@pytest.mark.parametrize("dtype", VECTOR_DTYPES)
@pytest.mark.parametrize("batch", [1, 8])
def test_the_plain_add(architecture, dtype, batch, tmp_path):
    launch, got = _launch(cases(dtype, 1024, batch, 64)["add"], architecture)
    _assert_lean(launch, tmp_path)
    assert launch.executed / got.size <= (50 if dtype == "float32" else 25)


@pytest.mark.parametrize("architecture", MODERN)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*INTEGER_CASES[1:], "add-real"])
def test_the_other_operations(architecture, dtype, name, tmp_path):
    case = cases(dtype, 4096 if name == "add-grid" else 1024, 1, 64)[name]
    launch, got = _launch(case, architecture)
    _assert_lean(launch, tmp_path, reads=name != "encode", float64=name == "add-real")
    assert launch.executed / got.size <= (50 if dtype == "float32" else 25)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("in_dim", [3, 8])
def test_features_stay_in_registers(dtype, in_dim, tmp_path):
    points = np.random.default_rng(0).uniform(-1, 1, (64, in_dim)).astype(dtype)
    case = cases(dtype)["fourier"]._replace(
        args=(points, fastpe.gaussian_weights(in_dim, 64, 1, seed=0)), kwargs={}
    )
    _assert_lean(_launch(case, 90)[0], tmp_path, reads=False, float64=True)


@pytest.mark.parametrize("dtype", [*VECTOR_DTYPES, "float64"])
@pytest.mark.parametrize("width", [32, 37])
def test_turing_which_cannot_convert_to_bfloat16(dtype, width):
    launch, _ = _launch(cases(dtype, width)["add"], 75)
    assert "bf16" not in launch.ptx


@pytest.mark.parametrize("shape", [(1, 8192, 512), (8192, 1, 512), (2048, 4, 512), (1, 2**20, 4)])
def test_the_grid_fills_a_large_gpu(shape):
    with emulated(multiprocessors=132) as emulator:
        emulator.pick = lambda blocks: []
        fastpe.add_positional(emulator.cupy.empty(shape, "f4"))
        (launch,) = emulator.launches
    assert launch.blocks * launch.threads >= 132 * 1024
