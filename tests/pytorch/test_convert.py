"""fastpe.nn.convert, on modules of the kinds that people write by hand."""

import copy
import math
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
from fastpe.nn import PositionalEncoding, convert

ROWS, DIM = 40, 24
pytestmark = pytest.mark.filterwarnings("ignore:fastpe.nn.convert replaced nothing")


def table(rows=ROWS, base=10000.0, halves=False):
    rates = torch.exp(torch.arange(0, DIM, 2) * -math.log(base) / DIM)
    angles = torch.arange(rows)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], 1 if halves else 2).flatten(1)


class BatchFirst(nn.Module):
    def __init__(self, values=None):
        super().__init__()
        self.d_model, self.dropout = DIM, nn.Dropout(0.25)
        self.register_buffer("pe", (table() if values is None else values)[None])

    def rows(self, x):
        return self.pe[:, : x.size(1)]

    def forward(self, x):
        return self.dropout(x + self.rows(x).requires_grad_(False))


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.25)
        self.register_buffer("pe", table(5000)[:, None])

    def forward(self, x):
        return self.dropout(x + self.pe[: x.size(0)])


class Translation(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.25, inplace=True)
        self.register_buffer("pos_embedding", table()[:, None])

    def forward(self, token_embedding):
        return self.drop(token_embedding + self.pos_embedding[: token_embedding.size(0), :])


class NoDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("pos_table", table()[None])

    def forward(self, x):
        return x + self.pos_table[:, : x.size(1)].clone().detach()


class PlainAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoding, self.dropout = table(), 0.25

    def forward(self, x):
        x = x * math.sqrt(DIM) + self.encoding[: x.shape[1]].to(x.device)
        return functional.dropout(x, self.dropout, self.training)


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(table()[None], requires_grad=False)
        self.scale = torch.tensor([3.0])

    def forward(self, x):
        return torch.add(self.scale.to(x.device) * x, self.weight[:, : x.size(-2)].type_as(x))


def doing(forward, values=None):
    """A `BatchFirst` with another `forward`."""
    return type("Variant", (BatchFirst,), {"forward": forward})(values)


def scaled_then_added_in_place(self, x):
    x = x * 2
    x += self.rows(x)
    return x


def transposed(self, x):
    return self.dropout(x.transpose(0, 1) + self.pe[:, : len(x)]).transpose(0, 1)


class Model(nn.Module):
    def __init__(self, pos):
        super().__init__()
        self.embed, self.pos = nn.Embedding(9, DIM), pos

    def forward(self, ids):
        return self.pos(self.embed(ids))


IDS = torch.arange(35).reshape(5, 7) % 9
REPLACED = {
    "batch first": (BatchFirst, "dropout=0.25, "),
    "sequence first": (SequenceFirst, "dropout=0.25, batch_first=False, "),
    "pos_embedding": (Translation, "dropout=0.25, batch_first=False, "),
    "pos_table": (NoDropout, ""),
    "plain attribute": (PlainAttribute, "scale=24**0.5, dropout=0.25, "),
    "frozen parameter": (Frozen, "scale=3.0, "),
    "another encoding": (
        lambda: BatchFirst(table(base=500.0, halves=True)),
        "fastpe.Sinusoidal(base=500.0, layout='halves'), dropout=0.25, ",
    ),
    "in place on its own product": (lambda: doing(scaled_then_added_in_place), "scale=2.0, "),
    "transposed": (lambda: doing(transposed), "dropout=0.25, batch_first=False, "),
    "one length": (lambda: doing(lambda self, x: x + self.pe, table(7)), ""),
}


@pytest.mark.parametrize("name", REPLACED)
def test_the_replacement_gives_the_same_results_and_gradients(device, name):
    make, arguments = REPLACED[name]
    old, ids = Model(make()).to(device).eval(), IDS.to(device)
    new = copy.deepcopy(old)
    report = convert(new)
    call = f"fastpe.nn.PositionalEncoding({arguments.removesuffix(', ')})"
    assert str(report) == f"pos: replaced by {call}" and not report.left
    assert type(new.pos) is PositionalEncoding and not new.pos.state_dict()
    results = [model(ids) for model in (old, new)]
    assert_close(*results)
    sum(each.square().sum() for each in results).backward()
    assert_close(new.embed.weight.grad, old.embed.weight.grad)


