"""Run a Llama-family model with `fastpe.apply_rotary` in place of its own rotation.

Run: python examples/llama.py
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, ByT5Tokenizer, LlamaConfig, LlamaForCausalLM
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.models.llama import modeling_llama

import fastpe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Paris is the capital of France, and Rome is the capital of Italy. The capital of Japan is"
NEW_TOKENS = 16
BOUND = 1e-3  # float32 rounding through 30 layers; the model's own angles are float32 too


class PassPositions(nn.Module):
    """Hands each layer the positions and the `Rotary`, where it expects tables of cos and sin."""

    def __init__(self, rotary: fastpe.Rotary) -> None:
        super().__init__()
        self.rotary = rotary

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, fastpe.Rotary]:
        return position_ids, self.rotary


def rotate(q: Tensor, k: Tensor, positions: Tensor, rotary: fastpe.Rotary) -> tuple[Tensor, Tensor]:
    return (
        fastpe.apply_rotary(q, rotary, positions=positions),
        fastpe.apply_rotary(k, rotary, positions=positions),
    )


@contextmanager
def using_fastpe(model: LlamaForCausalLM, rotary: fastpe.Rotary) -> Iterator[None]:
    """Inside the block the model has no frequencies of its own, and no other Llama may run."""
    own, model.model.rotary_emb = model.model.rotary_emb, PassPositions(rotary)
    try:
        with patch.object(modeling_llama, "apply_rotary_pos_emb", rotate):
            yield
    finally:
        model.model.rotary_emb = own


def seeded() -> tuple[str, LlamaForCausalLM, Tokenizer]:
    """A small untrained model that reads bytes, with weights large enough for order to matter."""
    torch.manual_seed(0)
    tokenizer = ByT5Tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    return "a small seeded Llama", LlamaForCausalLM(config).eval(), tokenizer


def load() -> tuple[str, LlamaForCausalLM, Tokenizer]:
    """A name, a model and its tokenizer: the pretrained ones if they download."""
    try:
        model = LlamaForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        return MODEL, model, AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        print(f"{MODEL} did not download: {error}", file=sys.stderr)
        return seeded()


@dataclass
class Result:
    tokens: list[int]
    prefill: float  # the largest differences from the original model's logits
    decoding: float


@torch.no_grad()
def compare(model: LlamaForCausalLM, tokenizer: Tokenizer) -> dict[str, Result]:
    """Greedy decoding with the model's rotation, with fastpe's, and with the wrong layout."""
    prompt = tokenizer(PROMPT, add_special_tokens=False, return_tensors="pt")

    def run() -> tuple[list[int], Tensor, Tensor]:
        decoded = model.generate(
            **prompt,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            use_cache=True,
            pad_token_id=tokenizer.pad_token_id,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = decoded.sequences[0, -NEW_TOKENS:].tolist()
        return tokens, model(**prompt).logits, torch.stack(decoded.logits[1:])  # 0 is the prefill

    tokens, *expected = run()
    results = {"original": Result(tokens, 0.0, 0.0)}
    right = fastpe.Rotary.from_config(model.config.to_dict())
    for name, rotary in [("fastpe", right), ("wrong layout", replace(right, layout="interleaved"))]:
        with using_fastpe(model, rotary):
            tokens, *logits = run()
        differences = ((a - b).abs().max().item() for a, b in zip(logits, expected, strict=True))
        results[name] = Result(tokens, *differences)
    return results


def main() -> None:
    model_name, model, tokenizer = load()
    results = compare(model, tokenizer)
    print(f"{model_name}: largest logit difference from the original (bound {BOUND:g})")
    print(f"{'':<13} {'prefill':>8} {'decoding':>9}  continuation of {PROMPT!r}")
    for name, result in results.items():
        text = tokenizer.decode(result.tokens)
        print(f"{name:<13} {result.prefill:8.2g} {result.decoding:9.2g}  {text!r}")


if __name__ == "__main__":
    main()
