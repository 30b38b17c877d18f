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
from ..support.marks import thorough_for, thorough_unless, thorough_when
from ..support.places import Emulated

pytestmark = pytest.mark.ptx
MODERN = [80, 90, 120]
MOSTLY_HOPPER = [90, *(pytest.param(each, marks=pytest.mark.thorough) for each in (80, 120))]
VECTOR_DTYPES = ["float32", "float16", "bfloat16"]
INTEGER_CASES = ["add", "add-positions", "add-table", "add-grid", "concat", "embed", "encode"]
INTEGER_CASES += ["rotate", "rotate-pairs"]


def _listing(cubin, folder):
    tool = shutil.which("nvdisasm")
    if tool is None:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
        tool = next(file for file in files if file.name == "nvdisasm").locate()
    (folder / "kernel.cubin").write_bytes(cubin)
    command = [tool, "-c", folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def _opcodes(listing):
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)", listing)


def _sass(cubin, folder):
    return _opcodes(_listing(cubin, folder))


def _main_loop(cubin, folder):
    """The opcodes of the loop with the most stores, less the branch for phases beyond 2**18."""
    listing, loops = _listing(cubin, folder), []
    for label in re.finditer(r"(?m)^(\.L_\w+):", listing):
        if back := re.search(rf"BRA.*\({re.escape(label[1])}\)", listing[label.end() :]):
            blocks = re.split(r"(?m)^\.L_|(?<=BRA)", listing[label.end() :][: back.end()])
            loops.append([op for each in blocks if "DADD" not in each for op in _opcodes(each)])
    return max(loops, key=lambda loop: (loop.count("STG.E.128"), len(loop)))


def _unrun(architecture, multiprocessors, call):
    """The launch that `call(cupy)` would make."""
    with emulated(architecture, multiprocessors) as emulator:
        emulator.pick = lambda blocks: []
        call(emulator.cupy)
        (launch,) = emulator.launches
    return launch


def _features(name, dtype, architecture):
    def call(cupy):
        points = cupy.empty((2**20, 3), dtype)
        if name == "nerf":
            return fastpe.nerf_features(points, 10)
        return fastpe.fourier_features(points, fastpe.gaussian_weights(3, 256, 1, seed=0))

    return _unrun(architecture, 132, call)


def _launch(case, architecture):
    with emulated(architecture, multiprocessors=0) as emulator:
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
        wide = "".join(op[0] for op in body if re.match(r"(ld|st)\.global\.(v4..32|v2.b64)", op))
        assert "llllssss" in wide


@pytest.mark.parametrize("architecture", MOSTLY_HOPPER)
@pytest.mark.parametrize("dtype", VECTOR_DTYPES)
@pytest.mark.parametrize("batch", [1, 8])
@thorough_unless(["float32", 1], ["bfloat16", 8])
def test_the_plain_add(architecture, dtype, batch, tmp_path):
    launch, got = _launch(cases(dtype, 1024, batch, 64)["add"], architecture)
    _assert_lean(launch, tmp_path)
    assert launch.executed / got.size <= (50 if dtype == "float32" else 25)


@pytest.mark.parametrize("architecture", MOSTLY_HOPPER)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*INTEGER_CASES[1:], "add-real"])
@thorough_when(lambda given: given["dtype"] == "float32")
@thorough_unless("add-table", "embed", "rotate")
def test_the_other_operations(architecture, dtype, name, tmp_path):
    case = cases(dtype, 4096 if name == "add-grid" else 1024, 1, 64)[name]
    launch, got = _launch(case, architecture)
    _assert_lean(launch, tmp_path, reads=name != "encode", float64=name == "add-real")
    assert launch.executed / got.size <= (50 if dtype == "float32" else 25)


@pytest.mark.parametrize("architecture", MOSTLY_HOPPER)
@pytest.mark.parametrize(
    ("name", "dtype", "most"),
    [
        ("add-dropout", "float32", 45),
        ("add-dropout", "bfloat16", 30),
        ("rotate-norm", "bfloat16", 26),
    ],
)
def test_dropout_and_the_norm_stay_in_registers(architecture, name, dtype, most, tmp_path):
    launch, got = _launch(cases(dtype, 128, 4, 64)[name], architecture)
    sass = _sass(launch.cubin, tmp_path)
    assert all(".128" in each for each in sass if each.startswith("STG"))
    assert not [each for each in sass if each.startswith(("LDL", "STL", "LDS", "BAR"))]
    # On sm_80, the assembler itself adds a call to each shuffle, for a warp that has diverged.
    assert not re.search(r"\bcall\b", launch.ptx)
    assert any(each.startswith("SHFL") for each in sass) == (name == "rotate-norm")
    assert launch.executed / got.size <= most


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("in_dim", [3, 8])
@thorough_unless(["float32", 3], ["bfloat16", 8])
def test_features_stay_in_registers(dtype, in_dim, tmp_path):
    points = np.random.default_rng(0).uniform(-1, 1, (64, in_dim)).astype(dtype)
    case = cases(dtype)["fourier"]._replace(
        args=(points, fastpe.gaussian_weights(in_dim, 64, 1, seed=0)), kwargs={}
    )
    _assert_lean(_launch(case, 90)[0], tmp_path, reads=False, float64=True)


