"""`identify` on the tables of real checkpoints."""

import pytest

import fastpe
from fastpe.analysis import identify

pytestmark = pytest.mark.models


def stored(model, name):
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(model, "model.safetensors"), "pt") as checkpoint:
        return checkpoint.get_tensor(name)


def test_whisper_encoder_is_the_whisper_preset():
    table = stored("openai/whisper-tiny", "model.encoder.embed_positions.weight")
    whisper = fastpe.Sinusoidal(base=10000.0, layout="halves", freq_shift=1)
    assert identify(table) == whisper
    assert identify(table.bfloat16()) == whisper
    assert abs(fastpe.encode(*table.shape, "whisper") - table.numpy()).max() < 2.0**-11


def test_whisper_encoder_is_fitted_when_no_preset_matches():
    table = stored("openai/whisper-tiny", "model.encoder.embed_positions.weight")
    expected = fastpe.Sinusoidal(layout="halves", freq_shift=1, amplitude=0.5, start=700)
    assert identify(table[700:] / 2) == expected


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("distilbert/distilgpt2", "transformer.wpe.weight"),
        ("openai/whisper-tiny", "model.decoder.embed_positions.weight"),
    ],
)
def test_learned_tables_are_rejected(model, name):
    assert identify(stored(model, name)) is None
