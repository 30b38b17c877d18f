"""Timing a benchmark case fairly, on a machine whose speed drifts.

If each contender were timed in one go, a change in the clock rate or the load would favour one of
them. So the time is split into rounds. Each round takes a sample of about 10 ms from every
contender, in alternating order, and the medians are compared. Before that, each contender's result
is checked against the reference, because the time of a wrong answer means nothing.

    result = measure(Setting("add", (8, 512, 512)), only=["torch"])
    result["contenders"]["torch"]["speedup"]  # This is torch's median time divided by fastpe's.
"""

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

from . import catalog
from .catalog import prepare
from .contest import Contest, Setting, installed, pytorch, values

#: A result with a larger error than this is wrong. Peers with float32 angles are off by 2e-2 at the
#: farthest positions measured, and a wrong formula by about 1.
_MAX_ERROR = 0.1
_SAMPLE_SECONDS = 0.01
_TRIAL_ROUNDS = 6
#: The pause before and after a sample of onnxruntime. Its threads and torch's spin for less than
#: this after their last work, and would slow each other down meanwhile.
_REST_SECONDS = 0.06
#: This variable makes torch ask for huge pages. It is read only once, so it needs a new process.
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
# A GPU processes fewer bytes than this faster than Python can launch the work, so such cases are
# timed in a CUDA graph.
_GRAPH_BYTES = 1 << 26
#: The shapes of the float32 adds whose first calls are timed, in this order and in one process.
#: They run from one token to 100 MiB.
FIRST_CALLS = [
    (1, 1, 512),
    (2, 16, 512),
    (3, 50, 300),
    (1, 4096, 512),
    (7, 777, 500),
    (64, 512, 512),
    (1, 32768, 512),
    (13, 2016, 1000),
]

Thunk = Callable[[], object]
# A clock makes the given number of calls, and returns the seconds per call.
Clock = Callable[[int], float]


def _host_clock(call: Thunk, before: Thunk | None, synchronize: Thunk) -> Clock:
    """Returns a clock that measures wall time. `before` runs, untimed, before each call."""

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
    """Returns a clock that uses CUDA events. Each `call` counts as `per_call` calls."""
    torch = sys.modules.get("torch")

    def clock(count: int) -> float:
        cuda = torch.cuda if torch else sys.modules["cupy"].cuda
        start, end = (cuda.Event(enable_timing=True) if torch else cuda.Event() for _ in range(2))
        # This untimed call keeps the GPU busy, so that no launch latency is measured.
        call()
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
        elapsed = start.elapsed_time(end) if torch else cuda.get_elapsed_time(start, end)
        return float(elapsed) / 1e3 / count / per_call

    return clock


def _graph_clock(calls: Sequence[Thunk]) -> Clock:
    """Returns a clock that replays the calls as one CUDA graph, which leaves out Python's time."""
    torch = sys.modules["torch"]
    graph = torch.cuda.CUDAGraph()
    for call in calls:
        call()
    with torch.cuda.graph(graph):
        kept = [call() for call in calls]
    return _event_clock(lambda: (kept, graph.replay()), len(calls))


