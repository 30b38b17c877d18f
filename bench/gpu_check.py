"""Runs all checks that need a GPU, in under ten minutes and with no install: `make gpu-check`.

Each stage is a process with a time limit, so one that fails or hangs does not hide the others.
Time that a stage leaves unused passes to the next.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "--tb=short",
    "-rsf",
    "--disable-warnings",
    "-m",
    "gpu",
]
PYTEST += ["-p", "no:cacheprovider", "-p", "no:benchmark", "--continue-on-collection-errors"]
#: This selects the tests that run under compute-sanitizer.
SANITIZED = (
    "cupy and (oracle or strides or outside or single_tokens or channels_first or change_of_order "
    "or q_and_k) or gradient_kernel"
)
#: This script prints the name of the GPU's report file.
NAMING = "from fastpe._benchmark import machine as m, report as r; m.backends.require_cuda(); "
NAMING += "print(r.file_stem('cuda', m.describe()))"
NAMING_SECONDS = 20
#: A stage that runs out of time gets this long to print what it has found, before it is killed.
GRACE_SECONDS = 5


def stages(folder: Path) -> dict[str, tuple[int, list[str] | None]]:
    """Returns each stage's limit in seconds, and its command, or None if its tool is missing."""
    workers = []
    # The tests of a group use the same kernels, so one worker runs them and compiles those once.
    if importlib.util.find_spec("xdist"):
        workers = ["-n", str(min(12, os.cpu_count() or 1)), "--dist", "loadgroup"]
    sanitizer = shutil.which("compute-sanitizer")
    fastpe = [sys.executable, "-m", "fastpe"]
    suite = [
        "bench",
        "--suite",
        "--device",
        "cuda",
        "--rounds",
        "9",
        "--json",
        str(folder),
    ]
    checked = [
        sanitizer,
        "--error-exitcode",
        "1",
        "--report-api-errors",
        "no",
        *PYTEST,
        "-k",
        SANITIZED,
    ]
    return {
        "machine": (10, [*fastpe, "info"]),
        "tests": (205, [*PYTEST, *workers]),
        "sanitizer": (70, checked if sanitizer else None),
        "sweep": (70, [sys.executable, "bench/sweep.py", "launches", "routes-cuda"]),
        "benchmark": (185, [*fastpe, *suite]),
    }


def run(name: str, limit: float, command: list[str]) -> tuple[str, str]:
    """Runs one stage, and returns its verdict and its output without the progress lines."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(
            [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH", "")]
        ),
        "PYTHONUNBUFFERED": "1",
        # torch.compile's warning would put a local path into the report.
        "PYTHONWARNINGS": "ignore:TensorFloat32",
        "FASTPE_REQUIRE_GPU": "1",
        # By default, JAX would take three quarters of the GPU's memory.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    # Turn memory pools off, because their spare bytes would hide an access out of bounds.
    if name == "sanitizer":
        environment |= {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "FASTPE_TEST_UNPOOLED": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            verdict = "FAILED" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
            # Interrupt before killing, because pytest lists its failures only as it ends.
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            # These errors mean that every process of the stage has already ended.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        lines = log.read().replace(f"{ROOT}/", "").replace(str(Path.home()), "~").splitlines()
    if name == "sanitizer" and any("Device not supported" in line for line in lines):
        return "skipped", "compute-sanitizer does not support this device"
    noise = [line for line in lines if line.endswith(("%]", "...")) and "F" not in line]
    return verdict, "\n".join(line for line in lines if line not in noise).strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "bench" / "results")
    parser.add_argument("only", nargs="*", help="stages to run (default: all)")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + NAMING_SECONDS
    stem = run("name", NAMING_SECONDS, [sys.executable, "-c", NAMING])
    path = args.folder / f"{stem[1].splitlines()[-1] if stem[0] == 'passed' else 'cuda'}.md"
    summary, sections = ["# GPU check", "", "| stage | result | seconds |", "|---|---|---|"], []
    for name, (limit, command) in stages(args.folder.resolve()).items():
        if args.only and name not in args.only:
            continue
        start, deadline = time.monotonic(), deadline + limit
        verdict, output = "skipped", "not installed"
        if command:
            verdict, output = run(name, max(limit, deadline - start), command)
        summary.append(f"| {name} | {verdict} | {time.monotonic() - start:.0f} |")
        sections += ["", f"## {name.capitalize()}", "", "```text", output, "```"]
        print(summary[-1], flush=True)
        path.write_text("\n".join([*summary, *sections, ""]), encoding="utf-8")
    print(f"wrote {path}")
    return int(any("FAILED" in line or "TIMED OUT" in line for line in summary))


if __name__ == "__main__":
    raise SystemExit(main())