@pytest.mark.parametrize("name", REPLACED)
def test_the_pasted_call_is_the_same_module_and_both_load_old_checkpoints(name):
    model = Model(REPLACED[name][0]())
    checkpoint = copy.deepcopy(model.state_dict())
    pasted = Model(eval(convert(model).replaced[0].call, {"fastpe": fastpe}))
    with warnings.catch_warnings(action="error"):
        model.load_state_dict(checkpoint)
    # This table's shape suggests the wrong axis, and only the converted module knows better.
    with warnings.catch_warnings(action="ignore" if name == "transposed" else "error"):
        pasted.load_state_dict(checkpoint)
    pasted.load_state_dict(model.state_dict())
    assert pasted.pos.extra_repr() == model.pos.extra_repr()
    results = []
    for each in (model, pasted):
        torch.manual_seed(0)
        results.append(each(IDS))
    assert torch.equal(*results)


@pytest.mark.parametrize("strict", [True, False])
def test_another_table_under_the_old_key_is_an_error(strict):
    module = Translation()
    convert(module)
    with pytest.raises(RuntimeError, match="pos_embedding is not this module's encoding"):
        module.load_state_dict({"pos_embedding": table(base=99.0)[:, None]}, strict=strict)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_in_another_dtype(dtype):
    model = Model(BatchFirst()).to(dtype).eval()
    checkpoint, expected = copy.deepcopy(model.state_dict()), model(IDS)
    assert convert(model).replaced
    model.load_state_dict(checkpoint)
    # The old table was made in float32, and then rounded to the dtype.
    rounding = max(torch.finfo(dtype).eps, 1e-6)
    assert_close(model(IDS), expected, atol=rounding, rtol=rounding)


def overwriting(self, x):
    x += self.rows(x)
    return x


def counting(self, x):
    self.d_model += 1
    return x + self.rows(x)


def growing(self, x):
    if x.size(1) > self.pe.size(1):
        self.pe = table(x.size(1), base=50.0)[None]
    return x + self.rows(x)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


def having(**attributes):
    module = BatchFirst()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def after(change):
    change(module := BatchFirst())
    return module


def with_row(row, value):
    values = table(5000)
    values[row] = value
    return BatchFirst(values)


def ignore(*_):
    return None


