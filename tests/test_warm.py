"""`fastpe warm`: its lists of kernels, its command line, and the steps of docs/deployment.md."""

import contextlib
import functools
import math
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fastpe
from fastpe._cli import main
from fastpe._cli.warm import OPERATIONS
from fastpe._run import backends, replay
from fastpe._warm import tuning, workers
from fastpe._warm.wanted import Wanted, watching
from fastpe_kernels import launch, store
from fastpe_kernels.cpu import launch as cpu
from fastpe_kernels.cpu import policies, target, threads
from fastpe_kernels.cpu.policies import StorePolicy
from fastpe_kernels.cuda import driver
from fastpe_kernels.cuda import launch as cuda
from fastpe_kernels.replay.tape import Tape

from .support.processes import ROOT, run_python

ARCHITECTURES = (75, 90)
NOBODY = 65534


def choices_of_launches(rng, asked):
    """A watcher that prepares each call on both backends, and notes what they would compile."""

    def note(*form):
        asked.add(repr(form))  # The cache's key is a repr, in which 1 and True differ.
        return mock.Mock(words=())

    def watcher(plans, _):
        gpu = driver.Device("", rng.choice(ARCHITECTURES), rng.choice([1, 132]), 1 << 20, 13000)
        available = rng.choice([1, 2, 3, 64]), 0
        with (
            mock.patch.object(cpu.compiler, "address", lambda *form: note(*form) and 1),
            mock.patch.object(cpu.builtin, "function", note),
            mock.patch.multiple(threads, pool=int, available=lambda _: available),
            mock.patch.object(cuda.compiler, "image", note),
            mock.patch.multiple(driver, describe=lambda _: gpu, launcher=lambda *_: None),
            mock.patch.object(cuda.constants, "resident", lambda *_: mock.Mock(address=0)),
        ):
            launch.launch(mock.Mock(), plans, lambda each: cpu.prepare(Tape(), each, False))
            launch.launch(mock.Mock(), plans, lambda each: cuda.prepare(each, 0, 0))

    return watcher


def assert_covers(wanted, rng, call, count):
    asked = set()
    with watching(choices_of_launches(rng, asked), run=False):
        for _ in range(count):
            call()
    assert len(asked) > 4 and asked - set(map(repr, wanted.cpu | wanted.cuda)) == set()


@pytest.fixture
def rng(monkeypatch):
    """The seeded source of sizes. Replay is off, so that every call makes a plan."""
    monkeypatch.setattr(replay, "call", replay._in_python)
    return random.Random(0)


def sizes(rng, widths):
    """A batch, a length and a width, of up to 128 MiB in float32."""
    while True:
        length = round(2 ** rng.uniform(0, 16)) * rng.choice([1, 1, 8])
        shape = rng.choice([1, 1, 2, 3, 4, 7, 64]), length, rng.choice(widths)
        if math.prod(shape) <= 1 << 25:
            return shape


def blank(rng, shape, dtype):
    """An array at any alignment. No kernel runs, so its pages are never touched."""
    size, skew = math.prod(shape) * np.dtype(dtype).itemsize, rng.choice([0, 0, 0, 0, 1, 2, 4, 8])
    return np.empty(size + skew, np.uint8)[skew:].view(dtype).reshape(shape)


