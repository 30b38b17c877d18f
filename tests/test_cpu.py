"""The CPU backend's threads, stores and memory."""

import concurrent.futures
import gc
import itertools
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import fastpe
from fastpe_kernels import memo
from fastpe_kernels.cpu import (
    compiler,
    launch,
    memory,
    policies,
    quota,
    schedule,
    target,
    threads,
)
from fastpe_kernels.cpu.job import LoopConfig
from fastpe_kernels.cpu.policies import StorePolicy
from fastpe_kernels.plan import ADD, Variant
from fastpe_kernels.replay.tape import value_of

from .support.cases import NAMES, assert_same_bits, cases
from .support.marks import (
    thorough_at_odd_widths_in_float16_and_float64,
    thorough_beyond_the_core,
    thorough_for,
    thorough_when,
)
from .support.places import NumPy
from .support.processes import run_python

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, affinity or /proc")
UNSET = {"FASTPE_NUM_THREADS": None, "OMP_NUM_THREADS": None}
LARGE = "numpy.zeros((4, 1024, 1024), 'f4')"


@pytest.fixture
def eager(monkeypatch):
    """Small arrays get the threads and the streaming stores of large ones."""

    def enable(on_openmp, streams=True, row_by_row=False):
        for name in ("SMALL_BYTES", "OPENMP_BYTES", "POOL_BYTES", "CHUNK_BYTES"):
            monkeypatch.setattr(launch, name, 512)
        monkeypatch.setattr(schedule, "TILE_BYTES", 512)
        monkeypatch.setattr(
            policies, "beyond_cache", lambda _: StorePolicy(streams, 512, row_by_row)
        )
        monkeypatch.setattr(memory, "cache_bytes", lambda: 0)
        usable = on_openmp and threads.openmp()
        monkeypatch.setattr(threads, "available", lambda tensors: (3, 3 if usable else 0))
        memo.forget()

    yield enable
    memo.forget()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("on_openmp", [False, True])
@thorough_beyond_the_core
@thorough_for("encode", "rotate-pairs")
def test_threads_and_streaming_stores_change_no_bit(eager, name, on_openmp):
    case = cases("float32", batch=11)[name]
    expected = case.run(NumPy())
    eager(on_openmp, row_by_row=on_openmp)
    assert_same_bits(case.run(NumPy(), out=np.full_like(expected, np.nan)), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("width", [40, 37])
@thorough_at_odd_widths_in_float16_and_float64
@thorough_for("float16", "float64")
def test_streaming_other_dtypes_and_rows_that_cannot_stream(eager, dtype, width):
    case = cases(dtype, width)["add"]
    expected = case.run(NumPy())
    eager(False)
    for skew in (0, 1):
        out = np.empty(expected.size + 1, dtype)[skew:][: expected.size].reshape(expected.shape)
        assert_same_bits(fastpe.add_positional(*case.args, **case.kwargs, out=out), expected)


@pytest.mark.skipif(not target.is_x86(), reason="reads x86 assembly")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("level", "register"),
    [(2, "ymm"), (4, "zmm")],
)
@thorough_when(lambda given: (given["dtype"], given["level"]) in (("float16", 4), ("bfloat16", 2)))
@thorough_for("float32")
def test_the_machine_code_streams_whole_vectors(monkeypatch, dtype, level, register):
    """LLVM is free to drop the hint, and no result would show it."""
    monkeypatch.setattr(target, "foreign", target.levels()[level])
    config = LoopConfig(1, shares=False, paired=True, by_policy=True)
    module = compiler.optimised_module("cpu.kernel", Variant(ADD, "integer", dtype), config)
    assert re.search(rf"vmovnt\w+\s+%{register}", target.target_machine().emit_assembly(module))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fastpe.add_positional(x, channel_axis=1),
        lambda x: fastpe.concat_positional(x, 64),
        lambda x: fastpe.apply_rotary(x, fastpe.Rotary(dim=64)),
    ],
    ids=["channels-first", "concat", "rotate-part"],
)
def test_prefetching_the_result_changes_no_bit(monkeypatch, call):
    x = np.random.default_rng(0).random((5, 100, 256), "f4")
    with monkeypatch.context() as patch:  # Other tests have compiled the kernels of small jobs.
        patch.setattr(launch, "SMALL_BYTES", 1 << 30)
        expected = call(x)
    monkeypatch.setattr(memory, "cache_bytes", lambda: 0)
    with policies.trying(StorePolicy(prefetch_bytes=512, out_prefetch_bytes=512)):
        assert_same_bits(call(x), expected)


