"""Times the CUDA kernel's launch shapes, and the two routes of Fourier features on either device.

python bench/sweep.py launches | routes-cuda | routes-cpu
"""

import itertools
import sys
from unittest import mock

from fastpe._benchmark import report
from fastpe._benchmark.contest import Setting
from fastpe._benchmark.timing import measure
from fastpe._plan import projection
from fastpe_kernels import memo


def timed(setting: Setting, baseline: str) -> dict:
    memo.forget()
    return measure(setting, rounds=3, only=[baseline])["contenders"]


def launches() -> list[list[str]]:
    """Tabulates the share of a copy's bandwidth, by threads per block and rows per thread."""
    from fastpe_kernels.cuda import grid

    shapes = list(itertools.product((64, 128, 256), (1, 2, 4, 8, 16)))
    rows = [["threads/rows", *(f"{threads}/{count}" for threads, count in shapes)]]
    for (operation, shape), dtype in itertools.product(
        (("add", (1, 131072, 1024)), ("add", (64, 2048, 1024)), ("rotary", (4, 32, 8192, 128))),
        ("float32", "bfloat16"),
    ):
        setting = Setting(operation, shape, dtype, "cuda", out=True)
        rows.append([setting.label])
        for threads, count in shapes:
            with mock.patch.multiple(grid, BLOCK_THREADS=threads, ROWS=count, BUSY_ROWS=count):
                rows[-1].append(f"{timed(setting, 'copy')['copy']['speedup']:.3f}")
    return rows


def routes(device: str) -> list[list[str]]:
    """Tabulates the time of 256 features, fused and by matrix product, by the points' width."""
    widths, count = ((4, 8, 12, 16), 2**20) if device == "cuda" else ((8, 16, 32, 64, 96), 2**16)
    rows = [["in_dim", *map(str, widths)]]
    for name, limit in (("fused", 1000), ("matrix product", 0)):
        rows.append([name])
        for width in widths:
            with mock.patch.dict(projection.FUSED_INPUTS, {device: limit}):
                setting = Setting("gaussian", (count, width, 256), device=device, out=True)
                rows[-1].append(report.duration(timed(setting, "fill")["fastpe"]["seconds"]))
    return rows


if __name__ == "__main__":
    for choice in sys.argv[1:]:
        table = launches() if choice == "launches" else routes(choice.removeprefix("routes-"))
        print(report.columns(table), end="\n\n")
