"""Everything that needs a GPU, in under eight minutes and with nothing installed: `make gpu-check`.

Each stage is a process with a time limit, so one that fails or hangs does not hide the others.
"""

import argparse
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
PYTEST += ["-p", "no:cacheprovider", "-p", "no:benchmark"]
SANITIZED = "cupy and (oracle or strides or outside or single_tokens) or gradient_kernel"
NAMING = "from fastpe._benchmark import machine as m, report as r; "
NAMING += "print(r.file_stem('cuda', m.describe()))"


def stages(folder: Path) -> dict[str, tuple[int, list[str] | None]]:
    """Each stage's limit in seconds, and its command."""
    workers = ["-n", str(min(12, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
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
        "machine": (15, [*fastpe, "info"]),
        "tests": (170, [*PYTEST, *workers]),
        "sanitizer": (80, checked if sanitizer else None),
        "sweep": (70, [sys.executable, "bench/sweep.py", "launches", "routes-cuda"]),
        "benchmark": (135, [*fastpe, *suite]),
    }


def run(name: str, limit: int, command: list[str]) -> tuple[str, str]:
    """The verdict and the output."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(
            [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH", "")]
        ),
        "PYTHONUNBUFFERED": "1",
        "PYTHONWARNINGS": "ignore:TensorFloat32",  # torch.compile's advice names a local path
        "FASTPE_REQUIRE_GPU": "1",
    }
    if name == "sanitizer":  # a pool's slack would hide an overrun
        environment |= {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "FASTPE_TEST_UNPOOLED": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            verdict = "FAILED" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            verdict = "TIMED OUT"
        log.seek(0)
        lines = log.read().replace(f"{ROOT}/", "").replace(str(Path.home()), "~").splitlines()
    noise = [line for line in lines if line.endswith(("%]", "...")) and "F" not in line]
    return verdict, "\n".join(line for line in lines if line not in noise).strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "bench" / "results")
    parser.add_argument("only", nargs="*", help="stages to run (default: all)")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    stem = run("name", 30, [sys.executable, "-c", NAMING])
    path = args.folder / f"{stem[1].splitlines()[-1] if stem[0] == 'passed' else 'cuda'}.md"
    summary, sections = ["# GPU check", "", "| stage | result | seconds |", "|---|---|---|"], []
    for name, (limit, command) in stages(args.folder.resolve()).items():
        if args.only and name not in args.only:
            continue
        start = time.monotonic()
        verdict, output = run(name, limit, command) if command else ("skipped", "not installed")
        summary.append(f"| {name} | {verdict} | {time.monotonic() - start:.0f} |")
        sections += ["", f"## {name.capitalize()}", "", "```text", output, "```"]
        print(summary[-1], flush=True)
        path.write_text("\n".join([*summary, *sections, ""]), encoding="utf-8")
    print(f"wrote {path}")
    return int(any("FAILED" in line or "TIMED OUT" in line for line in summary))


if __name__ == "__main__":
    raise SystemExit(main())
