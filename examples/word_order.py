"""Train a small Transformer to reverse sentences, which it cannot do without word order.

Run: python examples/word_order.py
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import fastpe.nn

WORDS, LENGTH, WIDTH = 32, 10, 32
STEPS, BATCH = 300, 64
BOUND = 1e-4  # on the losses: the two encodings differ by float32 rounding, which training grows


class TutorialEncoding(nn.Module):
    """The usual hand-written module: a float32 table, kept in a buffer."""

    def __init__(self, width: int, max_length: int = 5000) -> None:
        super().__init__()
        frequencies = torch.exp(torch.arange(0, width, 2) * (-math.log(10000.0) / width))
        angles = torch.arange(max_length)[:, None] * frequencies
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.pe[: x.shape[1]]


ENCODINGS: dict[str, Callable[[], nn.Module]] = {
    "tutorial": lambda: TutorialEncoding(WIDTH),
    "fastpe": fastpe.nn.PositionalEncoding,
    "none": nn.Identity,
}


@dataclass
class Result:
    losses: Tensor  # one per step
    accuracy: float  # the share of words that are right, in new sentences


def train(encoding: nn.Module, seed: int = 0) -> Result:
    """The seed fixes the initial weights and the sentences, which are random words."""
    torch.manual_seed(seed)
    layers = [
        nn.TransformerEncoderLayer(
            WIDTH, 4, 2 * WIDTH, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )
        for _ in range(2)
    ]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), encoding, *layers, nn.Linear(WIDTH, WORDS))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    # The decay avoids late spikes in the loss, which would magnify any difference in the last bit.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    losses = []
    for _ in range(STEPS):
        words = torch.randint(WORDS, (BATCH, LENGTH))
        loss = nn.functional.cross_entropy(model(words).transpose(1, 2), words.flip(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    with torch.no_grad():
        words = torch.randint(WORDS, (1000, LENGTH))
        right = model.eval()(words).argmax(-1) == words.flip(1)
    return Result(torch.tensor(losses), right.float().mean().item())


def compare() -> dict[str, Result]:
    return {name: train(make()) for name, make in ENCODINGS.items()}


def main() -> None:
    results = compare()
    print(f"{'loss at step':<12}", *(f"{name:>9}" for name in results))
    for step in (1, *range(50, STEPS + 1, 50)):
        print(f"{step:<12}", *(f"{each.losses[step - 1]:9.5f}" for each in results.values()))
    print(f"{'accuracy':<12}", *(f"{each.accuracy:9.1%}" for each in results.values()))
    gap = (results["fastpe"].losses - results["tutorial"].losses).abs().max()
    print(f"largest gap between fastpe's and the tutorial's losses: {gap:.2g} (bound {BOUND:g})")


if __name__ == "__main__":
    main()