@pytest.mark.parametrize("batch", [1, 2, 3, 4, 5, 6, 7, 9, 13, 300])
@pytest.mark.parametrize("length", [31, 97, 130, 161])
@pytest.mark.parametrize("seq_axis", [0, 1])
@pytest.mark.parametrize("cache", [0, 1 << 30])
def test_unrolled_rows_have_the_bits_of_each_alone(
    eager, monkeypatch, batch, length, seq_axis, cache
):
    rng = np.random.default_rng(0)
    weight, ids = rng.random((50, 56), "f4"), rng.integers(50, size=(batch, length))
    alone = np.stack([fastpe.embed(ids[:, [k]], weight, offset=k - 9) for k in range(length)], 1)
    eager(False, streams=False)
    monkeypatch.setattr(memory, "cache_bytes", lambda: cache)
    ids, alone = (np.moveaxis(each, 1, seq_axis).copy() for each in (ids, alone[:, :, 0]))
    assert_same_bits(fastpe.embed(ids, weight, offset=-9, seq_axis=seq_axis), alone)


@pytest.mark.parametrize(
    ("dtype", "streams"),
    [("float32", True), pytest.param("bfloat16", False, marks=pytest.mark.thorough)],
)
@pytest.mark.parametrize(("heads", "width"), [(3, 64), (5, 64), (14, 54), (300, 16)])
def test_a_tokens_rows_taken_in_order_have_the_same_bits(
    eager, monkeypatch, dtype, streams, heads, width
):
    x = torch.rand(2, 37, heads, width).to(getattr(torch, dtype))
    cos, sin = torch.rand(2, 2, 37, width // 2)
    times = torch.rand(37) * 100

    def results():
        return [
            fastpe.add_positional(x, seq_axis=1),
            fastpe.add_positional(x[..., 1:], seq_axis=1),
            fastpe.apply_rotary(x, offset=-9, seq_axis=1),
            fastpe.apply_rotary(x, positions=times, seq_axis=1),
            fastpe.apply_rotary(x, fastpe.Rotary(dim=width), cos=cos, sin=sin, seq_axis=1),
            fastpe.apply_rotary(x, seq_axis=1, norm=fastpe.RMSNorm()),
        ]

    eager(False, streams)
    expected = results()
    monkeypatch.setattr(schedule, "IN_ORDER_BYTES", 512)
    memo.forget()
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(23, 32, 75), (9, 6, 75), (6, 32, 11), (4, 16, 4099)])
@pytest.mark.parametrize("row_by_row", [False, True])
def test_channels_first_unrolled_rows(eager, monkeypatch, dtype, shape, row_by_row):
    """Whole groups and a remainder, rows that align unlike, runs below a vector, and long ones."""
    x = np.random.default_rng(0).uniform(-1, 1, shape).astype(dtype)
    expected = fastpe.add_positional(x.swapaxes(1, 2).copy()).swapaxes(1, 2)
    monkeypatch.setattr(schedule, "TILED_BYTES", 0)
    eager(False, row_by_row=row_by_row)
    cropped = np.pad(x, [(0, 0), (0, 0), (1, 2)])[..., 1:-2]
    for source, out in ((x[:1], None), (x, None), (cropped, x.copy()), (x, x)):
        got = fastpe.add_positional(np.broadcast_to(source, shape), channel_axis=1, out=out)
        assert_same_bits(got, np.broadcast_to(expected[: len(source)], shape))


@pytest.mark.parametrize("batch", [2, 3, 5, 6, 7, 10])
@pytest.mark.parametrize("cache", [0, 1 << 30])
def test_rows_left_over_are_added_once_in_place(eager, monkeypatch, batch, cache):
    x = np.random.default_rng(0).random((batch + 2, 70, 300), "f4")
    expected = np.stack([x[0], *(fastpe.add_positional(row) for row in x[1:-1]), x[-1]])
    eager(False)
    monkeypatch.setattr(memory, "cache_bytes", lambda: cache)
    fastpe.add_positional(x[1:-1], out=x[1:-1])
    assert_same_bits(x, expected)