def usual_call(rng, operation, dtype):
    batch, length, width = sizes(rng, [8, 64, 300, 2048] + [7, 513] * (operation != "rotary"))
    counted = np.zeros(rng.choice([(length,), (batch, length)]), np.int64)
    dropout = rng.choice([0, 0.2])
    if operation == "add":
        x = blank(rng, (batch, length, width), dtype)
        fastpe.add_positional(x, offset=length, out=rng.choice([None, x]), dropout=dropout)
    elif operation == "embed":
        fastpe.embed(counted, blank(rng, (5, width), dtype), scale=2.0, dropout=dropout)
    elif operation == "encode":
        fastpe.encode(rng.choice([length, counted, counted.astype("f4")]), width, dtype=dtype)
    elif operation == "nerf":
        points = blank(rng, (batch, length, 3), dtype)
        fastpe.nerf_features(points, rng.choice([1, 4, 10]), variance=rng.choice([None, points]))
    elif operation == "hash":
        grid = fastpe.HashGrid(rng.choice([2, 3]), rng.choice([3, 16]), table_size=2**12)
        points = blank(rng, (batch, length, grid.in_dim), "float32")
        fastpe.hash_features(points, blank(rng, (grid.size,), dtype), grid)
    elif operation == "harmonics":
        fastpe.spherical_harmonics(blank(rng, (batch, length, 3), dtype), 4)
    else:
        q, k = (blank(rng, (batch, rng.choice([1, 2, 8]), length, width), dtype) for _ in "qk")
        positions = rng.choice([None, counted])
        fastpe.apply_rotary_qk(q, k, positions=positions)
        fastpe.apply_rotary(q.swapaxes(1, 2), positions=positions, seq_axis=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_asks_only_for_listed_kernels(rng, operation, dtype):
    (wanted := Wanted()).add_operation(ARCHITECTURES, operation, dtype)
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
    assert_covers(wanted, rng, lambda: usual_call(rng, operation, dtype), 60)


#: Calls that only a script warms. Each gets a function that makes arrays, and then three sizes.
KINDS = {
    "channels first": lambda new, b, s, d: fastpe.add_positional(new(b, d, s), channel_axis=1),
    "channels first, positions": lambda new, b, s, d: fastpe.add_positional(
        new(b, d, s), positions=new(s), channel_axis=1
    ),
    "sequence first": lambda new, b, s, d: fastpe.add_positional(new(s, b, d), seq_axis=0),
    "transposed": lambda new, b, s, d: fastpe.add_positional(new(b, d, s).swapaxes(1, 2)),
    "transposed out": lambda new, b, s, d: fastpe.add_positional(
        new(b, s, d), out=new(b, d, s).swapaxes(1, 2)
    ),
    "halves": lambda new, b, s, d: fastpe.concat_positional(new(b, s, 8), d, "whisper"),
    "learned": lambda new, b, s, d: fastpe.add_positional(new(b, s, d), new(s, d)),
    "fourier": lambda new, b, s, d: fastpe.fourier_features(new(b, s, 3), new(d // 2, 3)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_small_call_lists_the_kernels_of_every_size(rng, kind):
    wanted, call = Wanted(), functools.partial(KINDS[kind], lambda *shape: blank(rng, shape, "f2"))
    with watching(functools.partial(wanted.add, ARCHITECTURES), run=False):
        call(1, 2, 8)
    assert_covers(wanted, rng, lambda: call(*sizes(rng, [8, 64, 300, 2048])), 60)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_backward_passes_ask_only_for_listed_kernels(rng, dtype):
    torch, wanted = pytest.importorskip("torch"), Wanted()
    for operation in OPERATIONS:
        wanted.add_operation(ARCHITECTURES, operation, dtype)

    def train():
        kind, shape = getattr(torch, dtype), (rng.choice([1, 3]), 2, rng.choice([1, 160]), 128)
        x = torch.zeros(shape, dtype=kind, requires_grad=True)
        q, k = fastpe.apply_rotary_qk(x, fastpe.nn.PositionalEncoding(dropout=0.1)(x))
        times = torch.zeros(shape[2], requires_grad=True)
        embedded = fastpe.embed(torch.zeros(3, dtype=torch.int64), x[0, 0])
        results = q @ k.mT, fastpe.apply_rotary(x), fastpe.encode(times, 8, dtype=kind), embedded
        sum(each.sum() for each in results).backward()

    assert_covers(wanted, rng, train, 8)


def test_a_forward_pass_with_a_norm_lists_its_backward_kernel(rng):
    torch, wanted = pytest.importorskip("torch"), Wanted()

    def rotate(length, width):
        x = torch.zeros(2, length, 3, width, requires_grad=True)
        return fastpe.apply_rotary(x.transpose(1, 2), norm=fastpe.RMSNorm(), norm_weight=x[0, 0, 0])

    with watching(functools.partial(wanted.add, ARCHITECTURES), run=False):
        rotate(2, 8)
    assert_covers(wanted, rng, lambda: rotate(rng.choice([1, 160]), 128).sum().backward(), 8)


@pytest.fixture
def listed(monkeypatch):
    """Stands in for the compiling, on a machine with no GPU."""
    monkeypatch.setattr(backends, "why_no_cuda", lambda: "there is none")
    monkeypatch.setattr(workers, "compile_all", compile_all := mock.Mock())
    return lambda: compile_all.call_args.args


def dtypes_of(wanted):
    return {form[1].dtype for form in wanted.cpu if form[0] == "cpu.kernel"}


def test_the_flags(listed):
    assert main(["warm"]) == 0
    wanted, levels = listed()
    assert dtypes_of(wanted) == {"float32", "float16", "bfloat16"}
    assert not wanted.cuda and levels == [target.processor()]
    flags = "--op add --op embed --dtype float64 --all-cpus --arch sm_80 --arch sm_120"
    assert main(["warm", *flags.split()]) == 0
    wanted, levels = listed()
    assert dtypes_of(wanted) == {"float64"} and levels == target.levels()
    found = {(variant.ids, architecture) for variant, _, architecture in wanted.cuda}
    assert found == {(None, 80), (None, 120), ("int64", 80), ("int64", 120)}


def test_a_gpu_that_is_present_is_warmed(listed, monkeypatch):
    monkeypatch.setattr(backends, "why_no_cuda", lambda: None)
    monkeypatch.setattr(driver, "describe", lambda _: mock.Mock(architecture=86))
    assert main(["warm", "--op", "add", "--arch", "sm_90"]) == 0
    assert {form[-1] for form in listed()[0].cuda} == {86, 90}


@pytest.mark.parametrize("flag", ["--arch=90", "--arch=sm_70", "--op=sum", "--dtype=int8"])
def test_a_bad_flag(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["warm", flag])
    assert flag.partition("=")[2] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [("", 0, ""), ("sys.exit(7)", 7, ""), ("sys.exit('no')", 1, "no"), ("1 / 0", 1, "ZeroDiv")],
)
def test_a_script_gets_its_arguments_and_keeps_its_status(
    listed, tmp_path, capsys, ending, status, said
):
    (tmp_path / "beside_the_script.py").touch()
    (script := tmp_path / "app.py").write_text(
        "import sys, numpy, fastpe, beside_the_script\n"
        "print(__name__, *sys.argv[1:], fastpe.add_positional(numpy.zeros((1, 2), 'f4')))\n"
        + ending
    )
    assert main(["warm", "--arch", "sm_90", str(script), "--op", "x", "--a", "--", "-h"]) == status
    printed, (wanted, _) = capsys.readouterr(), listed()
    assert printed.out.startswith("__main__ --op x --a -- -h [[0. 1.]]") and said in printed.err
    assert dtypes_of(wanted) == {"float32"} and len(wanted.cuda) == 12


def test_a_missing_script(capsys):
    assert main(["warm", "absent.py"]) == 1
    assert "there is no script absent.py" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTPE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert main(["warm"]) == 1
    assert re.fullmatch(r"fastpe: .* cannot be written .*_CACHE_DIR.*\n", capsys.readouterr().err)


def test_a_write_that_failed_earlier_is_an_error_too(monkeypatch):
    monkeypatch.setattr(store, "_warned", True)
    with pytest.raises(OSError, match="could not be written"):
        store.require_writable()


@pytest.mark.parametrize(
    ("times", "wins"), [([0.8] * 8, True), ([0.97] * 8, False), ([0.5] + [1.0] * 7, False)]
)
def test_tuning_keeps_only_a_clear_and_lasting_gain(times, wins):
    usual, rival, times = policies.PREFETCHED, StorePolicy(1, 0, 1), iter(times)
    found = tuning.fastest(usual, lambda policy: next(times) if policy == rival else 1.0)
    assert found == ((rival, 0.8) if wins else (usual, 1.0))


def fastpe_command(*arguments, **settings):
    script = f"import sys, fastpe._cli; sys.exit(fastpe._cli.main({list(arguments)}))"
    return run_python(script, timeout=1800, **settings)


ADDS = """
    import sys, numpy, fastpe
    for count in (1, 2, 5):
        fastpe.set_num_threads(count)
        for shape in [(1, 2), (2, 16, 512), (1, 4096, 512), (5, 999, 301), (1, 999, 301)]:
            assert fastpe.add_positional(numpy.zeros(shape, "f4")).flat[1] == 1
    fastpe.add_positional(numpy.zeros((9, 1024, 1024), "f4"))
    fastpe.add_positional(numpy.zeros((3, 50, 64), "f4"), dropout=0.1)
    fastpe.add_positional(numpy.zeros(1 + 4096, "u1")[1:].view("f4").reshape(16, 64))
    print("numba" in sys.modules)
"""


def _copy_what_other_tests_compiled(cache):
    """Starts a cache with those of the add's kernels that exist, so that warm makes the rest."""
    (wanted := Wanted()).add_operation((), "add", "float32")
    cache.mkdir()
    with mock.patch.object(store, "fetch", lambda backend, key, _: store._path(backend, key)):
        for path in (cpu.compiler.object_code(*form) for form in wanted.cpu - {("cpu.entry",)}):
            if path.exists():
                shutil.copy(path, cache)


@pytest.fixture(scope="module")
def image():
    """A folder that all may read, with the package and a cache that the Dockerfile's step warmed.

    Only one operation, dtype and processor are warmed, to save time.
    """
    page = (ROOT / "docs" / "deployment.md").read_text("utf-8")
    (step,) = re.findall(r"^RUN fastpe (.*)", page, re.M)
    arguments = [each for each in shlex.split(step) if each != "--all-cpus"]
    with tempfile.TemporaryDirectory() as name:
        umask = os.umask(0o022)
        try:
            (folder := Path(name)).chmod(0o755)
            for package in (ROOT / "fastpe", ROOT / "kernels" / "fastpe_kernels"):
                shutil.copytree(package, folder / package.name)
            _copy_what_other_tests_compiled(folder / "cache")
            settings = {"FASTPE_CACHE_DIR": folder / "cache", "CUDA_VISIBLE_DEVICES": ""}
            fastpe_command(*arguments, "--op", "add", "--dtype", "float32", **settings)
        finally:
            os.umask(umask)
        yield folder


@pytest.mark.slow
def test_a_warmed_call_needs_no_numba_at_any_size(image):
    (cache := image / "cache").chmod(0o555)
    before = sorted(cache.iterdir())
    assert run_python(ADDS, FASTPE_CACHE_DIR=cache) == "False"
    assert sorted(cache.iterdir()) == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sends POSIX signals")
@pytest.mark.parametrize(
    "stop", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.thorough)]
)
def test_the_workers_end_with_the_command(tmp_path, stop):
    command = [sys.executable, "-m", "fastpe", "warm", "--op", "add", "--dtype", "float32"]
    settings = os.environ | {"FASTPE_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, cwd=ROOT)
    process.stdout.readline()
    before = set(tmp_path.glob("*.bin"))
    while set(tmp_path.glob("*.bin")) == before:  # A new file shows that a worker is running.
        time.sleep(0.05)
    process.send_signal(stop)
    # Each worker holds the pipe open, so this returns only once all of them have gone.
    process.communicate(timeout=300)
    assert process.returncode == -stop


@pytest.mark.slow
def test_a_second_user_reads_the_cache_and_cannot_warm_it(image):
    if not hasattr(os, "geteuid") or os.geteuid():
        pytest.skip("only root can become another user")

    def as_nobody(*arguments):
        settings = {"PYTHONPATH": str(image), "FASTPE_CACHE_DIR": str(image / "cache")}
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": image, "env": settings}
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **user)

    readable = False
    with contextlib.suppress(PermissionError):
        readable = as_nobody("-c", "import numpy, llvmlite").returncode == 0
    if not readable:
        pytest.skip("another user cannot read this interpreter")
    done = as_nobody("-c", textwrap.dedent(ADDS))
    assert (done.stdout, done.stderr) == ("False\n", "")
    assert ": read-only, " in as_nobody("-m", "fastpe", "info").stdout
    refused = as_nobody("-m", "fastpe", "warm")
    assert refused.returncode == 1 and "cannot be written" in refused.stderr


@pytest.mark.thorough
def test_tuning_stores_a_policy_for_each_kind_of_memory(image, tmp_path):
    shutil.copytree(image / "cache", tmp_path, dirs_exist_ok=True)
    tmp_path.chmod(0o755)
    flags = "--tune", "--op", "add", "--dtype", "float32"
    printed = fastpe_command("warm", *flags, FASTPE_CACHE_DIR=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert re.findall(r"into (\w+) memory: .*default", printed) == ["existing", "new"]
    assert len(os.listdir(tmp_path)) == len(os.listdir(image / "cache")) + 2
    assert run_python(ADDS, FASTPE_CACHE_DIR=tmp_path) == "False"


@pytest.fixture
def one_add(tmp_path):
    script = "import numpy, fastpe; print(fastpe.add_positional(numpy.zeros((9, 16), 'f4'))[0, 1])"
    (tmp_path / "app.py").write_text(script)
    return tmp_path / "app.py"


@pytest.mark.thorough
def test_all_cpus_serves_an_older_processor(one_add, tmp_path):
    fastpe_command("warm", "--all-cpus", str(one_add), FASTPE_CACHE_DIR=tmp_path)
    script = one_add.read_text() + "; import sys; print('numba' in sys.modules)"
    printed = run_python(script, FASTPE_CACHE_DIR=tmp_path, NUMBA_CPU_NAME="generic")
    assert printed.split() == ["1.0", "False"]


@pytest.mark.thorough
@pytest.mark.ptx
def test_arch_serves_a_gpu_with_any_driver(one_add, tmp_path):
    fastpe_command("warm", "--arch", "sm_90", str(one_add), FASTPE_CACHE_DIR=tmp_path)
    script = """
        import sys, numpy, fastpe
        from tests.support.emulator import emulated
        for version in (12000, 13000):
            with emulated(version=version) as gpu:
                for shape in [(1, 16), (5, 64, 512), (1, 64, 2048), (3, 7, 6)]:
                    x = gpu.cupy.asarray(numpy.zeros(shape, "f4"))
                    assert fastpe.add_positional(x).get().flat[1] == 1
        print("numba" in sys.modules)
    """
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path) == "False"
