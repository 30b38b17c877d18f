"""What `fastpe.nn.convert` takes and reports, and the calls that it adds to a module."""

import copy
import inspect
import pickle
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.testing import assert_close

import fastpe
from fastpe.nn import convert

from ..support.differentiable import needs_jit
from ..support.hand_written import (
    DIM,
    MAKERS,
    ROWS,
    SEQUENCE_FIRST,
    SINUSOIDAL,
    BatchFirst,
    Frozen,
    Model,
    NoDropout,
    PlainAttribute,
    Reversal,
    SequenceFirst,
    Trained,
    Translation,
    doing,
    reversed_gradient,
    table,
)
from ..support.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore:fastpe.nn.convert replaced nothing")
IDS = torch.arange(35).reshape(5, 7) % 9


def converted(module):
    assert convert(module).replaced
    return module


def operations(function, *inputs):
    with torch.profiler.profile() as profile:
        function(*inputs)
    return {each.key.removeprefix("aten::") for each in profile.key_averages()}


@pytest.mark.parametrize("name", MAKERS)
def test_the_kernel_does_all_the_arithmetic_and_the_module_stays(device, name):
    module, x = MAKERS[name]().to(device), torch.rand(5, 6, DIM, device=device)
    before = (
        type(module),
        list(module.state_dict()),
        inspect.signature(module.forward),
        repr(module),
    )
    converted(module)
    assert before == (
        type(module),
        list(module.state_dict()),
        inspect.signature(module.forward),
        repr(module),
    )
    arithmetic = {"add", "add_", "div", "dropout", "dropout_", *["mul"] * (name != "weighted")}
    assert not operations(module, x) & arithmetic
    assert not operations(module.forward, x) & arithmetic
    assert operations(MAKERS[name]().to(device), x) & arithmetic


@pytest.mark.parametrize("name", SINUSOIDAL)
def test_the_printed_call_builds_a_module_that_computes_the_same(name):
    make, arguments = SINUSOIDAL[name]
    report = convert(model := Model(make()))
    call = f"fastpe.nn.PositionalEncoding({arguments})"
    assert str(report) == f"pos: sped up, and computes what {call} does" and not report.left
    pasted = Model(eval(call, {"fastpe": fastpe}))
    pasted.load_state_dict(model.state_dict())
    assert_close(pasted.eval()(IDS), model.eval()(IDS))


def test_the_report_of_other_tables():
    model = nn.Sequential(*(MAKERS[name]() for name in ("trained", "weighted")))
    assert str(convert(model)).splitlines() == [
        "0: sped up, and computes what "
        "fastpe.nn.LearnedPositionalEncoding(40, 24, dropout=0.25) does",
        "1: sped up",
    ]


@pytest.mark.parametrize("width", [2, 3])
def test_narrow_tables(any_size, width):
    module, x = converted(BatchFirst(table(width=width)).eval()), torch.rand(2, 50, width)
    assert_close(module(x), x + table(50, width=width))


def test_outside_training_only_a_large_x_is_worth_the_kernel():
    module = converted(PlainAttribute().eval())
    for batch, is_fused in ((2, False), (600, True)):
        assert ("add" in operations(module, torch.zeros(batch, ROWS, DIM))) != is_fused


def test_a_module_that_adds_its_whole_table():
    module, x = converted(doing(lambda self, x: x + self.pe, table(7))), torch.rand(2, 7, DIM)
    assert "add" not in operations(module, x)
    assert_close(module(x), x + table(7))


POSITIONS = torch.tensor([[5, 0, 39], [3, 3, 1]])
#: Each has the length of x, the keywords, and the rows of the table that x must get.
EXTENDED = {
    "too long": (55, {}, lambda rows: rows[:55]),
    "offset": (3, {"offset": 4}, lambda rows: rows[4:7]),
    "far offset": (3, {"offset": 57}, lambda rows: rows[57:]),
    "offsets": (3, {"offset": torch.tensor([1, 50])}, lambda r: torch.stack([r[1:4], r[50:53]])),
    "positions": (3, {"positions": POSITIONS}, lambda rows: rows[POSITIONS]),
    "mask": (3, {"mask": POSITIONS > 2}, lambda rows: rows[:3] * (POSITIONS > 2)[..., None]),
}


