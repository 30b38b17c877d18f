"""Timing a contest: the contenders take turns, and each is first checked against the oracle."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .cases import prepare
from .cases.case import Case, installed, values
from .settings import Setting

#: Peers with float32 angles reach 2e-2 at the far positions measured; a wrong formula reaches 1.
_MAX_ERROR = 0.1
_SAMPLE_SECONDS = 0.01
_TRIAL_ROUNDS = 6
#: onnxruntime's threads and torch's each spin for less than this after their last work.
_REST_SECONDS = 0.06
#: torch reads it once, as it starts.
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
_GRAPH_BYTES = 1 << 26  # a GPU finishes less than this sooner than Python can launch it

Thunk = Callable[[], object]
Clock = Callable[[int], float]  # seconds per call, over that many


def _host_clock(call: Thunk, before: Thunk | None, synchronize: Thunk) -> Clock:
    def clock(count: int) -> float:
        synchronize()
        spent, start = 0.0, time.perf_counter()
        if before is None:
            for _ in range(count):
                call()
            return (time.perf_counter() - start) / count
        for _ in range(count):
            before()
            start = time.perf_counter()
            call()
            spent += time.perf_counter() - start
        return spent / count

    return clock


def _event_clock(call: Thunk, per_call: int = 1) -> Clock:
    torch = sys.modules.get("torch")

    def clock(count: int) -> float:
        cuda = torch.cuda if torch else sys.modules["cupy"].cuda
        start, end = (cuda.Event(enable_timing=True) if torch else cuda.Event() for _ in range(2))
        call()  # so that the GPU is busy when the clock starts
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
        elapsed = start.elapsed_time(end) if torch else cuda.get_elapsed_time(start, end)
        return float(elapsed) / 1e3 / count / per_call

    return clock


def _graph_clock(calls: Sequence[Thunk]) -> Clock:
    torch = sys.modules["torch"]
    graph = torch.cuda.CUDAGraph()
    for call in calls:
        call()
    with torch.cuda.graph(graph):
        kept = [call() for call in calls]
    return _event_clock(lambda: (kept, graph.replay()), len(calls))


def _clocks(setting: Setting, case: Case, names: list[str]) -> tuple[str, dict[str, Clock]]:
    calls = case.contenders
    if setting.device == "cpu" or case.method == "host":
        synchronize = (
            sys.modules["torch"].cuda.synchronize if setting.device == "cuda" else lambda: None
        )
        return "host", {name: _host_clock(calls[name], case.before, synchronize) for name in names}
    if case.bytes_moved >= 2 * _GRAPH_BYTES or "fastpe" not in calls or case.method == "events":
        return "events", {name: _event_clock(calls[name]) for name in names}
    from fastpe_kernels.cuda import driver

    # Enough sets of buffers that each has left the L2 cache before its next turn.
    count = min(
        256, -(-3 * driver.describe(driver.current_device()).cache_bytes // case.bytes_moved)
    )
    sets = [prepare(setting).contenders for _ in range(count)]
    return "graph", {name: _graph_clock([each[name] for each in sets]) for name in names}


def _peak_bytes(call: Thunk) -> int | None:
    """The growth of the resident set during one call, on Linux."""

    def status(name: str) -> int:
        return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # else the call reuses freed memory, and shows none
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        call()
        return max(status("VmHWM") - before, 0)
    return None


def error_of(name: str, case: Case) -> float | None:
    """Absolute, or relative to the largest value where that is above 1."""
    case.restart()
    result = case.contenders[name]()
    if name in case.unchecked:
        return None
    error = float(
        abs(values(result[case.checked]) - case.exact).max() / max(1, abs(case.exact).max())
    )
    if not error < _MAX_ERROR:
        raise ArithmeticError(f"{name} is {error:.2g} from the oracle, so its time means nothing")
    return error


def _calls_per_sample(clocks: dict[str, Clock], max_calls: int) -> dict[str, int]:
    """By each one's best time, over rounds that do not count.

    Whoever allocates first pays for the heap's growth, for several calls. Judged by those, it would
    get turns of one call, and so be timed on cold caches beside rivals on warm ones.
    """
    counts, best = dict.fromkeys(clocks, 1), dict.fromkeys(clocks, math.inf)
    for _ in range(_TRIAL_ROUNDS):
        for name, clock in clocks.items():
            best[name] = min(best[name], clock(min(counts[name], 50)))
            counts[name] = max(1, min(max_calls, int(_SAMPLE_SECONDS / best[name])))
    return counts


def _with_huge_pages(*arguments: object) -> dict[str, Any]:
    """`measure`, in a new process."""
    script = (
        f"import pickle, sys; from {__name__} import measure; path = sys.argv[1]; "
        "result = pickle.dumps(measure(*pickle.load(sys.stdin.buffer))); "
        "open(path, 'wb').write(result)"
    )
    with tempfile.TemporaryDirectory() as folder:
        path, environment = Path(folder, "result"), os.environ | {_HUGE_PAGES: "1"}
        command = [sys.executable, "-c", script, str(path)]
        done = subprocess.run(
            command, input=pickle.dumps(arguments), env=environment, capture_output=True
        )
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ChildProcessError(f"the run with huge pages failed: {reason}")
        result: dict[str, Any] = pickle.loads(path.read_bytes())
    return result


def measure(
    setting: Setting,
    rounds: int = 15,
    only: Sequence[str] = (),
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """One entry of the JSON report. `only` names the peers to keep."""
    if setting.huge_pages and os.environ.get(_HUGE_PAGES) != "1":
        progress("making a process with huge pages")
        return _with_huge_pages(setting, rounds, only)
    if installed("torch") and "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()  # else it stops compiling after eight shapes
    progress("making the inputs")
    case, errors, skipped = prepare(setting), {}, {}
    for name in case.contenders:
        if only and name not in only and not name.startswith("fastpe"):
            continue
        progress(f"checking {name}")
        try:
            errors[name] = error_of(name, case)
        except Exception as error:  # such as torch.compile with no C++ compiler
            if name.startswith("fastpe"):
                raise
            skipped[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    method, clocks = _clocks(setting, case, list(errors))
    counts = _calls_per_sample(clocks, case.max_calls)
    times: dict[str, list[float]] = {name: [] for name in clocks}
    gc.collect()
    previous = "onnxruntime" if "onnxruntime" in clocks else ""
    for number in range(rounds):
        progress(f"round {number + 1} of {rounds}")
        for name in list(clocks)[
            :: 1 if number % 2 else -1
        ]:  # no one always follows the same rival
            if "onnxruntime" in (previous, name):
                time.sleep(_REST_SECONDS)
                clocks[name](counts[name])  # to wake its own
            times[name].append(clocks[name](counts[name]))
            previous = name

    contenders, ours = {}, next(iter(times))
    for name, samples in times.items():
        ours = name if name.startswith("fastpe") else ours
        low, _, high = statistics.quantiles(samples * (1 + (rounds == 1)), method="inclusive")
        large = setting.device == "cpu" and case.bytes_moved >= 1 << 25
        contenders[name] = {
            "seconds": statistics.median(samples),
            "quartiles": [low, high],
            "speedup": statistics.median(samples) / statistics.median(times[ours]),
            "error": errors[name],
            "peak_bytes": _peak_bytes(case.contenders[name]) if large else None,
        }
    described = setting._asdict() | {"label": setting.label, "targets": dict(setting.targets)}
    how = {"method": method, "rounds": rounds, "bytes": case.bytes_moved}
    return described | how | {"contenders": contenders, "skipped": skipped}


def startup(rounds: int = 5) -> dict[str, float]:
    """Seconds from a new process to its first result, beside those to import Numba."""
    first = "import numpy, fastpe; fastpe.add_positional(numpy.zeros((1, 512, 512), 'float32'))"
    times: dict[str, list[float]] = {"import numba": [], "cold": [], "warm": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name, samples in times.items():
                command = [sys.executable, "-c", name if name == "import numba" else first]
                start = time.perf_counter()
                subprocess.run(command, env=os.environ | {"FASTPE_CACHE_DIR": cache}, check=True)
                samples.append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}
