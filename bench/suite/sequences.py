"""Benchmark cases for whole sequences, whose encoding is added, appended or returned alone."""

from __future__ import annotations

import math

import numpy as np

import fastpe
from fastpe._benchmark.contest import Calls, Contest, Setting, installed, pytorch, values
from fastpe._call.names import Array

from . import onnx_peers, peers
from .inputs import array_copy, compiled, last_tokens, random, with_backward, with_baseline

_VOCABULARY = 32000


def onnxruntime(setting: Setting, operator: str, x: Array, *constants: Array) -> Calls:
    """Returns onnxruntime as a contender, or an empty dict if it cannot run this case."""
    usable = (setting.device, setting.dtype) == ("cpu", "float32") and not setting.huge_pages
    # A model holds at most 2 GiB, and building one copies its constants several times.
    small = sum(each.nbytes for each in constants) <= 2**28
    if not (usable and small and installed("onnxruntime") and installed("onnx")):
        return {}
    arrays = [np.ascontiguousarray(each) for each in constants]
    return {"onnxruntime": onnx_peers.call(operator, np.asarray(x), arrays, setting.out)}


def _add_to_tensor(setting: Setting, x: Array) -> Calls:
    torch, pe = pytorch(), peers.table_for(x)
    spare = torch.empty_like(x)
    out = spare if setting.out else None
    return {
        "fastpe": lambda: fastpe.add_positional(x, out=out),
        "copy": lambda: spare.copy_(x),
        "torch": (lambda: torch.add(x, pe, out=out)) if setting.out else lambda: x + pe,
    }


def _allocating_peers(x: Array) -> Calls:
    calls = {
        "build-then-add": lambda: peers.build_then_add(x),
        "torch.compile": compiled(lambda a, b: a + b, x, peers.table_for(x)),
    }
    if installed("positional_encodings") and x.ndim == 3:
        from positional_encodings.torch_encodings import PositionalEncoding1D

        module = PositionalEncoding1D(x.shape[-1]).to(x.device)
        calls["positional-encodings"] = lambda: x + module(x)
    return calls


def _add_case(calls: Calls, x: Array) -> Contest:
    checked, first = last_tokens(x.shape)
    exact = fastpe.reference.add_positional(values(x[checked]), offset=first)
    return Contest(calls, 2 * x.nbytes, exact, checked)


def add(setting: Setting) -> Contest:
    *_, length, width = setting.shape
    x, calls = None, {}
    if installed("torch"):
        x = random(setting, *setting.shape)
        calls = _add_to_tensor(setting, x) | ({} if setting.out else _allocating_peers(x))
    # A small case on a GPU is timed in a CUDA graph of torch's, so CuPy is left out of it.
    small_on_gpu = setting.device == "cuda" and x is not None and x.nbytes < 1 << 26
    if not small_on_gpu and (found := array_copy(setting, x)):
        name, xp, array = found
        table, other = peers.array_table(xp, length, width, array.dtype), xp.empty_like(array)
        target = other if setting.out else None
        calls[f"fastpe ({name})"] = lambda: fastpe.add_positional(array, out=target)
        calls[name] = lambda: xp.add(array, table, out=target)
        calls |= onnxruntime(setting, "Add", array, table)
        if x is None:
            x = array
            calls["copy"] = lambda: xp.copyto(other, array)
            calls["build-then-add"] = lambda: x + peers.array_table(xp, length, width, x.dtype)
    if x is None:
        pytorch()  # This raises an error that says what to install.
    return _add_case(calls, x)


def add_after_matmul(setting: Setting) -> Contest:
    x, matrix = random(setting, *setting.shape), random(setting, 256, 256)
    case = _add_case(_add_to_tensor(setting, x), x)
    case.before = lambda: matrix @ matrix
    return case


def add_channels_first(setting: Setting) -> Contest:
    x = random(setting, *setting.shape).mT.contiguous().mT
    return _add_case(_add_to_tensor(setting, x), x)