@pytest.mark.parametrize("call", EXTENDED)
@pytest.mark.parametrize("name", ["sequence first", "plain attribute", "transposed", "branching"])
@pytest.mark.parametrize("hooked", [False, True])
def test_calls_that_the_original_does_not_take(name, call, hooked):
    (length, how, rows), module, seen = EXTENDED[call], converted(MAKERS[name]().eval()), []
    x, scale = torch.rand(2, length, DIM), 1
    if name == "plain attribute":
        module.scale = scale = 0.5
    expected = scale * x + rows(table(60))
    for layer in module.children() if hooked else ():
        layer.register_forward_hook(lambda _, inputs, __: seen.append(type(inputs[0])))
    if name in SEQUENCE_FIRST:
        x, expected = x.transpose(0, 1), expected.transpose(0, 1)
        how = {k: v.T if torch.is_tensor(v) and v.ndim == 2 else v for k, v in how.items()}
    assert_close(module(x, **how), expected)
    assert set(seen) <= {torch.Tensor}


def test_an_extended_call_has_fused_dropout_and_the_tables_dtype():
    module, x = converted(BatchFirst()), torch.full((2, 50, DIM), 4.0, dtype=torch.bfloat16)
    assert "dropout" not in operations(lambda: module(x, 3))
    got = module(x, 3)
    assert 0.2 < (got == 0).float().mean() < 0.3
    assert_close(got, (got != 0) * (x + table(53)[3:]) / 0.75)


def test_only_a_table_that_is_still_sinusoidal_is_continued():
    trained, edited = converted(Trained().eval()), converted(BatchFirst().eval())
    edited(torch.zeros(1, 41, DIM))
    edited.pe.data.normal_()
    for module in (trained, edited):
        got = module(torch.zeros(2, 3, DIM), positions=POSITIONS)
        assert_close(got, module.pe[0, POSITIONS])
        assert got.requires_grad == (module is trained)
        with pytest.raises(RuntimeError, match="must match the size"):
            module(torch.zeros(1, 41, DIM))
        with pytest.raises(IndexError, match="position 40 is outside"):
            module(torch.zeros(1, 3, DIM), offset=38)


def test_keywords_are_never_ignored():
    x, own = (
        torch.zeros(1, 2, DIM),
        lambda self, x, offset=0: x + self.pe[:, offset:][:, : x.size(1)],
    )
    assert_close(converted(doing(own))(x, offset=3)[0], table()[3:5])
    shifted = converted(doing(lambda self, x: x + self.pe[:, 1 : x.size(1) + 1]))
    for module, name in (
        (shifted, "offset"),
        (converted(BatchFirst()), "start"),
        (BatchFirst(), "mask"),
    ):
        with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
            module(x, **{name: 1})
    with pytest.raises(ValueError, match="did not return x plus its table"):
        converted(BatchFirst())(x[..., :1], offset=1)


def test_a_table_that_is_changed_after_its_use_is_an_error():
    def forward(self, x):
        y = x + self.rows(x)
        if len(x) == 7:
            self.pe.zero_()
        return y

    with pytest.raises(fastpe.BackendError, match="changed its rows in place"):
        converted(doing(forward))(torch.zeros(7, 2, DIM))


def test_checkpoints_and_optimizers_go_both_ways():
    old, new = Model(Frozen()), converted(Model(Frozen()))
    old.load_state_dict(new.state_dict())
    new.load_state_dict(old.state_dict())
    torch.optim.Adam(new.parameters()).load_state_dict(
        torch.optim.Adam(old.parameters()).state_dict()
    )
    new.load_state_dict({"embed.weight": old.embed.weight})
    assert_close(new(IDS), old(IDS))
    with pytest.raises(RuntimeError, match=r'Missing key.*"pe"'):
        converted(Trained()).load_state_dict({})


@pytest.mark.slow
@pytest.mark.parametrize("when", ["built", "loaded"])
def test_inside_a_pretrained_model(any_size, tmp_path, when):
    transformers = pytest.importorskip("transformers")

    class Pretrained(transformers.PreTrainedModel):
        config_class = transformers.BertConfig

        def __init__(self, config):
            super().__init__(config)
            self.inner = Model(BatchFirst())
            self.post_init()
            if when == "built":  # While a model loads, its table is on the meta device here.
                converted(self)

    model = converted(Pretrained(transformers.BertConfig())).eval()
    model.save_pretrained(tmp_path)
    loaded = Pretrained.from_pretrained(tmp_path)
    loaded = loaded if when == "built" else converted(loaded)
    assert "add" not in operations(loaded.inner, IDS)
    for ids in (IDS, IDS.repeat(1, 9)):
        assert_close(loaded.inner(ids), model.inner(ids))


