"""Put fastpe into a Llama with one line, and see its logits stop depending on where text starts.

Run: python examples/llama.py [drift.png]
"""

import sys

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import fastpe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Paris is the capital of France, and Rome is the capital of Italy. The capital of Japan is"
SHIFTS = [2**k for k in range(4, 25, 2)]


def load() -> tuple[PreTrainedModel, Tensor]:
    ids = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), ids


@torch.no_grad()
def drift(model: PreTrainedModel, ids: Tensor) -> list[float]:
    """Rotation is relative, so moving every position by one amount should change no logit."""
    positions = torch.arange(ids.shape[1])[None]
    first, *others = (model(ids, position_ids=positions + n).logits for n in (0, *SHIFTS))
    return [(each - first).abs().max().item() for each in others]


def plot(curves: dict[str, list[float]], path: str) -> None:
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, values in curves.items():
        axes.loglog(SHIFTS, values, "o-", label=name)
    axes.set(title=MODEL, xlabel="position of the first token", ylabel="largest change in a logit")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(path: str = "drift.png") -> dict[str, list[float]]:
    model, ids = load()
    curves = {"its own rotation": drift(model, ids)}
    print(fastpe.hf.patch(model))
    curves["patched"] = drift(model, ids)
    for shift, *values in zip(SHIFTS, *curves.values(), strict=True):
        print(
            f"{shift:>10}", *(f"{name} {v:<8.2g}" for name, v in zip(curves, values, strict=True))
        )
    plot(curves, path)
    return curves


if __name__ == "__main__":
    main(*sys.argv[1:])
