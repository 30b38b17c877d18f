"""Encode a batch, check it against the oracle, and time it beside NumPy."""

import statistics
import time
from collections.abc import Callable

import numpy as np

import fastpe


def usual_table(length: int, width: int) -> np.ndarray:
    rates = np.exp(np.arange(0, width, 2, dtype=np.float32) * np.float32(-np.log(1e4) / width))
    angles = np.arange(length, dtype=np.float32)[:, None] * rates
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(length, width)


def race(calls: dict[str, Callable[[], np.ndarray]], rounds: int = 11) -> dict[str, float]:
    """Median seconds, taking turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    x = np.random.default_rng(0).random((4, 8192, 512), dtype=np.float32) - 0.5
    print(f"Encoding {x.shape} float32 on {fastpe.get_num_threads()} threads.")
    print("The first run compiles a kernel or two, which later runs load from disk.\n")
    table, out = usual_table(*x.shape[1:]), np.empty_like(x)
    calls = {
        "fastpe.add_positional(x)": lambda: fastpe.add_positional(x),
        "  the same with out=": lambda: fastpe.add_positional(x, out=out),
        "NumPy, x + prebuilt table": lambda: x + table,
        "  np.add with out=": lambda: np.add(x, table, out=out),
        "NumPy, build the table and add": lambda: x + usual_table(*x.shape[1:]),
        "a copy into out": lambda: np.copyto(out, x) or out,
    }
    exact = fastpe.reference.add_positional(x)
    errors = {name: abs(call() - exact).max() for name, call in list(calls.items())[:-1]}
    print(f"{'':32}{'time':>10}{'error':>10}")
    for name, seconds in race(calls).items():
        error = f"{errors[name]:.1e}" if name in errors else ""
        print(f"{name:32}{seconds * 1e3:7.1f} ms{error:>10}")
    if (
        not errors["fastpe.add_positional(x)"] <= 3e-7 + 2**-24
    ):  # the encoding, then the rounded sum
        raise SystemExit("fastpe disagrees with the float64 oracle")
    print("\nfastpe agrees with the float64 oracle.")


if __name__ == "__main__":
    main()
