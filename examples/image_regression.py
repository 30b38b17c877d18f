"""Fit a photograph with an MLP from (y, x) to colour, with and without Fourier features.

A small version of the image regression in Tancik et al. 2020, "Fourier Features Let Networks Learn
High Frequency Functions in Low Dimensional Domains". The photograph, of the astronaut Eileen
Collins, is NASA's and in the public domain; it comes with scikit-image.

Run: python examples/image_regression.py [--output PATH]
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure
from skimage import data, transform
from torch import Tensor, nn

import fastpe.nn

SIZE, HIDDEN = 256, 128
STEPS, BATCH = 2000, 1024


def mappings() -> dict[str, nn.Module]:
    return {
        "no mapping": nn.Identity(),
        # An eighth level would be at the Nyquist frequency of the training pixels.
        "NeRF encoding": fastpe.nn.NerfEncoding(2, levels=7),
        "Gaussian features": fastpe.nn.RandomFourierFeatures(2, 256, sigma=10.0, seed=0),
    }


def photograph() -> Tensor:
    """`(SIZE, SIZE, 3)`, in [0, 1]."""
    return torch.from_numpy(transform.resize(data.astronaut(), (SIZE, SIZE))).float()


@dataclass
class Result:
    picture: Tensor
    psnr: float  # in dB, on the held-out pixels


def fit(mapping: nn.Module, image: Tensor) -> Result:
    """Train on every other pixel of every other row, and test on the remaining three quarters."""
    torch.manual_seed(0)
    axis = torch.arange(len(image)) / len(image)
    points = torch.stack(torch.meshgrid(axis, axis, indexing="ij"), -1)
    seen = torch.zeros(image.shape[:2], dtype=torch.bool)
    seen[::2, ::2] = True
    inputs, colours = points[seen], image[seen]

    model = nn.Sequential(
        mapping,
        *(nn.Linear(getattr(mapping, "out_dim", 2), HIDDEN), nn.ReLU()),
        *(nn.Linear(HIDDEN, HIDDEN), nn.ReLU()),
        *(nn.Linear(HIDDEN, HIDDEN), nn.ReLU()),
        *(nn.Linear(HIDDEN, 3), nn.Sigmoid()),
    )
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=STEPS)
    for _ in range(STEPS):
        batch = torch.randint(len(inputs), (BATCH,))
        loss = nn.functional.mse_loss(model(inputs[batch]), colours[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    with torch.no_grad():
        picture = model(points)
    error = nn.functional.mse_loss(picture[~seen], image[~seen])
    return Result(picture, -10 * error.log10().item())


def compare(image: Tensor) -> dict[str, Result]:
    return {name: fit(mapping, image) for name, mapping in mappings().items()}


def save(image: Tensor, results: dict[str, Result], path: Path) -> None:
    panels = {f"{name}: {each.psnr:.1f} dB": each.picture for name, each in results.items()}
    panels["photograph (NASA)"] = image
    figure = Figure(figsize=(2.7 * len(panels), 2.95), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(picture.numpy())
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path, dpi=150, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("image-regression.jpg"),
        help="where to write the picture (default: %(default)s)",
    )
    output = parser.parse_args().output
    if not output.parent.is_dir():
        parser.error(f"the folder {output.parent} does not exist")
    image = photograph()
    results = compare(image)
    for name, result in results.items():
        print(f"{name:<18} {result.psnr:.1f} dB on held-out pixels")
    save(image, results, output)
    print(f"wrote {output}")


if __name__ == "__main__":
    main()