GAIN = nn.Parameter(torch.ones(()))
NOT_OURS = "its result is not dropout"
FORWARDS = {
    "only the table": (lambda s, x: s.rows(x), "does not add its table"),
    "a pair": (lambda s, x: (x + s.rows(x), s.rows(x)), "returns a tuple"),
    "another argument": (lambda s, x, step=0: x + s.rows(x), "takes (x, step=0)"),
    "any arguments": (lambda s, *xs: xs[0] + s.rows(xs[0]), "takes (*xs)"),
    "a norm": (lambda s, x: functional.layer_norm(x + s.rows(x), [DIM]), "applies layer_norm"),
    "a far clamp": (lambda s, x: (x + s.rows(x)).clamp(max=1e30), "applies clamp"),
    "a borrowed gain": (lambda s, x: GAIN * x + s.rows(x), "trainable tensor from elsewhere"),
    "a cast": (lambda s, x: x.float() + s.rows(x), "applies float"),
    "concatenation": (lambda s, x: torch.cat([x, s.rows(x).expand_as(x)], -1), "applies cat"),
    "a detached x": (lambda s, x: x.data + s.rows(x), "applies data"),
    "a reversed gradient": (lambda s, x: Reversal.apply(x) + s.rows(x), "changes the gradient"),
    "truncation": (lambda s, x: (x[:, :ROWS] if x.size(1) > ROWS else x) + s.rows(x), "getitem"),
    "in place": (overwriting, "overwrites its input"),
    "a counter": (counting, "changes its own attributes"),
    "a growing table": (growing, "changes its own attributes"),
    "a product": (lambda s, x: x * s.rows(x), NOT_OURS),
    "a square": (lambda s, x: x * x + x + s.rows(x), NOT_OURS),
    "a small bias": (lambda s, x: x + s.rows(x) + 1e-5, NOT_OURS),
    "a scaled table": (lambda s, x: x + 0.5 * s.rows(x), NOT_OURS),
    "a shifted table": (lambda s, x: x + s.pe[:, 1 : x.size(1) + 1], NOT_OURS),
    "the last rows": (lambda s, x: x + s.pe[:, -x.size(1) :], NOT_OURS),
    "a cropped width": (lambda s, x: x + s.rows(x)[..., : x.size(2)], NOT_OURS),
    "a wider result": (lambda s, x: x + s.rows(x).double(), NOT_OURS),
    "wrapping round": (lambda s, x: x + s.pe[:, torch.arange(x.size(1)) % ROWS], NOT_OURS),
    "special when long": (lambda s, x: x * (1 + (x.size(1) > 30)) + s.rows(x), NOT_OURS),
    "special for one token": (lambda s, x: x + s.rows(x) * (x.size(1) > 1), NOT_OURS),
    "special in training": (lambda s, x: x + s.rows(x) * (1 + s.training), "in training mode"),
    "dropout first": (lambda s, x: s.dropout(x) + s.rows(x), "in training mode"),
    "dropout of the table": (lambda s, x: x + s.dropout(s.rows(x)), "other than the sum"),
    "dropout twice": (lambda s, x: s.dropout(s.dropout(x + s.rows(x))), "more than once"),
    "dropout always": (lambda s, x: functional.dropout(x + s.rows(x), 0.1), "in eval mode too"),
    "channel dropout": (lambda s, x: functional.dropout1d(x + s.rows(x)), "random numbers"),
    "torch's chance": (lambda s, x: x + s.rows(x) * (torch.rand(()) < 2), "random numbers"),
    "NumPy's chance": (lambda s, x: x + s.rows(x) * (np.random.rand() < 2), "random numbers"),
    "Python's chance": (lambda s, x: x + s.rows(x) * (random.random() < 2), "random numbers"),
    "images": (lambda s, x: x + s.pe[:, : x.size(3)], "raises IndexError"),
}
MODULES = {
    "a layer": (lambda: having(norm=nn.LayerNorm(DIM)), "also has norm, a LayerNorm"),
    "a learned scale": (lambda: having(alpha=nn.Parameter(torch.ones(1))), "alpha is trainable"),
    "a learned table": (lambda: having(pe=nn.Parameter(table()[None])), "pe is trainable"),
    "more state": (lambda: having(step=nn.Buffer(torch.zeros(1))), "also holds step"),
    "two tables": (lambda: having(other=table()), "more than one"),
    "a padding row": (lambda: with_row(0, 0.0), "row 0, column 1"),
    "an edited row": (lambda: with_row(100, 0.5), "only the first rows"),
    "an edited last row": (lambda: with_row(4999, 0.5), "row 4999"),
    "a lock": (lambda: having(lock=threading.Lock()), "cannot be copied"),
    "a wrapped forward": (lambda: having(forward=torch.neg), "its forward replaced"),
    "its own train": (lambda: type("Own", (BatchFirst,), {"train": ignore})(), "defines train"),
    "slots": (lambda: type("Own", (BatchFirst,), {"__slots__": ["a"]})(), "defines __slots__"),
    "a parametrization": (
        lambda: parametrize.register_parametrization(
            type("PosEncoding", (BatchFirst,), {})(), "pe", nn.Identity()
        ),
        "also has parametrizations",
    ),
    "meta": (lambda: type("PosEncoding", (BatchFirst,), {})().to("meta"), "meta device"),
    "a random table": (
        lambda: type("PosEncoding", (BatchFirst,), {})(torch.rand(ROWS, DIM)),
        "no sinusoidal table",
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


@pytest.mark.parametrize(
    "kind",
    [
        *("forward", "forward_pre", "full_backward", "full_backward_pre"),
        *("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"),
    ],
)
def test_a_module_with_a_hook_is_left(kind):
    model = Model(BatchFirst())
    handle = getattr(model.pos, f"register_{kind}_hook")(lambda *_: pytest.fail("the hook ran"))
    assert_left(model, "it has hooks")
    handle.remove()
    assert convert(model).replaced


def through_an_alias(self):
    pos = self.pos
    return pos.pe


def assigning(self):
    self.pos.d_model = 3


@pytest.mark.parametrize(
    ("method", "name"),
    [
        (lambda self: self.pos.pe, "pe"),
        (through_an_alias, "pe"),
        (property(lambda self: [each.pe for each in [self.pos]]), "pe"),
        (torch.no_grad()(lambda self: self.pos.pe), "pe"),
        (lambda self: getattr(self.pos, "pe", None), "pe"),
        (lambda self, x: self.pos.rows(x), "rows"),
        (lambda self: isinstance(self.pos, BatchFirst), "BatchFirst"),
        (assigning, "d_model"),
    ],
)
def test_a_module_whose_parent_uses_more_than_a_call_is_left(method, name):
    parent = type("Parent", (Model,), {"method": method})(BatchFirst())
    assert_left(parent, f"may rely on {name}")


def test_a_module_whose_method_is_held_is_left():
    model = Model(BatchFirst())
    model.add = model.pos.forward
    assert_left(model, "Model.add holds one of its methods")


def test_plain_attributes_the_dropout_layer_and_the_inputs_name_are_kept():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.pe, self.other = BatchFirst(), Translation()

        def forward(self, x):
            x = self.pe(x=x * self.pe.d_model * self.pe.dropout.p)
            return self.other(token_embedding=x)

    model, x = Parent().eval(), torch.rand(2, 3, DIM)
    expected, layer = model(x), model.other.drop
    assert len(convert(model).replaced) == 2 and model.other.dropout is layer
    assert_close(model(x), expected)
    assert_close(torch.fx.symbolic_trace(model)(x), expected)


@pytest.mark.slow
def test_a_converted_model_compiles_and_exports():
    model = Model(Translation()).eval()
    expected = model(IDS)
    assert convert(model).replaced
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(IDS), expected)
    assert_close(torch.export.export(model, (IDS,)).module()(IDS), expected)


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


def test_a_shared_module_stays_shared_and_loads_under_each_name():
    pos = Translation()
    model = nn.ModuleDict({"source": Model(pos), "target": Model(pos)})
    model.plain_list, checkpoint = [pos], copy.deepcopy(model.state_dict())
    assert [each.module for each in convert(model).replaced] == ["source.pos"]
    assert model.source.pos is model.target.pos is model.plain_list[0]
    assert type(model.target.pos) is PositionalEncoding
    assert not model.load_state_dict(checkpoint).unexpected_keys


def test_the_model_may_be_the_encoding_itself():
    module = BatchFirst()
    assert str(convert(module)).startswith("the model itself: replaced by")
    assert type(module) is PositionalEncoding


def test_a_converted_model_pickles_copies_and_converts_again():
    model, x = Model(Translation()).eval(), torch.rand(3, 2, DIM)
    checkpoint, report = copy.deepcopy(model.state_dict()), convert(model)
    assert pickle.loads(pickle.dumps(report)) == report
    with warnings.catch_warnings(action="error"):
        assert str(convert(model)) == "found no hand-written positional encoding"
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        other.load_state_dict(checkpoint)
        assert torch.equal(other.pos(token_embedding=x), model.pos(x))


def test_one_module_is_replaced_while_another_is_left_and_the_rest_are_not_mentioned():
    class PositionwiseFeedForward(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.lazy = nn.Parameter(torch.rand(8, 8)), nn.UninitializedBuffer()
            self.sparse, self.zeros = torch.eye(8).to_sparse(), torch.zeros(8, 8)

    model = nn.Sequential(doing(overwriting), BatchFirst(), PositionwiseFeedForward())
    assert str(convert(model)).splitlines() == [
        "1: replaced by fastpe.nn.PositionalEncoding(dropout=0.25)",
        "0: left alone, since it overwrites its input, which its caller may rely on",
    ]


def test_nothing_to_convert():
    with pytest.warns(UserWarning, match="found no hand-written positional encoding"):
        convert(nn.Linear(4, 4))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not dict"):
        convert({})
