"""Prints the peak memory of a training step's tensors, patched and not, without the weights.

Run it as `python -m bench.peak_memory`, with the names of configs to measure only those.
"""

import itertools
import sys

import torch
import transformers

import fastpe
from bench.suite.models import normed_sizes


def peak(model: torch.nn.Module, ids: torch.Tensor) -> float:
    """Returns the most MiB that one forward and backward pass holds at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        model(ids, labels=ids, use_cache=False).loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    sizes = (each.nbytes() for each in events if each.name() == "[memory]")
    return max(itertools.accumulate(sizes)) / 2**20


for name in sys.argv[1:] or ("Qwen3Config", "Gemma3TextConfig", "Olmo2Config"):
    config = getattr(transformers, name)(**normed_sizes(name))
    model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(64, (1, 512))
    _, unpatched = (peak(model, ids) for _ in range(2))  # The first pass makes the gradients.
    fastpe.hf.patch(model)
    print(f"{name}: {peak(model, ids):.0f} MiB patched, {unpatched:.0f} MiB unpatched")
