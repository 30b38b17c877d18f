"""fastpe.nn."""

import copy
import math
import pickle
import re
import warnings

import pytest
import torch
from torch.testing import assert_close

import fastpe
from fastpe import nn

from ..support.marks import thorough_for
from ..support.processes import run_python


class Tutorial(torch.nn.Module):
    """The usual hand-written module, with its table in a buffer."""

    def __init__(self, shape=(5000, 1, 32), base=10000.0):
        super().__init__()
        angles = torch.arange(5000)[:, None] * torch.exp(
            torch.arange(0, 32, 2) * (-math.log(base) / 32)
        )
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).reshape(shape))


def _modules():
    x, ids, points = torch.rand(2, 5, 8), torch.randint(9, (2, 5)), torch.rand(7, 3)
    return {
        "sinusoidal": (nn.PositionalEncoding("whisper", scale=2), [x]),
        "learned": (nn.LearnedPositionalEncoding(9, 8), [x]),
        "embedding": (nn.PositionalEmbedding(9, 8, padding_idx=0), [ids]),
        "learned-embedding": (nn.PositionalEmbedding(9, 8, max_length=6), [ids]),
        "rotary": (
            nn.RotaryEmbedding(fastpe.Rotary(scaling={"type": "linear", "factor": 2})),
            [x, x],
        ),
        "random": (nn.RandomFourierFeatures(3, 9, 10.0), [points]),
        "trainable": (nn.RandomFourierFeatures(3, 8, 10.0, trainable=True), [points]),
        "fourier": (nn.FourierEmbedding(fastpe.power2_weights, 3, 11), [points]),
        "nerf": (nn.NerfEncoding(3, 4, convention="shap-e"), [points]),
    }


@pytest.mark.parametrize("name", _modules())
def test_modules_pickle_copy_and_reload(device, name):
    torch.manual_seed(0)
    module, inputs = _modules()[name]
    module, inputs = module.to(device), [each.to(device) for each in inputs]
    expected = module(*inputs)
    torch.manual_seed(1)
    rebuilt = _modules()[name][0].to(device)
    rebuilt.load_state_dict(module.state_dict())
    for other in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module), rebuilt):
        assert_close(other(*inputs), expected, atol=0, rtol=0)
    assert type(module).__name__ in repr(module)
    if hasattr(module, "out_dim"):
        assert expected.shape[-1] == module.out_dim


@pytest.mark.parametrize("name", ["sinusoidal", "rotary", "random", "trainable", "fourier", "nerf"])
@thorough_for("nerf", "trainable")
def test_casting_to_bfloat16_degrades_no_frequency(name):
    module, inputs = _modules()[name]
    expected, parent = module(*inputs), torch.nn.Sequential(module)
    parent.to(torch.bfloat16)
    assert module(*(each.bfloat16() for each in inputs))[0].dtype == torch.bfloat16
    assert_close(module(*inputs), expected, atol=0, rtol=0)
    parent.half().float()
    assert_close(module(*inputs), expected, atol=0, rtol=0)


def test_sequence_first_dropout_and_no_state():
    x, module = torch.rand(50, 3, 8), nn.PositionalEncoding(scale=3, dropout=0.5, batch_first=False)
    expected = fastpe.add_positional(x, scale=3, seq_axis=0, offset=4)
    dropped = module(x, offset=4)
    assert 0.4 < (dropped == 0).float().mean() < 0.6
    assert_close(dropped, 2 * expected * (dropped != 0))
    assert_close(module.eval()(x, offset=4), expected)
    assert not module.state_dict()


def _with_dropout(name, **options):
    """A module with dropout, its input, and the function that it stands for."""
    if name == "embedding":
        module = nn.PositionalEmbedding(9, 8, padding_idx=0, dropout=0.5, **options)
        ids = torch.arange(60).reshape(3, 20) % 9
        return module, ids, lambda **more: fastpe.embed(ids, module.weight, **more)
    x = torch.rand(3, 20, 8)
    if name == "learned":
        module = nn.LearnedPositionalEncoding(20, 8, dropout=0.5, **options)
        return module, x, lambda **more: fastpe.add_positional(x, module.weight, **more)
    module = nn.PositionalEncoding(dropout=0.5, **options)
    return module, x, lambda **more: fastpe.add_positional(x, **more)


