"""Apart from the dropout mask and the last bit, a converted module does what the original would."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastpe.nn

from ..support.hand_written import DIM, MAKERS, ROWS, SEQUENCE_FIRST, BatchFirst, Growing

pytestmark = pytest.mark.usefixtures("any_size")


def _set(name, value):
    return lambda module: setattr(module, name, copy.deepcopy(value))


def _each_table(change):
    def apply(module):
        for each in (*vars(module).values(), *module.buffers(), *module.parameters()):
            if torch.is_tensor(each) and each.ndim > 1 and each.is_leaf:
                change(each.data)

    return apply


def _without_dropout(module):
    for each in (module, *module.children()):
        each.p = 0.0
    module.train()


def _hook(module):
    for each in module.children():
        each.register_forward_hook(lambda _layer, _inputs, output: output.sin())


CHANGES = {
    "no dropout": _without_dropout,
    "a new scale": lambda m: hasattr(m, "scale") and setattr(m, "scale", m.scale * -0.3),
    "another layer": _set("dropout", nn.Tanh()),
    "no layer": _set("dropout", nn.Identity()),
    "a hook": _hook,
    "an edited table": _each_table(lambda table: table[..., 3].add_(1)),
    "a new table": lambda m: setattr(
        m, "pe", nn.Parameter(torch.linspace(0, 1, DIM).repeat(1, 9, 1))
    ),
    "a replaced method": lambda m: setattr(m, "rows", lambda x: torch.ones(x.shape[1:])),
    "frozen": lambda m: m.requires_grad_(False),
    "double": nn.Module.double,
    **{mode: _set("mode", mode) for mode in ("keeps", "reverses", "looks", "pair")},
}
INPUTS = {
    "usual": lambda x: x,
    "one channel": lambda x: x[..., :1],
    "too narrow": lambda x: x[..., :5],
    "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "gapped": lambda x: x.repeat(1, 1, 2)[..., :DIM],
    "channels first": lambda x: x.mT.contiguous().mT,
    "expanded": lambda x: x[:1].expand_as(x),
    "no batch": lambda x: x[0],
    "four axes": lambda x: x[:, :, None].expand(-1, -1, x.shape[1], -1) * 1,
    "empty": lambda x: x[:0],
    "bfloat16": lambda x: x.bfloat16(),
    "integers": lambda x: x.long(),
}


def _observed(module, x, form):
    """Return the results, the gradients and the module's state after a call, or the error."""
    x = x.clone().requires_grad_()
    try:
        result = module(form(x))
    except Exception as error:
        return type(error), str(error)
    results = list(result) if isinstance(result, tuple) else [result]
    leaves = [x, *(each for each in module.parameters() if each.requires_grad)]
    gradients = results[0].requires_grad and torch.autograd.grad(
        results[0], leaves, torch.ones_like(results[0]).cumsum(-1), allow_unused=True
    )
    state = {k: v for k, v in vars(module).items() if torch.is_tensor(v) or type(v) is int}
    # The stride of an axis of size 1 means nothing.
    strides = [s for s, n in zip(results[0].stride(), results[0].shape, strict=True) if n > 1]
    return [results, gradients, state, module.state_dict(), strides * (results[0].numel() > 0)]


def _compare(modules, x, form):
    ours, theirs = (_observed(each, x, form) for each in modules)
    if isinstance(theirs, tuple):
        assert ours == theirs
    else:
        narrow = form(x).dtype == torch.bfloat16
        last_bit = {"rtol": 2**-7, "atol": 2**-6} if narrow else {"rtol": 1e-6, "atol": 1e-6}
        assert_close(ours, theirs, **last_bit)


def _twins(name):
    original = MAKERS[name]().eval()
    converted = copy.deepcopy(original)
    assert fastpe.nn.convert(converted).replaced
    return converted, original


@pytest.mark.parametrize("name", MAKERS)
def test_every_kind_of_input(name):
    modules = _twins(name)
    for form in INPUTS.values():
        _compare(modules, torch.rand(3, 4, DIM), form)


@pytest.mark.parametrize("seed", range(120))
def test_random_modules_inputs_and_changes(seed):
    chance = random.Random(seed)
    name = chance.choice([*MAKERS, *["branching"] * 5])
    modules = _twins(name)
    for change in chance.sample(list(CHANGES.values()), 4):
        for each in modules:
            change(each)
        for form in ("usual", chance.choice(list(INPUTS))):
            lengths = [1, 2, 17, ROWS, *[ROWS + 9] * (name == "growing")]
            tokens = chance.choice([1, 2, 7]), chance.choice(lengths)
            x = torch.rand(*tokens[:: -1 if name in SEQUENCE_FIRST else 1], DIM) - 0.5
            # A converted module takes an x beyond its table, which an original may fail on.
            if form != "transposed" or max(tokens) <= ROWS:
                _compare(modules, x, INPUTS[form])


@pytest.mark.parametrize("name", MAKERS)
def test_in_training_each_element_is_dropped_or_has_the_originals_value(name):
    converted, original = _twins(name)
    x = torch.full((30, 30, DIM), 9.0, requires_grad=True)
    rate = 0.25 * (original.train()(x) == 0).any().item()
    got, expected = converted.train()(x), original.eval()(x)
    assert abs((got == 0).float().mean() - rate) < 0.02
    expected = expected * (got != 0) / (1 - rate)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(each, x, x) for each in (got, expected)))


def test_autocast_keeps_a_float32_stream():
    models = [nn.Sequential(nn.Linear(DIM, DIM), each) for each in _twins("plain attribute")]
    models[1][0], x = models[0][0], torch.rand(2, 5, DIM)
    with torch.autocast("cpu"):
        ours, theirs = (each(x) for each in models)
    assert ours.dtype == torch.float32 and torch.equal(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_call_in_which_the_table_grows_keeps_its_mask(reentrant):
    fastpe.nn.convert(module := Growing())
    x = torch.full((2, ROWS + 5, DIM), 9.0, requires_grad=True)
    result = checkpoint(lambda x: module(x).square(), x, use_reentrant=reentrant)
    result.sum().backward()
    assert torch.equal(x.grad == 0, result == 0) and (result == 0).any()


def test_a_change_of_the_class_or_of_a_global_counts(monkeypatch):
    modules = _twins("batch first")
    monkeypatch.setattr(BatchFirst, "rows", lambda self, x: -self.pe[:, -x.size(1) :])
    _compare(modules, torch.rand(3, 4, DIM), INPUTS["usual"])
    monkeypatch.setattr(nn.functional, "dropout", lambda x, *_: x.exp())
    _compare(modules, torch.rand(3, 4, DIM), INPUTS["usual"])
