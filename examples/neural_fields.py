"""Fit a photograph and a signed distance field with three encodings, and plot error against time.

Each encoding feeds the same small MLP, and gets the same number of seconds. The photograph, of the
astronaut Eileen Collins, is NASA's and in the public domain; it comes with scikit-image.

Run: python examples/neural_fields.py [--seconds S] [--output PATH]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from skimage import data
from torch import Tensor, nn
from tqdm import tqdm

import fastpe.nn

BATCH, HIDDEN, TESTED, CHECKS = 4096, 64, 16384, 20


class Task(NamedTuple):
    """Points from 0 to 1 in random order, and their values. The first `TESTED` are held out."""

    points: Tensor
    values: Tensor
    #: The finest detail that is worth encoding, in cells along an axis.
    resolution: int


def photograph() -> Task:
    image = torch.from_numpy(data.astronaut()) / 255
    axis = (torch.arange(len(image)) + 0.5) / len(image)
    order = torch.randperm(len(image) ** 2)
    return Task(torch.cartesian_prod(axis, axis)[order], image.flatten(0, 1)[order], len(image))


def distance_field() -> Task:
    """Return signed distances to a cloud of 200 spheres, in units of the largest radius."""
    centres, radii = 0.1 + 0.8 * torch.rand(200, 3), 0.02 + 0.06 * torch.rand(200)
    points = torch.rand(2**19, 3)
    distances = [(torch.cdist(some, centres) - radii).amin(1) for some in points.split(2**13)]
    return Task(points, torch.cat(distances)[:, None] / 0.08, 64)


def encodings(task: Task) -> dict[str, tuple[nn.Module, float]]:
    """Return each encoding with its learning rate."""
    in_dim, finest = task.points.shape[1], task.resolution
    grid = fastpe.HashGrid(in_dim, 8, 2, 2**16, base_resolution=8, finest_resolution=finest)
    return {
        "hash grid": (fastpe.nn.HashEncoding(grid), 2e-2),
        "Fourier features": (fastpe.nn.RandomFourierFeatures(in_dim, 128, finest / 48), 1e-2),
        "NeRF's encoding": (fastpe.nn.NerfEncoding(in_dim, finest.bit_length() - 1), 1e-2),
    }


def fit(
    task: Task, encoding: nn.Module, rate: float, seconds: float, advance: Callable[[], object]
) -> list[tuple[float, float]]:
    """Return the seconds of training so far and the held-out RMS error, at `CHECKS` moments."""
    model = nn.Sequential(
        encoding,
        *(nn.Linear(encoding.out_dim, HIDDEN), nn.ReLU()),
        *(nn.Linear(HIDDEN, HIDDEN), nn.ReLU()),
        nn.Linear(HIDDEN, task.values.shape[1]),
    )
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), eps=1e-15, fused=True)

    def error(chosen: Tensor | slice) -> Tensor:
        return nn.functional.mse_loss(model(task.points[chosen]), task.values[chosen])

    # A process's first call compiles or loads the kernels, which is no part of the training.
    error(slice(TESTED, TESTED + BATCH)).backward()
    curve, spent = [], 0.0
    for check in range(1, CHECKS + 1):
        start = time.perf_counter() - spent
        while spent < seconds * check / CHECKS:
            optimizer.param_groups[0]["lr"] = rate * (1 - spent / seconds)
            optimizer.zero_grad()
            error(torch.randint(TESTED, len(task.points), (BATCH,))).backward()
            optimizer.step()
            spent = time.perf_counter() - start
        with torch.no_grad():
            curve.append((spent, error(slice(TESTED)).sqrt().item()))
        advance()
    return curve


def compare(seconds: float) -> dict[str, dict[str, list[tuple[float, float]]]]:
    torch.manual_seed(0)
    tasks = {"photograph": photograph(), "signed distance field": distance_field()}
    with tqdm(total=len(tasks) * 3 * CHECKS, desc="training") as bar:
        return {
            title: {
                name: fit(task, encoding, rate, seconds, bar.update)
                for name, (encoding, rate) in encodings(task).items()
            }
            for title, task in tasks.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--seconds", type=float, default=5, help="of training for each (default: %(default)s)")
    add("-o", "--output", type=Path, default="neural-fields.png", help="(default: %(default)s)")
    args = parser.parse_args()
    if not args.seconds > 0:
        parser.error("--seconds must be above 0")
    if not args.output.parent.is_dir():
        parser.error(f"the folder {args.output.parent} does not exist")
    results, figure = compare(args.seconds), Figure((8, 3.2), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, 2), results.items(), strict=True):
        for name, curve in curves.items():
            axes.semilogy(*zip(*curve, strict=True), label=name)
            print(f"{title}, {name}: {curve[-1][1]:.4f}")
        axes.set(title=title, xlabel="seconds of training", ylabel="RMS error on held-out points")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(args.output, dpi=110)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