def overwriting(self, x):
    x += self.rows(x)
    return x


def keeping(self, x):
    self.last = x
    return x + self.rows(x)


def having(**attributes):
    module = BatchFirst()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def after(change):
    change(module := BatchFirst())
    return module


def ignore(*_):
    return None


FORWARDS = {
    "only the table": (lambda s, x: s.rows(x), "does not return its input plus one table"),
    "a pair": (lambda s, x: (x + s.rows(x), s.rows(x)), "returns a tuple"),
    "another argument": (lambda s, x, step: x + s.rows(x), "takes (x, step)"),
    "a norm": (lambda s, x: functional.layer_norm(x + s.rows(x), [DIM]), "applies layer_norm"),
    "a far clamp": (lambda s, x: (x + s.rows(x)).clamp_(max=1e30), "applies clamp"),
    "a cast": (lambda s, x: x.float() + s.rows(x), "applies float"),
    "concatenation": (lambda s, x: torch.cat([x, s.rows(x).expand_as(x)], -1), "passes x to cat"),
    "a detached x": (lambda s, x: x.data + s.rows(x), "does not return its input"),
    "a reversed gradient": (lambda s, x: reversed_gradient(x) + s.rows(x), "changes the gradient"),
    "an autograd function": (lambda s, x: Reversal.apply(x + s.rows(x)), "uses apply"),
    "a test of type": (lambda s, x: torch.is_tensor(x) * x + s.rows(x), "uses is_tensor"),
    "in place": (overwriting, "overwrites its input"),
    "keeping x": (keeping, "keeps x"),
    "a product": (lambda s, x: x * s.rows(x), "applies mul"),
    "a scaled sum": (lambda s, x: 2 * (x + s.rows(x)), "applies mul"),
    "a small bias": (lambda s, x: x + s.rows(x) + 1e-5, "applies add"),
    "dropout first": (lambda s, x: s.dropout(x) + s.rows(x), "applies dropout"),
    "dropout twice": (lambda s, x: s.dropout(s.dropout(x + s.rows(x))), "applies dropout"),
    "torch's chance": (lambda s, x: x + s.rows(x) * (torch.rand(()) < 2), "random numbers"),
    "NumPy's chance": (lambda s, x: x + s.rows(x) * (np.random.rand() < 2), "random numbers"),
    "Python's chance": (lambda s, x: x + s.rows(x) * (random.random() < 2), "random numbers"),
    "images": (lambda s, x: x + s.pe[:, : x.size(3)], "raises IndexError"),
}
MODULES = {
    "a layer": (lambda: having(norm=nn.LayerNorm(DIM)), "also has norm, a LayerNorm"),
    "a lock": (lambda: having(lock=threading.Lock()), "cannot be copied"),
    "a wrapped forward": (lambda: having(forward=torch.neg), "its forward replaced"),
    "no table": (type("TimeEmbedding", (nn.Module,), {}), "no table"),
    "a parametrization": (
        lambda: parametrize.register_parametrization(
            type("PosEncoding", (BatchFirst,), {})(), "pe", nn.Identity()
        ),
        "also has parametrizations",
    ),
    "a child's hook": (
        lambda: after(lambda module: module.dropout.register_forward_hook(ignore)),
        "its dropout has hooks",
    ),
}


def assert_left(model, reason):
    def state():
        described = [(type(each), repr(vars(each))) for each in model.modules()]
        generators = torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state())
        return described, generators, random.getstate()

    before = state()
    with pytest.warns(UserWarning, match="replaced nothing: pos: left alone, since"):
        report = convert(model)
    assert not report.replaced and [each.module for each in report.left] == ["pos"]
    assert reason in report.left[0].reason
    assert state() == before


@pytest.mark.parametrize("name", FORWARDS)
def test_a_forward_that_does_more_is_left(name):
    assert_left(Model(doing(FORWARDS[name][0])), FORWARDS[name][1])


