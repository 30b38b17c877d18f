"""Programs and files from a released fastpe keep working.

Each folder data/release-* was written by that release. Never regenerate one: add a folder.
"""

import itertools
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fastpe
from fastpe._cli import main

from .support.differentiable import leaves, needs_jit
from .support.marks import thorough_when
from .support.release import ENCODINGS, FollowsSizes, hand_written, modules, seeded, signatures

DATA = Path(__file__).parent / "data"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


#: CHANGELOG.md has the upgrade step for each of these.
CHANGED_DEFAULTS = {"fused_dropout": "True", "align": "None"}


def each_stored(name):
    """Runs the test on that file of every release that has it."""
    paths = sorted(DATA.glob(f"release-*/{name}"))
    return pytest.mark.parametrize("path", paths, ids=[path.parent.name for path in paths])


@each_stored("signatures.json")
def test_signatures_only_gain_optional_arguments(path):
    now = signatures()
    for name, released in json.loads(path.read_text()).items():
        positional = [each for each in released if each[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        defaults = {each[0]: each[2] for each in released}
        if name.endswith("forward") and "offset" in defaults:
            defaults["offset"] = "None"  # which means 0
        defaults |= {key: new for key, new in CHANGED_DEFAULTS.items() if key in defaults}
        assert defaults.items() <= {each[0]: each[2] for each in now[name]}.items(), name
        assert all(each[0] in defaults or each[2] is not None for each in now[name]), name
        assert all(each[1] != "POSITIONAL_ONLY" or each in released for each in now[name]), name


@each_stored("encodings.pickle")
def test_pickled_encodings(path):
    loaded = pickle.loads(path.read_bytes())
    assert loaded == ENCODINGS[: len(loaded)]
    assert set(loaded) == set(ENCODINGS[: len(loaded)])
    with pytest.raises(AttributeError):
        loaded[0].base = 2.0


@each_stored("modules.pt")
def test_state_dicts(path):
    for name, stored in torch.load(path).items():
        module, inputs = modules()[name]
        module.load_state_dict(stored["state"])
        assert_close(module(*inputs), stored["output"])


@needs_jit
@each_stored("traced.pt")
def test_a_traced_program(path):
    module, inputs = modules()["PositionalEncoding"]
    assert_close(torch.jit.load(path)(*inputs), module(*inputs))


@each_stored("pickled-modules.pt")
def test_pickled_modules(path):
    for name, (module, output) in torch.load(path, weights_only=False).items():
        fresh, inputs = modules()[name]
        # A stored module keeps the defaults that it was built with.
        text = repr(module).replace(", fused_dropout=False", "").replace("'start'", "None")
        assert (type(module), text) == (type(fresh), repr(fresh))
        assert_close(module(*inputs), output)


@each_stored("pickled-graphs.pt")
def test_pickled_fx_graphs(path):
    for name, (graph, output) in torch.load(path, weights_only=False).items():
        assert_close(graph(*modules()[name][1]), output)


@each_stored("dropout-models.pt")
def test_pickled_converted_models_and_their_masks(path):
    for name, stored in torch.load(path, weights_only=False).items():
        model, x = stored["model"], stored["x"]
        assert_close(seeded(model.train(), x), stored["training"], msg=name)
        assert_close(model.eval()(x), stored["eval"], msg=name)
        if stored["report"]:
            fastpe.nn.convert(fresh := hand_written()[name].eval())
            for each, key in itertools.product((model, fresh), ("state", "hand-written state")):
                each.load_state_dict(stored[key])
                assert_close(each(x), stored["eval"], msg=name)


@each_stored("guesses.pt")
def test_stored_calls_that_are_now_refused_keep_their_meaning(path):
    stored = torch.load(path, weights_only=False)
    for name, (module, given, named, expected) in stored.items():
        for each in (module, pickle.loads(pickle.dumps(module))):
            assert_close(each(*given, **named), expected, msg=name)
    _, given, _, expected = stored["functions"]
    programs = [torch.export.load(path.with_name("guesses-exported.pt2")).module()]
    if hasattr(torch.jit, "load"):
        programs.append(torch.jit.load(path.with_name("guesses-traced.pt")))
    for program in programs * 2:  # recorded, then replayed
        assert_close(program(*given), expected)


@pytest.mark.slow
@each_stored("patched-models.pt")
@torch.no_grad()
def test_pickled_patched_models(path):
    pytest.importorskip("transformers", "5.27.1", "an older one cannot open its own classes")
    for name, (model, report, inputs, logits) in torch.load(path, weights_only=False).items():
        assert_close(model(**inputs).logits, logits, msg=name)
        fastpe.hf.unpatch(model)
        if report.exact:  # The positions are so far that the model's own angles give other logits.
            assert (model(**inputs).logits - logits).abs().max() > 1e-4, name
        assert str(fastpe.hf.patch(model)).startswith(str(report))  # Its norms follow.


@each_stored("schemas.txt")
def test_operator_schemas_only_gain_optional_arguments(path):
    def described(schema):
        return [(each.name, str(each.real_type)) for each in schema.arguments]

    for text in path.read_text().splitlines():
        released = torch._C.parse_schema(text)
        now = getattr(torch.ops.fastpe, released.name.removeprefix("fastpe::")).default._schema
        count = len(released.arguments)
        assert described(now)[:count] == described(released)
        assert all(each.has_default_value() for each in now.arguments[count:])


@each_stored("operators-results.pt")
@pytest.mark.parametrize("kind", [pytest.param("traced", marks=needs_jit), "exported"])
@thorough_when(lambda g: (g["kind"] == "exported") != (g["path"].parent.name == "release-3342295"))
def test_saved_programs_of_every_operator(path, kind):
    if kind == "traced":
        program = torch.jit.load(path.with_name("operators-traced.pt"))
    else:
        program = torch.export.load(path.with_name("operators-exported.pt2")).module()
    for schema in path.with_name("schemas.txt").read_text().splitlines():
        assert schema.partition("(")[0].replace("::", ".") in program.code
    stored = torch.load(path)
    for _ in range(2):  # recorded, then replayed
        assert_close(list(program(*stored["inputs"])), stored["outputs"], rtol=0, atol=1e-12)
    looked_up = program(*(given := leaves(stored["inputs"])))[-4]  # the call with a padding_idx
    assert_close(torch.autograd.grad(looked_up.sum(), given[-2])[0], stored["padded"])


@each_stored("sizes-exported.pt2")
def test_an_exported_program_whose_arguments_follow_its_sizes(path):
    program = torch.export.load(path).module()
    for x in (torch.rand(2, 3, 5, 8), torch.rand(2, 6, 11, 8)):
        assert_close(program(x), FollowsSizes()(x))


@each_stored("benchmark.json")
def test_a_benchmark_report(path, capsys):
    assert main(["bench", "--show", str(path)]) == 0
    assert "fastpe (NumPy)" in capsys.readouterr().out
