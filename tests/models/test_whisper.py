"""`add_positional` in place of the table in Whisper's encoder, on spoken audio."""

import re

import numpy as np
import pytest

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def example():
    from examples import whisper

    return whisper


@pytest.fixture(scope="module")
def results(example):
    return example.compare()


def test_same_transcript_and_logits(example, results):
    assert results["whisper"].transcript == results["stored"].transcript
    assert 0 < results["whisper"].difference <= example.BOUND


def test_the_transcript_is_what_was_spoken(example, results):
    spoken, heard = (
        set(re.findall(r"\w+", text.lower()))
        for text in (example.SENTENCE, results["whisper"].transcript)
    )
    assert len(spoken & heard) >= 0.75 * len(spoken)  # the voice varies with espeak-ng's version


@pytest.mark.parametrize("preset", ["marian", "fairseq", "musicgen", "vaswani"])
def test_wrong_presets_exceed_the_bound(example, results, preset):
    assert results[preset].difference > 10 * example.BOUND


def test_the_difference_is_the_rounding_of_the_stored_table(example):
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model = WhisperForConditionalGeneration.from_pretrained(example.MODEL, dtype=torch.float32)
    processor = WhisperProcessor.from_pretrained(example.MODEL)
    audio = example.speak(example.SENTENCE)
    features = processor(audio, sampling_rate=example.SAMPLE_RATE, return_tensors="pt")
    tokens = processor.tokenizer(example.SENTENCE, return_tensors="pt").input_ids
    table = model.model.encoder.embed_positions.weight
    angles = np.outer(np.arange(len(table)), np.geomspace(1, 1e-4, table.shape[1] // 2))
    with torch.no_grad():
        table.copy_(torch.from_numpy(np.hstack([np.sin(angles), np.cos(angles)])))
        expected = model(**features, decoder_input_ids=tokens).logits
        example.use_fastpe(model)
        logits = model(**features, decoder_input_ids=tokens).logits
    assert not hasattr(model.model.encoder, "embed_positions")
    assert (logits - expected).abs().max() <= 1e-3


def test_says_how_to_get_espeak(example, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="install espeak-ng"):
        example.speak("Hello")