@pytest.mark.parametrize("batch", range(1, 20))
@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.parametrize(("length", "excess"), [(720, 1), (240, 1.25)])
def test_threads_get_even_shares_of_any_batch(monkeypatch, batch, count, length, excess):
    """Short sequences go to threads as whole rows, which is faster though less even."""
    walks, schedule_of = [], schedule.schedule
    monkeypatch.setattr(
        schedule,
        "schedule",
        lambda *given: walks.append(schedule_of(*given[:3], count)) or schedule_of(*given),
    )
    memo.forget()
    fastpe.add_positional(np.zeros((batch, length, 300), "f4"))
    items, tile, tiles, group = (value_of(each) for each in walks[0][1:5])
    rows = [
        min(tile, length - k % tiles * tile) * min(group, batch - k // tiles * group)
        for k in range(items)
    ]
    shares = {sum(rows[items * k // count : items * (k + 1) // count]) for k in range(count)}
    assert max(shares) <= excess * batch * length / count


def test_five_kernels_serve_every_size_batch_and_store_policy(monkeypatch):
    asked, address = set(), compiler.address
    monkeypatch.setattr(compiler, "address", lambda *key: asked.add(key) or address(*key))
    monkeypatch.setattr(memory, "cache_bytes", lambda: 4 << 20)
    memo.forget()
    for batch, length in itertools.product((1, 2, 3, 5, 8), (1, 16, 700, 4100)):
        x = np.zeros((batch, length, 512), "f4")
        for out in (None, x, np.empty(x.size + 4, "f4")[4:].reshape(x.shape)):
            fastpe.add_positional(x, out=out)
    memo.forget()
    assert len([key for key in asked if key[0] == "cpu.kernel"]) == 5


@pytest.mark.skipif(target.vector_bytes() < 32, reason="needs vectors of over 16 bytes")
@pytest.mark.parametrize(("width", "streams"), [(512, True), (500, False), (501, False)])
def test_a_result_that_cannot_be_streamed_widely_is_prefetched(monkeypatch, width, streams):
    chosen, choose = [], launch._store_policy
    monkeypatch.setattr(launch, "_store_policy", lambda *a: chosen.append(choose(*a)) or chosen[0])
    monkeypatch.setattr(policies, "beyond_cache", lambda _: policies._STREAMED_IF_ALIGNED)
    monkeypatch.setattr(memory, "cache_bytes", lambda: 0)
    memo.forget()
    x = torch.zeros(2, 64, width)
    fastpe.add_positional(x, out=torch.empty_like(x))
    memo.forget()
    assert (bool(chosen[0].streams), bool(chosen[0].out_prefetch_bytes)) == (streams, not streams)


@pytest.mark.skipif(not target.is_x86(), reason="names x86 processors")
def test_the_policy_comes_from_the_family_unless_one_was_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTPE_CACHE_DIR", str(tmp_path))

    def policy(name):
        monkeypatch.setattr(target, "host", lambda: target.Processor(name, ""))
        return policies._tuned.__wrapped__(True)

    assert policy("znver5") == policy("znver9") == StorePolicy(1, 512)
    assert not policy("cascadelake").streams
    assert not list(tmp_path.iterdir())
    policies.keep(True, StorePolicy(1, 64))
    assert policy("cascadelake") == StorePolicy(1, 64) != policy("znver4")


@pytest.mark.skipif(not target.is_x86(), reason="names x86 processors")
@pytest.mark.parametrize(
    ("lacking", "level"), [("", 4), ("avx512bf16", 3), ("avx512vl", 2), ("fma", 1), ("popcnt", 0)]
)
def test_code_is_compiled_for_the_highest_level_that_is_complete(monkeypatch, lacking, level):
    features = target.levels()[-1].features.replace(f"+{lacking},", f"-{lacking},")
    features = features.removesuffix(f",+{lacking}") + ",+gfni"
    monkeypatch.setattr(target, "host", lambda: target.Processor("any", features))
    assert target.processor() == target.levels()[level]


def test_code_depends_on_the_level_alone_as_the_key_of_the_disk_cache_does(monkeypatch):
    variant, config = Variant(ADD, "integer", "float32"), LoopConfig(1, shares=True, paired=True)

    def code(name):
        with monkeypatch.context() as patch:
            patch.setattr(target.llvm, "get_host_cpu_name", lambda: name)
            target.host.cache_clear()
            module = compiler.optimised_module("cpu.kernel", variant, config)
        target.host.cache_clear()
        return target.target_machine().emit_object(module)

    assert code("znver3") == code("icelake-server")


@pytest.mark.parametrize("shape", [(2, 5, 64), (4, 512, 1024)])
def test_many_python_threads_at_once(shape):
    x = torch.rand(shape)

    def call(offset):
        return np.asarray(fastpe.add_positional(x if offset % 2 else x.numpy(), offset=offset))[
            -1, -1
        ].copy()

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(list(pool.map(call, range(48))), [call(k) for k in range(48)])


@linux
@pytest.mark.parametrize(
    ("settings", "prelude", "expected"),
    [
        ({"FASTPE_NUM_THREADS": 3, "OMP_NUM_THREADS": 1}, "", 3),
        ({"OMP_NUM_THREADS": "1,4"}, "", 1),
        (
            {"FASTPE_NUM_THREADS": "many"},
            "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
            1,
        ),
        ({"FASTPE_NUM_THREADS": 1}, "fastpe.set_num_threads(2)", 2),
    ],
)
def test_the_number_of_threads(settings, prelude, expected):
    script = f"""
        import os, time, numpy, fastpe
        {prelude}
        others = len(os.listdir("/proc/self/task")) - 1  # those of NumPy's BLAS
        before = dict(os.environ), os.sched_getaffinity(0)
        fastpe.add_positional({LARGE})
        assert before == (dict(os.environ), os.sched_getaffinity(0))
        running = lambda: len(os.listdir("/proc/self/task")) - others
        while running() > {expected}:  # The thread that loaded the kernel may not have ended yet.
            time.sleep(0.01)
        print(fastpe.get_num_threads(), running())
    """
    limit, running = map(int, run_python(script, **UNSET | settings).split())
    assert limit == expected and min(expected, 2) <= running <= expected


def test_tensors_follow_torchs_count_and_leave_it_alone(monkeypatch):
    before = torch.get_num_threads()
    seen, available = [], threads.available
    monkeypatch.setattr(threads, "available", lambda t: seen.append(available(t)) or seen[-1])
    memo.forget()
    try:
        torch.set_num_threads(1)
        fastpe.add_positional(torch.zeros(4, 512, 1024))
        assert [limit for limit, _ in seen] == [1]
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)
        memo.forget()


@linux
@pytest.mark.parametrize("early", ["import fastpe; fastpe.add_positional(x)", ""])
@thorough_for("")
def test_fork_and_dataloader_workers_after_openmp_has_run(early):
    script = f"""
        import os, signal, numpy, torch
        x = torch.from_numpy({LARGE})
        x + 1
        {early}
        def work(_):
            signal.alarm(120)
            import fastpe
            return sum(float(fastpe.add_positional(each)[3, 0, 1]) for each in (x, x.numpy()))
        if os.fork() == 0:
            os._exit(int(work(0)))
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=2, collate_fn=work, multiprocessing_context="fork"
        )
        print(os.waitstatus_to_exitcode(os.wait()[1]), list(loader))
    """
    assert run_python(script, **UNSET) == "2 [2.0, 2.0]"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        (
            "5:memory:/x\n4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_a_containers_quota(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert quota.processors(tmp_path) == expected


def test_the_quota_caps_the_threads(monkeypatch):
    monkeypatch.delenv("FASTPE_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "_quota", lambda: 1)
    assert threads.limits() == (1, 1)


@linux
def test_a_preloaded_openmp_runtime_is_the_one_used(tmp_path):
    (source := tmp_path / "runtime.c").write_text(
        "int calls; void GOMP_parallel(void (*f)(void *), void *data) { calls++; f(data); }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "runtime.so", source], check=True)
    script = f"""
        import ctypes, numpy, torch, fastpe
        torch.set_num_threads(2)
        calls = ctypes.c_int.in_dll(ctypes.CDLL(None), "calls")
        before = calls.value
        got = fastpe.add_positional(torch.from_numpy({LARGE}))
        print(calls.value - before, got.numpy()[:, 0, 1].sum())
    """
    assert run_python(script, LD_PRELOAD=tmp_path / "runtime.so", FASTPE_NUM_THREADS=2) == "1 4.0"


def test_a_call_while_the_interpreter_exits():
    script = f"""
        import atexit, numpy, fastpe
        atexit.register(lambda: print(fastpe.add_positional({LARGE})[3, 0, 1]))
    """
    assert run_python(script, FASTPE_NUM_THREADS=2) == "1.0"


@pytest.mark.parametrize("processor", [None, "generic"])
def test_every_16_bit_value_with_and_without_hardware_conversion(processor):
    script = """
        import ml_dtypes, numpy, fastpe
        for dtype in (numpy.float16, ml_dtypes.bfloat16):
            x = numpy.arange(2**16, dtype="u2").view(dtype).reshape(-1, 64)
            for scale in (1, 1.5, 0.37, 2**-9, 777):
                got = fastpe.add_positional(x, fastpe.Sinusoidal(amplitude=0), scale=scale)
                expected = (x.astype("f4") * numpy.float32(scale)).astype(dtype)
                numpy.testing.assert_array_equal(got.astype("f4"), expected.astype("f4"))
        print(abs(fastpe.encode(99, 40) - fastpe.reference.encode(99, 40)).max() < 3e-7)
    """
    assert run_python(script, NUMBA_CPU_NAME=processor) == "True"


@linux
def test_memory_beyond_the_result_does_not_grow_with_the_length():
    script = """
        import re, numpy, fastpe
        def peak():
            return int(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0])
        x = numpy.ones((1, 200_000, 512), "f4")
        fastpe.add_positional(x[:, :20_000], out=x[:, :20_000])
        fastpe.encode(20_000, 512, out=x[0, :20_000])
        open("/proc/self/clear_refs", "w").write("5")
        before = peak()
        fastpe.add_positional(x, out=x)
        fastpe.encode(200_000, 512, out=x[0])
        print(peak() - before)
    """
    run_python(script)  # so that the run that counts compiles nothing
    assert int(run_python(script)) < 1024  # KiB; a table would be 400,000


def test_host_caches_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(memo, "BUDGET", 2 << 20)
    x = np.zeros((1, 1024), "f4")
    fastpe.add_positional(x)
    tracemalloc.start()
    for base in range(2, 60):  # a quarter of a MiB each
        fastpe.add_positional(x, fastpe.Sinusoidal(base))
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2.5 * 2**20


@pytest.mark.parametrize("openmp", [True, False])
@thorough_for(True)
def test_every_thread_flushes_subnormals_as_the_caller_does(openmp):
    script = f"""
        import torch, fastpe
        torch.set_num_threads({2 if openmp else 1})
        fastpe.set_num_threads(2)
        x = torch.full((8, 1024, 512), 1e-40).numpy()
        for flushes in (False, True, False):
            assert torch.set_flush_denormal(flushes)
            got = fastpe.add_positional(x, fastpe.Sinusoidal(amplitude=0))
            print(*set(got.view("i4").ravel()[::97]))
    """
    bits = str(np.float32(1e-40).view("i4"))
    assert run_python(script).split() == [bits, "0", bits]


@pytest.mark.parametrize("layout", ["interleaved", "halves"])
def test_kept_anchors_change_no_bit(layout):
    """The positions lie among the kept anchors, about their end, and far on either side."""
    x = np.random.default_rng(0).random((3, 400, 256), np.float32)
    starts = [-(2**39), -200, 0, 9000, 13_000, 15_000, 26_000, 30_500, 2**31 - 200, 2**39]
    order = np.random.default_rng(1).permutation(len(starts) * 400)
    positions = np.add.outer(starts, np.arange(400)).ravel()[order]
    encoding = fastpe.Sinusoidal(layout=layout)
    counted = np.concatenate([fastpe.add_positional(x, encoding, offset=n) for n in starts], 1)
    for _ in range(2):  # The first call fills the anchors, and the second finds them.
        got = fastpe.add_positional(x[:, order % 400], encoding, positions=positions)
        assert_same_bits(got, counted[:, order])


def test_kept_anchors_serve_any_amplitude():
    x, positions = np.random.rand(2, 4, 40, 64).astype("f4"), np.arange(40)
    for amplitude in (0.7, 1.3, 1):
        rotary = fastpe.Rotary(amplitude=amplitude)
        got = fastpe.apply_rotary(x, rotary, positions=positions)
        assert_same_bits(got, fastpe.apply_rotary(x, rotary))


def test_a_policy_that_streams_row_by_row_never_streams_several_rows(monkeypatch):
    chosen, real = [], launch._store_policy
    monkeypatch.setattr(launch, "_store_policy", lambda *a: chosen.append(real(*a)) or chosen[-1])
    monkeypatch.setattr(memory, "stays_in_cache", lambda size: False)
    x = torch.zeros(4, 64, 512)
    with policies.trying(StorePolicy(streams=1, prefetch_bytes=512, row_by_row=1)):
        fastpe.add_positional(x)
        fastpe.add_positional(x, positions=torch.arange(64))
        fastpe.add_positional(x.bfloat16())
    assert [(bool(p.streams), p.row_by_row) for p in chosen] == [(True, 1), (False, 0), (False, 0)]