def _seeded(function):
    torch.manual_seed(0)
    return function()


each_with_dropout = pytest.mark.parametrize("name", ["sinusoidal", "learned", "embedding"])


@each_with_dropout
def test_unfused_and_from_an_old_pickle_the_masks_are_pytorchs(name):
    module, x, function = _with_dropout(name, fused_dropout=False)
    expected = _seeded(lambda: torch.nn.functional.dropout(function(), 0.5))
    assert torch.equal(_seeded(lambda: module(x)), expected)
    del module.fused_dropout
    old = pickle.loads(pickle.dumps(module))
    assert torch.equal(_seeded(lambda: old(x)), expected) and "fused_dropout=False" in repr(old)


@each_with_dropout
def test_by_default_dropout_is_the_functions_and_follows_the_layer(name):
    module, x, function = _with_dropout(name)
    assert torch.equal(_seeded(lambda: module(x)), _seeded(lambda: function(dropout=0.5)))
    assert not torch.equal(module(x), module(x))
    module.eval().dropout.train().p = 0.25
    assert torch.equal(_seeded(lambda: module(x)), _seeded(lambda: function(dropout=0.25)))


@each_with_dropout
def test_fused_dropout_survives_an_fx_trace(name):
    module, x, function = _with_dropout(name, fused_dropout=True)
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module)))
    assert torch.equal(_seeded(lambda: traced(x)), _seeded(lambda: module(x)))
    assert not torch.equal(traced(x), traced(x))
    assert torch.equal(traced.eval()(x), function())


@each_with_dropout
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_dropout_layer_with_a_hook_is_called(name, training, kind):
    (module, x, function), calls = _with_dropout(name), []
    x.requires_grad_(x.is_floating_point())
    hook = getattr(module.train(training).dropout, f"register_{kind}_hook")
    with hook(lambda *_: calls.append(kind)):
        (got := _seeded(lambda: module(x))).sum().backward()
    expected = _seeded(lambda: torch.nn.functional.dropout(function(), 0.5, training))
    assert calls == [kind] and torch.equal(got, expected)
    assert torch.equal(_seeded(lambda: module(x)), _seeded(lambda: function(dropout=training / 2)))


@each_with_dropout
def test_an_unfused_layer_follows_its_own_mode(name):
    module, x, function = _with_dropout(name, fused_dropout=False)
    module.eval().dropout.train()
    expected = _seeded(lambda: torch.nn.functional.dropout(function(), 0.5))
    assert torch.equal(_seeded(lambda: module(x)), expected)


def test_fused_dropout_gives_the_padding_row_no_gradient():
    module, ids, function = _with_dropout("embedding", fused_dropout=True)
    _seeded(lambda: module(ids)).sum().backward()
    (expected,) = torch.autograd.grad(_seeded(lambda: function(dropout=0.5)).sum(), module.weight)
    assert not module.weight.grad[0].any() and expected[0].any()
    assert_close(module.weight.grad[1:], expected[1:])


@each_with_dropout
def test_a_layer_that_is_switched_off_draws_nothing(name):
    module, x, function = _with_dropout(name, fused_dropout=True)
    state = torch.get_rng_state()
    module.dropout.eval()
    assert torch.equal(module(x), function())
    module.dropout.train().p = 0.0
    assert torch.equal(module(x), function()) and torch.equal(torch.get_rng_state(), state)


@each_with_dropout
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("layer", [torch.nn.Identity(), torch.nn.Dropout1d(0.5)])
def test_another_module_in_place_of_dropout_is_called(name, fused, layer):
    module, x, function = _with_dropout(name, fused_dropout=fused)
    module.dropout = layer
    assert torch.equal(_seeded(lambda: module(x)), _seeded(lambda: layer(function())))