def channels_first(setting: Setting) -> Contest:
    """The shape is (batch, channels, *a grid or a length)."""
    x, torch = random(setting, *setting.shape), pytorch()
    grid = fastpe.Grid(x.shape[2:]) if x.ndim > 3 else None
    exact = fastpe.reference.add_positional(x[-1:], grid, channel_axis=1)
    pe = fastpe.add_positional(torch.zeros_like(x[:1]), grid, channel_axis=1)
    spare = torch.empty_like(x) if setting.out else None
    calls = with_baseline(
        "copy", setting, x, lambda out: fastpe.add_positional(x, grid, channel_axis=1, out=out)
    )
    calls["torch"] = lambda: torch.add(x, pe, out=spare)
    return Contest(calls, 2 * x.nbytes, exact, slice(-1, None))


def _per_token(setting: Setting, x: Array, pe: Array, **how: Array) -> Contest:
    torch = pytorch()
    spare = torch.empty_like(x) if setting.out else None

    def by_hand() -> Array:
        rows = pe[how["positions"]] if "positions" in how else pe
        return torch.add(x, rows * how["mask"][..., None] if "mask" in how else rows, out=spare)

    calls = with_baseline("copy", setting, x, lambda out: fastpe.add_positional(x, **how, out=out))
    last = {name: each if name == "encoding" else each[-1] for name, each in how.items()}
    exact = fastpe.reference.add_positional(x[-1], **last)
    return Contest(calls | {"torch": by_hand}, 2 * x.nbytes, exact, -1)


