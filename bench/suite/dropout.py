"""Benchmark cases for an add with dropout, alone and in a model's training step."""

from __future__ import annotations

import copy
from collections.abc import Callable

import fastpe
from fastpe._benchmark.contest import Contest, Setting, pytorch, values
from fastpe._call.names import Array

from . import peers
from .inputs import last_tokens, random, with_backward, with_baseline

_RATE = 0.1
#: These draw other masks than ours, so their results cannot be compared.
_OWN_MASKS = ("torch", "torch.compile")


def forward(setting: Setting) -> Contest:
    x = random(setting, *setting.shape)
    how = {"dropout": _RATE, "seed": pytorch().tensor(0, device=x.device)}
    calls = with_baseline("copy", setting, x, lambda out: fastpe.add_positional(x, **how, out=out))
    spare = pytorch().empty_like(x) if setting.out else None
    calls["plain add"] = lambda: fastpe.add_positional(x, out=spare)
    # The first elements have the same mask in a result of any size.
    first = (*[0] * (x.ndim - 2), slice(16))
    exact = fastpe.reference.add_positional(x[first], **how)
    return Contest(calls, 2 * x.nbytes, exact, first, unchecked=("copy", "plain add"))


def training(setting: Setting) -> Contest:
    torch, x, gradient = pytorch(), random(setting, *setting.shape), random(setting, *setting.shape)
    pe, scale, (checked, first) = peers.table_for(x), x.shape[-1] ** 0.5, last_tokens(x.shape)

    def by_hand(x: Array, pe: Array) -> Array:
        return torch.nn.functional.dropout(x * scale + pe, _RATE)

    fast = torch.compile(by_hand, dynamic=False)
    forwards = {
        "fastpe": lambda: fastpe.add_positional(x, scale=scale, dropout=_RATE),
        "torch": lambda: by_hand(x, pe),
        "torch.compile": lambda: fast(x, pe),
    }
    torch.manual_seed(0)
    unencoded = torch.zeros(x.shape[-2], dtype=torch.bool)
    exact = fastpe.reference.add_positional(gradient, mask=unencoded, scale=scale, dropout=_RATE)
    return Contest(
        with_backward(x, gradient, **forwards),
        4 * x.nbytes,
        exact[-1, first:],
        checked,
        unchecked=_OWN_MASKS,
        restart=lambda: torch.manual_seed(0),
        method="events",
    )


def _hand_written(table: Array, forward: Callable[[Array, Array], Array]) -> Array:
    """Returns a module with that table as `pe`, and with a `dropout` layer."""
    module = type("Encoding", (pytorch().nn.Module,), {"forward": forward})()
    module.dropout = pytorch().nn.Dropout(_RATE)
    module.register_buffer("pe", table)
    return module


def converted(setting: Setting) -> Contest:
    """Times both passes of a module for x of shape (S, B, D), after `convert` and before it."""
    torch, x, gradient = pytorch(), random(setting, *setting.shape), random(setting, *setting.shape)
    table = peers.table(5000, x.shape[-1], x)[:, None]
    plain = _hand_written(table, lambda self, x: self.dropout(x + self.pe[: x.size(0)]))
    fastpe.nn.convert(ours := copy.deepcopy(plain))
    torch.manual_seed(0)
    unencoded = torch.zeros(x.shape[-2], dtype=torch.bool)
    return Contest(
        with_backward(x, gradient, fastpe=lambda: ours(x), unconverted=lambda: plain(x)),
        4 * x.nbytes,
        fastpe.reference.add_positional(gradient, mask=unencoded, dropout=_RATE),
        unchecked=("unconverted",),
        restart=lambda: torch.manual_seed(0),
        method="events",
    )


def training_step(setting: Setting) -> Contest:
    """Times a step of Adam on a Transformer of two layers, after `convert` and before it."""
    torch, (*tokens, width), like = pytorch(), setting.shape, random(setting, 1)
    nn, vocabulary = torch.nn, 1000
    encoding = _hand_written(
        peers.table(tokens[-1], width, like.float())[None],
        lambda self, x: self.dropout(x * width**0.5 + self.pe[:, : x.shape[1]]),
    )
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, _RATE, batch_first=True)
    plain = nn.Sequential(
        nn.Embedding(vocabulary, width),
        encoding,
        nn.TransformerEncoder(layer, 2),
        nn.Linear(width, vocabulary),
    ).to(like)
    ids = torch.randint(vocabulary, tokens, device=like.device)
    fastpe.nn.convert(converted := copy.deepcopy(plain))

    def stepper(model: Array) -> Callable[[], Array]:
        # With a learning rate of 0 the work is the same, and so is the loss at every step.
        optimizer = torch.optim.Adam(model.parameters(), lr=0.0)

        def step() -> Array:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids).flatten(0, -2), ids.flatten())
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    calls = {"fastpe": stepper(converted), "unconverted": stepper(plain)}
    bytes_moved = sum(each.nbytes for each in plain.parameters())
    # The two draw other masks, but a loss is a mean over so many tokens that it hardly shows.
    return Contest(calls, bytes_moved, values(calls["unconverted"]()), method="events")
