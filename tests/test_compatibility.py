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
from fastpe import Rotary, analysis, nn
from fastpe._cli import main

from .support.differentiable import leaves, needs_jit
from .support.release import ENCODINGS, OPERATORS, modules

RELEASE = Path(__file__).parent / "data" / "release-0.1"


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
        defaults = {each[0]: each[2] for each in released}
        if name.endswith("forward") and "offset" in defaults:
            defaults["offset"] = "None"  # which means 0
        assert defaults.items() <= {each[0]: each[2] for each in now[name]}.items(), name
        assert all(each[0] in defaults or each[2] is not None for each in now[name]), name
        assert all(each[1] != "POSITIONAL_ONLY" or each in released for each in now[name]), name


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


@needs_jit
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_program():
    module, inputs = modules()["PositionalEncoding"]
    assert_close(torch.jit.load(RELEASE / "traced.pt")(*inputs), module(*inputs))


@pytest.mark.parametrize("name", nn.__all__)
def test_pickled_modules(name):
    module, output = torch.load(RELEASE / "pickled-modules.pt", weights_only=False)[name]
    assert type(module) is getattr(nn, name)
    assert_close(module(*modules()[name][1]), output)
    assert repr(module) == repr(modules()[name][0])


def test_operator_schemas_only_gain_optional_arguments():
    def described(schema):
        return [(each.name, str(each.real_type)) for each in schema.arguments]

    for text in (RELEASE / "schemas.txt").read_text().splitlines():
        released = torch._C.parse_schema(text)
        now = getattr(torch.ops.fastpe, released.name.removeprefix("fastpe::")).default._schema
        count = len(released.arguments)
        assert described(now)[:count] == described(released)
        assert all(each.has_default_value() for each in now.arguments[count:])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", [pytest.param("traced", marks=needs_jit), "exported"])
def test_saved_programs_of_every_operator(kind):
    if kind == "traced":
        program = torch.jit.load(RELEASE / "operators-traced.pt")
    else:
        program = torch.export.load(RELEASE / "operators-exported.pt2").module()
    assert all(f"fastpe.{name}" in program.code for name in OPERATORS)
    stored = torch.load(RELEASE / "operators-results.pt")
    for _ in range(2):  # recorded, then replayed
        assert_close(list(program(*stored["inputs"])), stored["outputs"], rtol=0, atol=1e-12)
    looked_up = program(*(given := leaves(stored["inputs"])))[-4]  # the call with a padding_idx
    assert_close(torch.autograd.grad(looked_up.sum(), given[-2])[0], stored["padded"])


def test_a_benchmark_report(capsys):
    assert main(["bench", "--show", str(RELEASE / "benchmark.json")]) == 0
    assert "fastpe (NumPy)" in capsys.readouterr().out
