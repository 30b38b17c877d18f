"""Checks fastpe against its float64 reference, and times it beside the NumPy code it replaces."""

import statistics
import time
from collections.abc import Callable

import numpy as np

import fastpe

Call = Callable[[], np.ndarray]
RANDOM = np.random.default_rng(0)


def usual_table(positions: np.ndarray, width: int) -> np.ndarray:
    rates = np.exp(np.arange(0, width, 2, dtype=np.float32) * np.float32(-np.log(1e4) / width))
    angles = positions.astype(np.float32)[:, None] * rates
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(-1, width)


def median_times(*calls: Call) -> list[float]:
    """Returns each call's median time in milliseconds. The calls take turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(9):
        for call, found in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            found.append(1e3 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


def show(title: str, by_hand: Call, function: str, *arrays: object, **options: object) -> None:
    """Prints a row of the table for the function of that name, after checking its result."""
    ours = getattr(fastpe, function)
    exact = getattr(fastpe.reference, function)(*arrays, **options)
    error = abs(ours(*arrays, **options) - exact).max()
    if not error < 1e-6 * abs(exact).max():
        raise SystemExit(f"{title}: fastpe is {error:.1e} from the float64 reference")
    theirs, mine = median_times(by_hand, lambda: ours(*arrays, **options))
    print(f"{title:34}{theirs:7.1f} ms{mine:7.1f} ms{theirs / mine:9.1f}x{error:10.1e}", flush=True)


def main() -> None:
    x = RANDOM.random((16, 256, 512), np.float32)
    q, weight = RANDOM.random((1, 16, 512, 128), np.float32), RANDOM.random(128, np.float32)
    points, levels = RANDOM.random((65536, 3), np.float32), np.pi * 2 ** np.arange(10, dtype="f4")
    table, waves = usual_table(np.arange(256), 512), usual_table(np.arange(512), 128)
    sin, cos = np.tile(waves[:, ::2], 2), np.tile(waves[:, 1::2], 2)

    def with_dropout() -> np.ndarray:
        return (x + table) * (RANDOM.random(x.shape, np.float32) >= 0.1) / np.float32(0.9)

    def rotate(q: np.ndarray) -> np.ndarray:
        return q * cos + np.concatenate([-q[..., 64:], q[..., :64]], axis=-1) * sin

    def norm_and_rotate() -> np.ndarray:
        return rotate(q / np.sqrt((q * q).mean(-1, keepdims=True) + 1e-6) * weight)

    def nerf() -> np.ndarray:
        angles = points[..., None] * levels
        return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(len(points), -1)

    print(f"fastpe runs on {fastpe.get_num_threads()} threads here, and NumPy on one.")
    print("The first run compiles a kernel for each row, which later runs load from disk.\n")
    print(f"{'float32':34}{'NumPy':>10}{'fastpe':>10}{'speed-up':>10}{'error':>10}")
    show("add an encoding", lambda: x + table, "add_positional", x)
    show("add an encoding, with dropout", with_dropout, "add_positional", x, dropout=0.1, seed=0)
    show("rotate queries", lambda: rotate(q), "apply_rotary", q)
    normed = {"norm": fastpe.RMSNorm(), "norm_weight": weight}
    show("norm and rotate queries", norm_and_rotate, "apply_rotary", q, **normed)
    show("NeRF features", nerf, "nerf_features", points, 10)

    far = np.array([10**6])
    exact = fastpe.reference.encode(far, 512)
    usual, ours = (
        abs(each - exact).max() for each in (usual_table(far, 512), fastpe.encode(far, 512))
    )
    print(f"\nAt position 10^6 the usual table is off by {usual:.1e}, and fastpe by {ours:.1e}.")


if __name__ == "__main__":
    main()