@pytest.mark.parametrize("shape", [(5000, 1, 32), (1, 5000, 32), (5000, 32)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_tutorial_checkpoint_loads_strictly(shape, dtype):
    checkpoint = torch.nn.Sequential(Tutorial(shape).to(dtype)).state_dict()
    module = nn.PositionalEncoding(batch_first=shape[1] != 1)
    with warnings.catch_warnings(action="error"):
        result = torch.nn.Sequential(module).load_state_dict(checkpoint)
    assert (result.missing_keys, result.unexpected_keys, list(checkpoint)) == ([], [], ["0.pe"])


@pytest.mark.parametrize("strict", [True, False])
def test_a_table_that_is_another_encoding_is_an_error(strict):
    tuned = Tutorial().pe + 1e-3 * torch.randn(5000, 1, 32)
    for encoding, table in (
        (None, Tutorial(base=9990).pe),
        ("marian", Tutorial().pe),
        (None, tuned),
    ):
        with pytest.raises(RuntimeError, match="pe is not this module's encoding: row"):
            nn.PositionalEncoding(encoding).load_state_dict({"pe": table}, strict=strict)


@pytest.mark.parametrize("key", ["pe", "pos_embedding"])
@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("strict", [True, False])
def test_a_sequence_first_table_needs_batch_first_to_be_stated(key, where, strict):
    checkpoint = {key: Tutorial((5000, 1, 32)).pe.to(where)}
    with pytest.raises(RuntimeError, match=f"{key} has shape .* batch_first=False"):
        nn.PositionalEncoding().load_state_dict(checkpoint, strict)
    for first in (True, False):
        assert not any(nn.PositionalEncoding(batch_first=first).load_state_dict(checkpoint, strict))


def test_checking_a_table_needs_no_kernel(tmp_path):
    script = """
        import sys, torch, fastpe
        for encoding in (None, fastpe.Grid((5, 10))):
            table = torch.tensor(fastpe.reference.encode(50, 16, encoding)).float()
            fastpe.nn.PositionalEncoding(encoding).load_state_dict({"pe": table})
        print("llvmlite" in sys.modules)
    """
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path) == "False"


def test_under_another_name_only_a_table_of_the_encoding_is_dropped():
    table = Tutorial((5000, 32)).pe
    checkpoint = {"0.pos_table": table, "0.weight": table + 1, "0.step": torch.tensor(3)}
    result = torch.nn.Sequential(nn.PositionalEncoding()).load_state_dict(checkpoint, strict=False)
    assert result.unexpected_keys == ["0.weight", "0.step"]

    owner = nn.PositionalEncoding()
    owner.register_buffer("own", torch.zeros_like(table))
    owner.load_state_dict({"own": table})
    assert torch.equal(owner.own, table)


@pytest.mark.parametrize("encoding", [None, fastpe.Grid((50, 100))])
@pytest.mark.parametrize("row", [0, 4095, 4096, 4999])
def test_every_piece_of_a_long_table_is_checked(encoding, row):
    module = nn.PositionalEncoding(encoding)
    table = fastpe.encode(5000, 32, encoding, dtype=torch.float32)
    module.load_state_dict({"pe": table})
    table[row, 7] += 0.01
    with pytest.raises(RuntimeError, match=f"row {row}, column 7 holds"):
        module.load_state_dict({"pe": table})


@pytest.mark.parametrize(
    ("args", "named", "remedy"),
    [
        ((64,), {}, ""),
        ((64, 0.1), {}, "dropout=0.1"),
        ((64, 5000, 0.2), {}, "dropout=0.2"),
        ((64,), {"dropout": 0.1, "max_len": 99}, "dropout=0.1"),
        ((), {"d_model": 64, "batch_first": False}, "batch_first=False"),
        (("whisper", 0.1), {}, "'whisper', dropout=0.1"),
    ],
)
def test_the_tutorials_arguments_are_answered_with_ours(args, named, remedy):
    with pytest.raises(TypeError, match=re.escape(f"Write PositionalEncoding({remedy}),")):
        nn.PositionalEncoding(*args, **named)


def test_padding_idx_behaves_as_in_nn_embedding(device):
    ours = nn.PositionalEmbedding(9, 8, padding_idx=-1, scale=2, device=device)
    theirs = torch.nn.Embedding(9, 8, padding_idx=-1, device=device)
    theirs.load_state_dict(ours.state_dict())
    ids = torch.tensor([[8, 8, 1, 2, 1]], device=device)
    got, expected = ours(ids), 2 * theirs(ids) + fastpe.encode(torch.arange(5, device=device), 8)
    assert_close(got, expected)
    (got.square().sum() + expected.square().sum()).backward()
    assert_close(ours.weight.grad, theirs.weight.grad)
    assert not ours.weight[8].any() and not ours.weight.grad[8].any()


def test_features_are_fixed_unless_trainable():
    assert not list(nn.RandomFourierFeatures(2, 8, 1.0).parameters())
    module = nn.RandomFourierFeatures(2, 8, 1.0, seed=3, trainable=True)
    assert_close(
        module.weights.detach(), torch.tensor(fastpe.gaussian_weights(2, 8, 1.0, seed=3)).float()
    )
    module(torch.rand(5, 2)).sum().backward()
    assert module.weights.grad.all()


def test_modules_built_on_the_meta_device_load_afterwards():
    source, points = nn.RandomFourierFeatures(3, 8, 1.0), torch.rand(2, 3)
    with torch.device("meta"):
        module = nn.RandomFourierFeatures(3, 8, 1.0)
    module.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(module(points), source(points))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.PositionalEncoding(512), TypeError, "encoding must be"),
        (lambda: nn.PositionalEncoding(fused_dropout=0.1), TypeError, "fused_dropout must be"),
        (lambda: nn.PositionalEncoding(torch.zeros(2, 2)), TypeError, "LearnedPositionalEncoding"),
        (lambda: nn.PositionalEmbedding(9, 8, padding_idx=9), ValueError, "padding_idx is 9"),
        (lambda: nn.LearnedPositionalEncoding(2, 4)(torch.zeros(3, 4)), IndexError, "position 2"),
        (lambda: nn.FourierEmbedding(torch.ones(3, 2), dim=7), ValueError, "dim is 7"),
        (lambda: nn.FourierEmbedding(fastpe.power2_weights), TypeError, "in_dim"),
        (lambda: nn.NerfEncoding(3, 4)(torch.zeros(5, 2)), ValueError, r"\(\.\.\., 3\)"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    "where",
    [
        {},
        {"offset": torch.tensor([3, 5])},
        {"positions": torch.arange(12).reshape(2, 6) ** 2},
        {"coordinates": torch.arange(12).reshape(6, 2)},
        {"cos": torch.rand(9, 4), "sin": torch.rand(9, 4), "offset": 2},
        {"cos": torch.rand(2, 1, 6, 4), "sin": torch.rand(2, 1, 6, 4)},
    ],
)
def test_a_shorter_q_may_take_the_last_positions_of_k(where):
    k, rotary = (
        torch.rand(2, 3, 6, 8),
        fastpe.Rotary.axial([4, 4]) if "coordinates" in where else fastpe.Rotary(dim=8),
    )
    module, expected = (
        fastpe.nn.RotaryEmbedding(rotary, align="end"),
        fastpe.apply_rotary(k, rotary, **where),
    )
    for length in (2, 6):
        got = module(k[:, :, -length:], k, **where)
        assert torch.equal(got[0], expected[:, :, -length:]) and torch.equal(got[1], expected)
    with pytest.raises(ValueError, match="no longer than k"):
        module(k, k[:, :, :2], **where)


@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
def test_the_gradients_of_q_and_k_apart(needs):
    given = [torch.rand(1, 2, 3, 8, requires_grad=each) for each in needs]
    for _ in range(2):  # recorded, then replayed
        for x, result in zip(given, fastpe.nn.RotaryEmbedding()(*given), strict=True):
            assert result.requires_grad == x.requires_grad
            if x.requires_grad:
                (got,) = torch.autograd.grad(result.square().sum(), x, retain_graph=True)
                torch.testing.assert_close(got, 2 * x)
