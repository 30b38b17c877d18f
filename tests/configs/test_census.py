"""What fastpe knows of transformers, against the installed release's own code."""

import numpy as np
import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModel

import fastpe
from census import fit, models, record
from census.keys import Subject
from fastpe import Rotary
from fastpe._config import families

CENSUS = families.census()
pytestmark = pytest.mark.slow
this_release = pytest.mark.skipif(
    tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27),
    reason="the census describes a later transformers",
)
SAMPLE = ["llama4", "deepseek_v3", "nanochat", "gemma3", "qwen2_vl", "mistral4", "pixtral", "gptj"]
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 8.0, ORIGINAL: 512}
SCALINGS = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 3.0},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 2.0,
        "high_freq_factor": 9.0,
        ORIGINAL: 512,
    },
    {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
    YARN,
    YARN | {"factor": None},
    YARN | {"mscale": 1.5, "mscale_all_dim": 0.5},
    YARN | {"mscale": 1.5},
    YARN | {"attention_factor": 0.7},
    YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
]
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.5] * 64,
    "long_factor": [*map(float, range(2, 66))],
}
SCALINGS += [
    LONGROPE | {ORIGINAL: 64} | more for more in ({}, {"factor": 2.0}, {"attention_factor": 1.5})
]


@this_release
def test_the_data_agrees_with_the_installed_release():
    """Observes again each family whose code has changed, and a few in any case."""
    changed = [f for f in models.folders() if record.digest(f) != CENSUS["digests"].get(f)]
    for folder in {*changed, *SAMPLE}:
        for name, family in record.of_folder(folder)["families"].items():
            assert family == CENSUS["families"].get(name), f"{name} has changed: run make census"


def test_nine_in_ten_classes_are_supported():
    assert len(CENSUS["unserved"]) <= CENSUS["classes"] / 10


def _assert_agrees(folder, changes):
    (site,) = models.sites(folder)
    subject = Subject(type(site.rotary), type(site.config))
    config = subject.config(**changes(subject))
    (function,) = set(fit.apply_functions(site).values())
    rotary = Rotary.from_config(config)
    assert fit.compare(subject, config, function, rotary)
    assert not fit.compare(subject, config, function, Rotary(rotary.base, dim=rotary.dim))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_each_scaling_gives_transformers_own_numbers(scaling):
    _assert_agrees(
        "llama", lambda subject: fit.scaled(subject, **scaling) | {"num_hidden_layers": 1}
    )


@this_release
@pytest.mark.parametrize(
    ("folder", "changes"),
    [
        (
            "hunyuan_v1_dense",
            lambda s: fit.scaled(s, rope_type="dynamic", alpha=1000.0, factor=1.0),
        ),
        ("phimoe", fit.longrope),
        ("nanochat", lambda s: fit.scaled(s, **YARN)),
        ("deepseek_v2", lambda s: fit.scaled(s, **YARN, mscale=0.7, mscale_all_dim=0.7)),
    ],
)
def test_a_familys_own_way_with_a_scaling(folder, changes):
    _assert_agrees(folder, changes)


@this_release
@pytest.mark.parametrize("name", ["dinov3_vit", "eomt_dinov3", "sapiens2"])
def test_the_records_of_dino(name):
    (site,) = (each for each in models.sites(name) if each.config.model_type == name)
    (function,), rotary = (
        fit.apply_functions(site).values(),
        Rotary.from_config({"model_type": name}),
    )
    tables = type(site.rotary)(site.config).eval()(torch.zeros(1, 3, 32, 48))
    x, centres = (
        torch.rand(1, 2, 6, rotary.dim),
        (2 * np.argwhere(np.ones((2, 3))) + 1) / (2, 3) - 1,
    )
    got = fastpe.apply_rotary(x, rotary, coordinates=centres)
    torch.testing.assert_close(got, function(x, x, *tables)[0])


@this_release
@pytest.mark.parametrize("name", ["seamless_m4t", "wav2vec2-bert", "wav2vec2-conformer"])
def test_the_records_of_conformers(name):
    (site,) = models.sites(name.replace("-", "_"))
    rotary = Rotary.from_config({"model_type": name, "position_embeddings_type": "rotary"})
    layer = next(each for each in site.owner.modules() if hasattr(each, "_apply_rotary_embedding"))
    x = torch.rand(1, 5, site.config.hidden_size)
    expected = layer._apply_rotary_embedding(x, type(site.rotary)(site.config)(x))
    got = fastpe.apply_rotary(x.unflatten(-1, (-1, rotary.dim)), rotary, seq_axis=1)
    torch.testing.assert_close(got.flatten(-2), expected)


def test_the_record_of_roformer():
    config = CONFIG_MAPPING["roformer"](num_hidden_layers=1, vocab_size=9)
    encoder, x = AutoModel.from_config(config).encoder, torch.rand(1, 2, 5, 64)
    table = encoder.embed_positions((1, 5))[None, None]
    expected, _ = encoder.layer[0].attention.self.apply_rotary_position_embeddings(table, x, x)
    got = fastpe.apply_rotary(x, Rotary.from_config({"model_type": "roformer"}))
    torch.testing.assert_close(got, expected)
