"""Checks the CPU kernels against the oracle with NumPy alone, and prints a digest of each result.

Run from the repository's root: python -m tests.platforms.check
"""

import hashlib

import numpy as np

import fastpe

from ..support.cases import Case, assert_case, cases

NAMES = ["add", "add-flat-grid", "concat", "embed-table", "encode-timesteps", "rotate-axes"]
NAMES += ["fourier", "nerf", "add-dropout", "rotate-norm", "nerf-faded", "hash", "harmonics"]


def main():
    fastpe.set_num_threads(2)
    calls = {f"{name} float32": cases("float32")[name] for name in NAMES}
    calls |= {f"add {dtype}": cases(dtype)["add"] for dtype in ("float16", "bfloat16", "float64")}
    large = np.arange(4 * 256 * 1300).reshape(4, 256, 1300) % 199 / np.float64(199)
    calls["channels first, on threads"] = Case(
        "add_positional", (large.astype("f4"),), {"channel_axis": 1}
    )
    for label, case in calls.items():
        for backend in ("cpu", "portable")[: 1 + (label == "add float32")]:
            got = getattr(fastpe, case.name)(*case.args, **case.kwargs, backend=backend)
            assert_case(case, got)
            print(label, backend, hashlib.sha256(got.tobytes()).hexdigest()[:16], flush=True)


if __name__ == "__main__":
    main()
