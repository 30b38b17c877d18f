"""Programs and files from a released fastpe keep working.

The files in data/release-0.1 were written by that release. Never regenerate them: add a folder.
"""

import inspect
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fastpe
from fastpe import Grid, Rotary, Sinusoidal, analysis, nn
from fastpe._cli import main

RELEASE = Path(__file__).parent / "data" / "release-0.1"
ENCODINGS = [
    Sinusoidal(500.0, "halves", True, 1, 0.5, 2),
    Grid((2, 3), "marian", order=(1, 0), widths=(4, 4), step=(0.5, 2), prefix=1),
    Rotary(
        5e5, "interleaved", 4, {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    ),
]


def modules():
    """Each with the inputs that its stored output came from."""
    x, ids = torch.linspace(-1, 1, 56).reshape(1, 7, 8), torch.arange(7)[None]
    return {
        "PositionalEncoding": (nn.PositionalEncoding(ENCODINGS[1], scale=2), (x,)),
        "LearnedPositionalEncoding": (nn.LearnedPositionalEncoding(9, 8), (x,)),
        "PositionalEmbedding": (nn.PositionalEmbedding(7, 8, padding_idx=0, max_length=9), (ids,)),
        "RotaryEmbedding": (nn.RotaryEmbedding(ENCODINGS[2]), (x, x)),
        "RandomFourierFeatures": (nn.RandomFourierFeatures(8, 6, 1.0, trainable=True), (x,)),
        "FourierEmbedding": (nn.FourierEmbedding(torch.rand(3, 8)), (x,)),
        "NerfEncoding": (nn.NerfEncoding(8, 2), (x,)),
    }


def signatures():
    """Each public callable's parameters as [name, kind, default]."""
    found = {}
    for module in (fastpe, fastpe.reference, nn, analysis):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = public = getattr(module, name)
            if module is nn:
                found[f"fastpe.nn.{name}.forward"] = public.forward
    found |= {
        f"fastpe.Rotary.{name}": getattr(Rotary, name) for name in ("from_config", "at_length")
    }
    return {
        name: [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(public).parameters.values()
        ]
        for name, public in found.items()
        if callable(public) and public is not fastpe.BackendError
    }


def test_signatures_only_gain_optional_arguments():
    now = signatures()
    for name, released in json.loads((RELEASE / "signatures.json").read_text()).items():
        positional = [each for each in released if each[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert all(each in now[name] for each in released), name
        assert all(each in released or each[2] is not None for each in now[name]), name


def test_pickled_encodings():
    loaded = pickle.loads((RELEASE / "encodings.pickle").read_bytes())
    assert loaded == ENCODINGS
    assert set(loaded) == set(ENCODINGS)
    with pytest.raises(AttributeError):
        loaded[0].base = 2.0


@pytest.mark.parametrize("name", nn.__all__)
def test_state_dicts(name):
    stored, (module, inputs) = torch.load(RELEASE / "modules.pt")[name], modules()[name]
    module.load_state_dict(stored["state"])
    assert_close(module(*inputs), stored["output"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_program():
    module, inputs = modules()["PositionalEncoding"]
    assert_close(torch.jit.load(RELEASE / "traced.pt")(*inputs), module(*inputs))


def test_a_benchmark_report(capsys):
    assert main(["bench", "--show", str(RELEASE / "benchmark.json")]) == 0
    assert "fastpe (NumPy)" in capsys.readouterr().out