def padded(setting: Setting) -> Contest:
    x, (batch, length, width) = random(setting, *setting.shape), setting.shape
    starts = np.random.default_rng(0).integers(0, length // 2 + 1, (batch, 1))
    mask = pytorch().tensor(np.arange(length) >= starts).to(x.device)
    pe = peers.table(length, width, x)
    return _per_token(setting, x, pe, positions=fastpe.padded_positions(mask), mask=mask)


def packed(setting: Setting) -> Contest:
    x, (batch, length, width) = random(setting, *setting.shape), setting.shape
    lengths = np.random.default_rng(0).integers(1, length + 1, batch * length)
    ends = np.unique(np.minimum(np.cumsum(lengths), batch * length))
    positions = pytorch().tensor(fastpe.packed_positions(np.append(0, ends))).to(x.device)
    pe = peers.table(length, width, x)
    return _per_token(setting, x, pe, positions=positions.view(batch, length))


def sequence_first(setting: Setting, learned: bool = False) -> Contest:
    """The shape is (length, batch, width)."""
    x, (length, _, width) = random(setting, *setting.shape), setting.shape
    table = random(setting, length, width) if learned else None
    pe = (peers.table(length, width, x) if table is None else table)[:, None]
    calls = with_baseline(
        "copy", setting, x, lambda out: fastpe.add_positional(x, table, seq_axis=0, out=out)
    )
    spare, add = pytorch().empty_like(x) if setting.out else None, pytorch().add
    calls["torch"] = lambda: add(x, pe, out=spare)
    exact = fastpe.reference.add_positional(x[-1:], table, seq_axis=0, offset=length - 1)
    return Contest(calls, 2 * x.nbytes, exact, slice(-1, None))


def scattered(setting: Setting) -> Contest:
    """Builds a case in which each token has a random position below 4,096."""
    torch, x = pytorch(), random(setting, *setting.shape)
    positions = torch.randint(4096, x.shape[:-1], device=x.device)
    pe, spare = peers.table(4096, x.shape[-1], x), torch.empty_like(x) if setting.out else None
    case = _per_token(setting, x, pe, positions=positions)
    look_up = torch.nn.functional.embedding
    case.contenders["torch"] = lambda: torch.add(x, look_up(positions, pe), out=spare)
    return case


def learned(setting: Setting) -> Contest:
    table = random(setting, *setting.shape[1:])
    return _per_token(setting, random(setting, *setting.shape), table, encoding=table)


def square_grid(x: Array) -> tuple[fastpe.Grid, Array]:
    """Returns the squarest grid that has one cell for each token of x, and that grid's table."""
    length, width = x.shape[-2:]
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    square = fastpe.Grid((rows, length // rows))
    return square, pytorch().tensor(fastpe.reference.encode(length, width, square)).to(x)


def grid(setting: Setting) -> Contest:
    x = random(setting, *setting.shape)
    square, pe = square_grid(x)
    return _per_token(setting, x, pe, encoding=square)


def concat(setting: Setting) -> Contest:
    """Builds a case that appends an encoding a quarter as wide as x."""
    torch, x, (checked, first) = (
        pytorch(),
        random(setting, *setting.shape),
        last_tokens(setting.shape),
    )
    dim = max(x.shape[-1] // 4, 1)
    pe = peers.table(x.shape[-2], dim, x).expand(*x.shape[:-1], dim)
    calls = with_baseline("copy", setting, x, lambda out: fastpe.concat_positional(x, dim, out=out))
    calls["torch"] = lambda: torch.cat([x, pe], dim=-1)
    exact = fastpe.reference.concat_positional(x[checked], dim, offset=first)
    return Contest(calls, 2 * x.nbytes + pe.nbytes, exact, checked)


def train_add(setting: Setting) -> Contest:
    x, gradient = random(setting, *setting.shape), random(setting, *setting.shape)
    pe, scale, (checked, _) = peers.table_for(x), x.shape[-1] ** 0.5, last_tokens(x.shape)
    calls = with_backward(
        x,
        gradient,
        fastpe=lambda: fastpe.add_positional(x, scale=scale),
        torch=lambda: x * scale + pe,
    )
    return Contest(calls, 4 * x.nbytes, scale * values(gradient[checked]), checked, method="events")


def embedding_inputs(setting: Setting) -> tuple[Array, Array, float]:
    """Returns random token ids, an embedding matrix, and the usual scale of sqrt(width)."""
    *tokens, width = setting.shape
    ids = pytorch().randint(_VOCABULARY, tokens, device=setting.device)
    return ids, random(setting, _VOCABULARY, width), width**0.5


def embed(setting: Setting) -> Contest:
    (ids, weight, scale), (checked, first) = embedding_inputs(setting), last_tokens(setting.shape)
    pe = peers.table(ids.shape[-1], weight.shape[-1], weight)
    calls = with_baseline(
        "copy", setting, weight, lambda out: fastpe.embed(ids, weight, scale=scale, out=out)
    )
    calls["torch"] = lambda: peers.embed(ids, weight, pe, scale)
    if not setting.out:
        calls["torch.compile"] = compiled(peers.embed, ids, weight, pe, scale)
    exact = fastpe.reference.add_positional(weight[ids[checked]], scale=scale, offset=first)
    return Contest(calls, 2 * ids.numel() * weight[0].nbytes, exact, checked)


def train_embed(setting: Setting) -> Contest:
    (ids, weight, scale), gradient = embedding_inputs(setting), random(setting, *setting.shape)
    pe, row = peers.table(ids.shape[-1], weight.shape[-1], weight), int(ids.flatten()[0])
    calls = with_backward(
        weight,
        gradient,
        fastpe=lambda: fastpe.embed(ids, weight, scale=scale),
        torch=lambda: peers.embed(ids, weight, pe, scale),
    )
    exact = scale * values(gradient[ids == row]).sum(0)
    return Contest(calls, 4 * gradient.nbytes, exact, row, method="events")


def encode(setting: Setting) -> Contest:
    (length, width), like, (checked, first) = (
        setting.shape,
        random(setting, 1),
        last_tokens(setting.shape),
    )
    positions = length if setting.device == "cpu" else pytorch().arange(length, device=like.device)
    calls = with_baseline(
        "fill",
        setting,
        like,
        lambda out: fastpe.encode(positions, width, dtype=like.dtype, out=out),
    )
    calls["torch"] = lambda: peers.table(length, width, like)
    exact = fastpe.reference.encode(np.arange(first, length), width)
    return Contest(calls, length * width * like.nbytes, exact, checked)