@pytest.mark.parametrize("name", MODULES)
def test_a_module_that_has_more_is_left(name):
    assert_left(Model(MODULES[name][0]()), MODULES[name][1])


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_a_hook_on_the_module_sees_only_real_calls(kind):
    model, seen = Model(BatchFirst()), []
    getattr(model.pos, f"register_{kind}_hook")(lambda _, given, *__: seen.append(type(given[0])))
    converted(model)(IDS).sum().backward()
    assert seen == [torch.Tensor]


def test_fused_dropout_can_be_turned_off():
    models, results = (BatchFirst(), converted(BatchFirst())), []
    models[1].fused_dropout = False
    for each in models:
        torch.manual_seed(0)
        results.append(each(torch.ones(2, 3, DIM)))
    assert torch.equal(*results)


@pytest.mark.slow
def test_a_converted_model_compiles_and_exports():
    torch.compiler.reset()
    model, x = converted(Model(PlainAttribute()).eval()), torch.rand(2, 3, DIM)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for ids in (IDS, IDS.repeat(1, 9)):
        assert_close(compiled(ids), model(ids))
        assert_close(torch.export.export(model, (ids,)).module()(ids), model(ids))
    model.pos.scale = 2
    assert_close(compiled(ids), model(ids))
    for each in (model.pos, converted(BatchFirst().eval())):
        compiled = torch.compile(each, fullgraph=True, backend="eager")
        assert_close(compiled(x, positions=POSITIONS), each(x, positions=POSITIONS))


@needs_jit
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_older_tracers_and_torchscript():
    model, x = converted(Model(SequenceFirst()).eval()), torch.rand(2, 3, DIM)
    for each in (torch.jit.script(model), torch.jit.trace(model, IDS[:2])):
        assert_close(each(IDS), model(IDS))
    module = converted(Trained().eval())  # fx cannot slice a buffer, converted or not.
    assert_close(torch.fx.symbolic_trace(module)(x), module(x))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dropping", [True, False])
def test_each_modules_mode_and_the_generator_are_kept(training, dropping):
    model = Model(BatchFirst()).train(training)
    model.pos.dropout.train(dropping)
    modes, state = [each.training for each in model.modules()], torch.get_rng_state()
    assert convert(model).replaced
    assert [each.training for each in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)
    assert (model(IDS) == 0).any() == dropping


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_callers_context_changes_nothing(context):
    model = Model(Frozen())
    with context():
        assert "scale=3.0" in str(convert(model))


def test_a_replica_reads_its_own_table():
    replica = converted(NoDropout())._replicate_for_data_parallel()
    replica.pos_table = torch.ones(1, ROWS, DIM)
    assert replica(torch.zeros(2, 3, DIM)).eq(1).all()


def test_a_converted_model_pickles_copies_and_converts_again():
    model, x = Model(Translation()).eval(), torch.rand(3, 2, DIM)
    report = convert(model)
    assert pickle.loads(pickle.dumps(report)) == report
    with warnings.catch_warnings(action="error"):
        assert convert(model) == report
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert torch.equal(other.pos(token_embedding=x, offset=2), model.pos(x, 2))


@pytest.mark.slow
@pytest.mark.thorough
def test_a_pickle_works_in_a_process_that_has_converted_nothing(tmp_path):
    torch.save(converted(NoDropout()), path := tmp_path / "model.pt")
    script = f"""
        import torch
        module = torch.load({str(path)!r}, weights_only=False)
        print(round(module(torch.zeros(1, 1, {DIM}), offset=1)[0, 0, 0].item(), 4))
    """
    assert run_python(script) == "0.8415"


def test_one_module_is_sped_up_while_another_is_left_and_the_rest_are_not_mentioned():
    class PositionwiseFeedForward(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.lazy = nn.Parameter(torch.rand(8, 8)), nn.UninitializedBuffer()
            self.sparse, self.zeros = torch.eye(8).to_sparse(), torch.zeros(8, 8)

    model = nn.Sequential(doing(overwriting), BatchFirst(), PositionwiseFeedForward())
    assert str(convert(model)).splitlines() == [
        "1: sped up, and computes what fastpe.nn.PositionalEncoding(dropout=0.25) does",
        "0: left alone, since it overwrites its input, which its caller may rely on",
    ]


def test_nothing_to_convert():
    with pytest.warns(UserWarning, match="found no hand-written positional encoding"):
        convert(nn.Linear(4, 4))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not dict"):
        convert({})