def _clocks(setting: Setting, case: Contest, names: list[str]) -> tuple[str, dict[str, Clock]]:
    """Returns the name of the timing method that suits the case, and each contender's clock."""
    calls = case.contenders
    if setting.device == "cpu" or case.method == "host":
        synchronize = (
            sys.modules["torch"].cuda.synchronize if setting.device == "cuda" else lambda: None
        )
        return "host", {name: _host_clock(calls[name], case.before, synchronize) for name in names}
    if case.bytes_moved >= 2 * _GRAPH_BYTES or "fastpe" not in calls or case.method == "events":
        return "events", {name: _event_clock(calls[name]) for name in names}
    from fastpe_kernels.cuda import driver

    # Use enough sets of buffers that each has left the L2 cache before it is used again.
    count = min(
        256, -(-3 * driver.describe(driver.current_device()).cache_bytes // case.bytes_moved)
    )
    sets = [prepare(setting).contenders for _ in range(count)]
    return "graph", {name: _graph_clock([each[name] for each in sets]) for name in names}


def _peak_bytes(call: Thunk) -> int | None:
    """Returns how much the resident set grows during one call, or None where Linux cannot tell."""

    def status(name: str) -> int:
        return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    with contextlib.suppress(OSError, AttributeError, TypeError):
        # Return freed memory to the system first, or the call would reuse it and show no growth.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        call()
        return max(status("VmHWM") - before, 0)
    return None


def error_of(name: str, case: Contest) -> float | None:
    """Returns a contender's largest error, or None if its result is not meant to be checked.

    The error is absolute, or relative to the largest exact value if that is above 1. A wrong result
    raises `ArithmeticError`.
    """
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
    """Returns how many calls of each contender fill one sample, by its best time in trial rounds.

    One trial would not do. The first contender to allocate pays for the heap's growth for several
    calls. Judged by those, it would get samples of one call, and so be timed on cold caches while
    its rivals run on warm ones.
    """
    counts, best = dict.fromkeys(clocks, 1), dict.fromkeys(clocks, math.inf)
    for _ in range(_TRIAL_ROUNDS):
        for name, clock in clocks.items():
            best[name] = min(best[name], clock(min(counts[name], 50)))
            counts[name] = max(1, min(max_calls, int(_SAMPLE_SECONDS / best[name])))
    return counts


def _with_huge_pages(*arguments: object) -> dict[str, Any]:
    """Runs `measure(*arguments)` in a new process, in which torch asks for huge pages."""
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
    """Times one case, and returns its entry in the JSON report.

    If `only` names any peers, the others are left out. If it also names "fastpe", so are our
    contenders in other array libraries. A peer that fails is listed as skipped.
    """
    if setting.huge_pages and os.environ.get(_HUGE_PAGES) != "1":
        progress("making a process with huge pages")
        return _with_huge_pages(setting, rounds, only)
    if installed("torch") and "torch._dynamo" in sys.modules:
        # Without a reset, torch.compile stops compiling a function after eight shapes.
        sys.modules["torch"].compiler.reset()
    progress("making the inputs")
    case, errors, skipped = prepare(setting), {}, {}
    for name in case.contenders:
        implied = name.startswith("fastpe") and "fastpe" not in only
        if only and name not in only and not implied:
            continue
        progress(f"checking {name}")
        try:
            errors[name] = error_of(name, case)
        except Exception as error:
            # A peer may be unable to run, as torch.compile is without a C++ compiler.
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
        # Alternate the order, so that no contender always runs after the same rival.
        for name in list(clocks)[:: 1 if number % 2 else -1]:
            if "onnxruntime" in (previous, name):
                time.sleep(_REST_SECONDS)
                # This untimed sample wakes the contender's own threads after the pause.
                clocks[name](counts[name])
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


def sweep(
    name: str, rounds: int = 15, progress: Callable[[str], None] = lambda _: None
) -> dict[str, Any]:
    """Times each shape of a sweep, and returns the sweep's entry in the JSON report.

    Its "ratios" hold fastpe's time divided by the peer's, under the label of each case.
    """
    pytorch()  # Every sweep is of tensors. Without PyTorch, this says what to install.
    (settings, peer, targets), ratios = catalog.load().sweeps[name], {}
    progress("making the inputs")
    for number, setting in enumerate(settings, 1):
        progress(f"shape {number} of {len(settings)}")
        result = measure(setting, rounds, ["fastpe", peer])
        ratios[setting.label] = 1 / result["contenders"][peer]["speedup"]
    return {"name": name, "peer": peer, "rounds": rounds, "targets": targets, "ratios": ratios}


def startup(rounds: int = 5) -> dict[str, float]:
    """Returns the seconds that a new process takes to its first result.

    "cold" starts with an empty kernel cache, and "warm" with a filled one. The time to import Numba
    is given for comparison.
    """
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


def first_calls(rounds: int = 5) -> dict[str, float]:
    """Returns the seconds of the first add of each shape in `FIRST_CALLS`, by its label.

    Each round is one new process with an empty kernel cache. So the first shape pays for the first
    compile, and a later one is slow only if it needs something that no earlier one did.
    """
    script = f"""
import time, numpy, fastpe
for shape in {FIRST_CALLS}:
    x = numpy.ones(shape, "float32")
    start = time.perf_counter()
    fastpe.add_positional(x)
    print(time.perf_counter() - start)
"""
    times: dict[str, list[float]] = {Setting("add", shape).label: [] for shape in FIRST_CALLS}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"FASTPE_CACHE_DIR": cache}
            printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
        for samples, seconds in zip(times.values(), printed.split(), strict=True):
            samples.append(float(seconds))
    return {label: statistics.median(samples) for label, samples in times.items()}
