"""Run GPT-2 with one `fastpe.embed` in place of its token and position lookups.

Run: python examples/gpt2.py
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GPT2LMHeadModel

import fastpe

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The meaning of life is", "In a small village at the foot of the mountains, there", "My"]
NEW_TOKENS = 12
BOUND = 0.0  # the same float32 sum of the same two rows: nothing may differ

# From the attention mask of all tokens so far, and how many are new, to the new ones' positions.
Positions = Callable[[Tensor, int], Tensor]


def skip_padding(mask: Tensor, new: int) -> Tensor:
    return fastpe.padded_positions(mask)[:, -new:]


def count_padding(mask: Tensor, new: int) -> Tensor:
    """A control: padding takes up positions."""
    return skip_padding(torch.ones_like(mask), new)


def forget_cache(mask: Tensor, new: int) -> Tensor:
    """A control that is right in prefill, but puts each decoded token at position 0."""
    return fastpe.padded_positions(mask[:, -new:])


class Zero(nn.Module):
    def forward(self, position_ids: Tensor) -> Tensor:
        return torch.zeros(())


def with_fastpe(original: GPT2LMHeadModel, positions: Positions = skip_padding) -> GPT2LMHeadModel:
    """A copy of the model without its two lookups. Calls must pass an `attention_mask`."""
    model = copy.deepcopy(original)
    body = model.transformer
    tokens, table = body.wte.weight, body.wpe.weight
    body.wte, body.wpe = None, Zero()  # GPT2Model adds wpe's result even to `inputs_embeds`

    def embed(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        ids = args[0] if args else kwargs.pop("input_ids")
        where = positions(kwargs["attention_mask"], ids.shape[1])
        return (), {**kwargs, "inputs_embeds": fastpe.embed(ids, tokens, table, positions=where)}

    body.register_forward_pre_hook(embed, with_kwargs=True)
    return model


@dataclass
class Result:
    texts: list[str]
    prefill: float  # the largest differences from the original model's logits
    decoding: float


@torch.no_grad()
def compare() -> dict[str, Result]:
    """The original model, fastpe, and the two controls, on a left-padded batch."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    real = batch.attention_mask.bool()
    original = GPT2LMHeadModel.from_pretrained(MODEL, dtype=torch.float32)

    def run(model: GPT2LMHeadModel, **inputs: Tensor) -> tuple[list[str], Tensor, Tensor]:
        prefill = model(**batch, **inputs).logits[real]
        decoded = model.generate(
            **batch,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            use_cache=True,
            pad_token_id=tokenizer.pad_token_id,
            output_logits=True,
            return_dict_in_generate=True,
        )
        texts = tokenizer.batch_decode(decoded.sequences, skip_special_tokens=True)
        return texts, prefill, torch.stack(decoded.logits[1:])  # step 0 is the prefill again

    texts, *expected = run(original, position_ids=(real.cumsum(-1) - 1).clamp(min=0))
    results = {"original": Result(texts, 0.0, 0.0)}
    for name, positions in [
        ("fastpe", skip_padding),
        ("padding counted", count_padding),
        ("cache forgotten", forget_cache),
    ]:
        texts, *logits = run(with_fastpe(original, positions))
        differences = ((a - b).abs().max().item() for a, b in zip(logits, expected, strict=True))
        results[name] = Result(texts, *differences)
    return results


def main() -> None:
    results = compare()
    print(f"{MODEL}: largest logit difference from the original (bound {BOUND:g})")
    print(f"{'':<16} {'prefill':>8} {'decoding':>9}  same text")
    for name, result in results.items():
        same = result.texts == results["original"].texts
        print(f"{name:<16} {result.prefill:8.3g} {result.decoding:9.3g}  {same}")
    print(*map(repr, results["fastpe"].texts), sep="\n")


if __name__ == "__main__":
    main()
