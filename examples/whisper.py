"""Transcribe speech with `add_positional(x, "whisper")` in place of Whisper's stored table.

Run: python examples/whisper.py (needs the espeak-ng program, which speaks the sentence)
"""

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import Tensor
from torch.nn.functional import gelu
from transformers import WhisperConfig, WhisperForConditionalGeneration, WhisperProcessor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import fastpe

MODEL = "openai/whisper-tiny"
SENTENCE = "Good morning. How are you today? I hope you have a nice day."
SAMPLE_RATE = 16_000
WRONG_PRESETS = ("marian", "fairseq", "musicgen", "vaswani")
# The checkpoint holds the formula rounded to float16, up to 2.4e-4 away, so the logits differ too.
BOUND = 0.02


class TablelessEncoder(WhisperEncoder):
    """Whisper's encoder, for inference, with its table of positions deleted."""

    def __init__(self, config: WhisperConfig, preset: str) -> None:
        super().__init__(config)
        del self.embed_positions
        self.preset = preset

    def forward(self, input_features: Tensor, *_: Any, **__: Any) -> BaseModelOutput:
        x = gelu(self.conv2(gelu(self.conv1(input_features)))).transpose(1, 2)
        x = fastpe.add_positional(x, self.preset)
        for layer in self.layers:
            x = layer(x, None)
        return BaseModelOutput(last_hidden_state=self.layer_norm(x))


def use_fastpe(model: WhisperForConditionalGeneration, preset: str = "whisper") -> None:
    """Give the model an encoder that has all of its weights but the table."""
    weights = model.model.encoder.state_dict()
    weights.pop("embed_positions.weight", None)
    model.model.encoder = TablelessEncoder(model.config, preset).eval()
    model.model.encoder.load_state_dict(weights)


def speak(text: str) -> np.ndarray:
    """The text as mono audio in [-1, 1], at Whisper's sample rate."""
    if shutil.which("espeak-ng") is None:
        raise SystemExit(
            "This example needs the espeak-ng program to make its audio: "
            "apt-get install espeak-ng, or brew install espeak-ng"
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "speech.wav")
        subprocess.run(["espeak-ng", "-v", "en", "-s", "150", "-w", path, text], check=True)
        rate, samples = wavfile.read(path)
    return resample_poly(samples / 32768, SAMPLE_RATE, rate)


@dataclass
class Result:
    transcript: str
    difference: float  # the largest, from the stored table's logits


@torch.no_grad()
def compare() -> dict[str, Result]:
    """The result with the stored table, with the right preset, and with each wrong one."""
    audio = speak(SENTENCE)
    processor = WhisperProcessor.from_pretrained(MODEL)
    model = WhisperForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32)
    features = processor(audio, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    tokens = processor.tokenizer(f" {SENTENCE}", return_tensors="pt").input_ids

    def listen() -> tuple[str, Tensor]:
        heard = model.generate(features, language="en", task="transcribe", max_length=48)
        # Every encoder is scored on the same tokens, whatever it heard.
        logits = model(features, decoder_input_ids=tokens[:, :-1]).logits
        return processor.decode(heard[0], skip_special_tokens=True).strip(), logits

    transcript, expected = listen()
    results = {"stored": Result(transcript, 0.0)}
    for preset in ("whisper", *WRONG_PRESETS):
        use_fastpe(model, preset)
        transcript, logits = listen()
        results[preset] = Result(transcript, (logits - expected).abs().max().item())
    return results


def main() -> None:
    results = compare()
    print(f"{MODEL}: largest logit difference from the stored table (bound {BOUND}), transcript")
    for name, result in results.items():
        verdict = "ok" if result.difference <= BOUND else "differs"
        print(f"{name:<9} {result.difference:8.2g}  {verdict:<7}  {result.transcript!r}")


if __name__ == "__main__":
    main()
