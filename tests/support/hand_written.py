"""Positional encoding modules of the kinds that people write by hand."""

import math

import torch
from torch import nn
from torch.nn import functional

ROWS, DIM = 40, 24


def table(rows=ROWS, base=10000.0, halves=False, width=DIM):
    rates = torch.exp(torch.arange(0, width, 2) * -math.log(base) / width)
    angles = torch.arange(rows)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], 1 if halves else 2).flatten(1)[:, :width]


class BatchFirst(nn.Module):
    def __init__(self, values=None):
        super().__init__()
        self.d_model, self.dropout = DIM, nn.Dropout(0.25)
        self.register_buffer("pe", (table() if values is None else values)[None])

    def rows(self, x):
        return self.pe[:, : x.size(1)]

    def forward(self, x):
        return self.dropout(x + self.rows(x))


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.25)
        self.register_buffer("pe", table()[:, None])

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
        self.encoding, self.p, self.scale = table(), 0.25, math.sqrt(DIM)

    def forward(self, x):
        x = x * self.scale + self.encoding[: x.shape[1]].to(x.device)
        return functional.dropout(x, self.p, self.training)


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(table()[None], requires_grad=False)
        self.scale = torch.tensor([3.0])

    def forward(self, x):
        return torch.add(self.scale.to(x.device) * x, self.weight[:, : x.size(-2)].type_as(x))


class Growing(BatchFirst):
    """Makes its table anew for a longer x, and follows x's dtype, as speech toolkits do."""

    def __init__(self):
        super().__init__()
        del self.pe
        self.pe, self.scale = table()[None], 2.0

    def forward(self, x):
        if x.size(1) > self.pe.size(1):
            self.pe = table(x.size(1))[None]
        self.pe = self.pe.to(device=x.device, dtype=x.dtype)
        return self.dropout(x * self.scale + self.rows(x))


class Trained(BatchFirst):
    def __init__(self):
        super().__init__()
        self.pe = nn.Parameter(torch.rand(1, ROWS, DIM))


class LookedUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(ROWS, DIM)

    def forward(self, x):
        return self.positions(torch.arange(x.shape[1], device=x.device)) + x


class Weighted(BatchFirst):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.full((), 0.5))

    def forward(self, x):
        return self.dropout(x / 4 + self.alpha * self.rows(x))


class Branching(BatchFirst):
    """Does something else for inputs and settings that no probe tries."""

    mode = None

    def forward(self, x):
        assert x.size(1) <= ROWS
        self.d_model += 1
        y = x * (3 if len(x) == 7 else 1) + self.rows(x)
        if x.size(1) == 17:
            y = y.clamp(max=0.5)
        if self.mode == "keeps":
            self.kept = y
        if self.mode == "reverses":
            y = reversed_gradient(y)
        if self.mode == "looks" and x.sum() > 0:
            y = y + torch.cat([x[..., 1:], x[..., :1]], -1)
        return (self.dropout(y), y) if self.mode == "pair" else self.dropout(y)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: -gradient)


reversed_gradient = Reversal.apply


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


def mistaken():
    """The exponent counts each column twice, as in a much copied post."""
    return BatchFirst(table(base=1e8) * (torch.arange(DIM) % 2 + 1))


#: Each has the arguments of the `PositionalEncoding` that computes the same.
SINUSOIDAL = {
    "batch first": (BatchFirst, "dropout=0.25"),
    "sequence first": (SequenceFirst, "dropout=0.25, batch_first=False"),
    "pos_embedding": (Translation, "dropout=0.25, batch_first=False"),
    "pos_table": (NoDropout, ""),
    "plain attribute": (PlainAttribute, "scale=24**0.5, dropout=0.25"),
    "frozen parameter": (Frozen, "scale=3.0"),
    "another encoding": (
        lambda: BatchFirst(table(base=500.0, halves=True)),
        "fastpe.Sinusoidal(base=500.0, layout='halves'), dropout=0.25",
    ),
    "in place on its own product": (lambda: doing(scaled_then_added_in_place), "scale=2.0"),
    "transposed": (lambda: doing(transposed), "dropout=0.25, batch_first=False"),
    "growing": (Growing, "scale=2.0, dropout=0.25"),
    "branching": (Branching, "dropout=0.25"),
}
MAKERS = {name: make for name, (make, _) in SINUSOIDAL.items()}
MAKERS |= {"trained": Trained, "looked up": LookedUp, "weighted": Weighted, "mistaken": mistaken}
SEQUENCE_FIRST = ("sequence first", "pos_embedding", "transposed")