# With a phase and a polynomial for each column, these took 19.5, 17.5 and 19.4.
@pytest.mark.parametrize(
    ("name", "dtype", "most"),
    [("gaussian", "float32", 13), ("gaussian", "bfloat16", 11.7), ("nerf", "float32", 13.5)],
)
def test_instructions_for_each_value_of_features(name, dtype, most, tmp_path):
    loop = _main_loop(_features(name, dtype, 90).cubin, tmp_path)
    values = loop.count("STG.E.128") * 16 // np.dtype(dtype).itemsize
    assert 9 < len(loop) / values <= most


@pytest.mark.parametrize("architecture", [75, 89, 120])
@pytest.mark.parametrize("name", ["gaussian", "nerf"])
@thorough_unless(["gaussian", 75], ["nerf", 120])
def test_features_loop_without_float64_where_that_is_slow(name, architecture, tmp_path):
    launch = _features(name, "float32", architecture)
    loop = _main_loop(launch.cubin, tmp_path)
    assert "STG.E.128" in " ".join(loop) and "fma.rn.f64" not in launch.ptx
    assert not [each for each in loop if re.match(r"D(ADD|MUL|FMA)|.*F64", each)]


@pytest.mark.parametrize("architecture", MODERN)
@pytest.mark.parametrize("shape", [(1, 512, 512), (8, 512, 512), (1, 131072, 1024)])
@thorough_unless(90, [80, (8, 512, 512)], [120, (1, 512, 512)])
def test_the_set_up_of_the_plain_add(architecture, shape, tmp_path):
    launch = _unrun(architecture, 132, lambda cupy: fastpe.add_positional(cupy.empty(shape, "f4")))
    body = [opcode for _, opcode, _ in instructions(launch.ptx) if opcode]
    # Dividing a 64-bit thread number took 168 of them, and 672 bytes.
    assert next(k for k, each in enumerate(body) if each.startswith("ld.global")) <= 84
    assert launch.ptx.count(".param .u64") * 8 <= 224
    assert "mul.hi" not in launch.ptx
    if shape == (1, 512, 512):  # no loop, and nothing waits for one load before the next is made
        sass = _sass(launch.cubin, tmp_path)
        assert sass.index("STG.E.128") <= 130
        assert "LDG" not in " ".join(sass[[each[:4] for each in sass].index("FFMA") :])


@pytest.mark.parametrize("dtype", VECTOR_DTYPES)
def test_x_is_loaded_16_bytes_at_a_time(dtype, tmp_path):
    launch = _unrun(90, 1, lambda cupy: fastpe.add_positional(cupy.empty((4096, 1024), dtype)))
    loads = [each for each in _main_loop(launch.cubin, tmp_path) if each.startswith("LDG")]
    assert loads == ["LDG.E.128"] * 4


@pytest.mark.parametrize(("dtype", "access"), [("float32", "128"), ("bfloat16", "64")])
@thorough_for("float32")
def test_a_permuted_view_turns_in_registers(dtype, access, tmp_path):
    def call(cupy):
        x = cupy.empty((64, 256, 4096), dtype)
        fastpe.add_positional(cupy.ndarray(x.memory, x.view.swapaxes(1, 2)))

    cubin = _unrun(90, 132, call).cubin
    loop = _main_loop(cubin, tmp_path)
    assert {each for each in loop if each[:3] in ("LDG", "STG")} == {f"LDG.E.{access}", "STG.E.128"}
    assert len(loop) / (loop.count("STG.E.128") * 16 // np.dtype(dtype).itemsize) <= 5
    assert not [each for each in _sass(cubin, tmp_path) if each.startswith(("LDL", "STL"))]


@pytest.mark.parametrize("dtype", [*VECTOR_DTYPES, "float64"])
@pytest.mark.parametrize("width", [32, 37])
@thorough_unless("bfloat16")
def test_turing_which_cannot_convert_to_bfloat16(dtype, width):
    launch, _ = _launch(cases(dtype, width)["add"], 75)
    assert "bf16" not in launch.ptx


@pytest.mark.parametrize("shape", [(1, 8192, 512), (8192, 1, 512), (2048, 4, 512), (1, 2**20, 4)])
def test_the_grid_fills_a_large_gpu(shape):
    launch = _unrun(90, 132, lambda cupy: fastpe.add_positional(cupy.empty(shape, "f4")))
    assert launch.blocks * launch.threads >= 132 * 1024
