"""For each operation: its inputs, the calls that compete on them, and the right answer."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import fastpe

from .._arrays import library_of, numpy_dtype
from .._request import Array
from . import peers
from .settings import Setting

_CHECKED = 16  # tokens, from the far end
_DECODED = 4096


@dataclass
class Bout:
    """A contender's name starts with "fastpe" if it is ours. A peer is compared with the last of
    ours before it, which uses the same array library."""

    contenders: dict[str, Callable[[], Array]]
    #: Bytes that must be read and written.
    moved: int
    #: The right values of `result[checked]`.
    exact: np.ndarray
    checked: Any
    #: Contenders that are yardsticks, or compute other values.
    unchecked: tuple[str, ...] = ("copy", "fill")
    #: Runs, untimed, before each call.
    before: Callable[[], object] | None = None
    restart: Callable[[], object] = field(default=lambda: None)


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def values(array: Array) -> np.ndarray:
    return library_of(array).host_values(array).astype(np.float64)


def _torch() -> Any:
    if not installed("torch"):
        raise ImportError("this benchmark needs PyTorch: pip install torch")
    return importlib.import_module("torch")


def _random(setting: Setting, *shape: int) -> Array:
    torch = _torch()
    tensor = torch.empty(shape, dtype=getattr(torch, setting.dtype), device=setting.device)
    return tensor.uniform_(-1, 1)


def _compiled(function: Callable[..., Array], *arguments: Any) -> Callable[[], Array]:
    compiled = _torch().compile(function, dynamic=False)
    return lambda: compiled(*arguments)


def _tail(shape: tuple[int, ...]) -> tuple[Any, int]:
    """The index of the last few tokens of the last batch row, and their first position."""
    first = max(shape[-2] - _CHECKED, 0)
    return (*[-1] * (len(shape) - 2), slice(first, None)), first


def _arrays(setting: Setting, tensor: Array) -> tuple[str, Any, Array] | None:
    """The same data in NumPy or CuPy, if that is installed and has the dtype."""
    name = "NumPy" if setting.device == "cpu" else "CuPy"
    if not installed(name.lower()) or (setting.dtype == "bfloat16" and tensor is not None):
        return None
    xp = importlib.import_module(name.lower())
    if tensor is not None:
        return name, xp, xp.array(tensor.numpy() if name == "NumPy" else tensor)
    host = np.random.default_rng(0).random(setting.shape, np.float32) * 2 - 1
    return name, xp, xp.asarray(host.astype(numpy_dtype(setting.dtype)))


def add(setting: Setting) -> Bout:
    *_, length, width = setting.shape
    calls: dict[str, Callable[[], Array]] = {}
    x: Any = None
    if installed("torch"):
        torch, x = _torch(), _random(setting, *setting.shape)
        if setting.operation == "add-channels-first":
            x = x.mT.contiguous().mT
        pe, spare = peers.table(length, width, x), torch.empty_like(x)
        out = spare if setting.out else None
        calls["fastpe"] = lambda: fastpe.add_positional(x, out=out)
        calls["copy"] = lambda: spare.copy_(x)
        calls["torch"] = (lambda: torch.add(x, pe, out=out)) if setting.out else lambda: x + pe
        if setting.operation == "add" and not setting.out:
            calls["build-then-add"] = lambda: peers.build_then_add(x)
            calls["torch.compile"] = _compiled(lambda a, b: a + b, x, pe)
            if installed("positional_encodings") and x.ndim == 3:
                from positional_encodings.torch_encodings import PositionalEncoding1D

                module = PositionalEncoding1D(width).to(x.device)
                calls["positional-encodings"] = lambda: x + module(x)
    small_on_gpu = setting.device == "cuda" and x is not None and x.nbytes < 1 << 26  # in a graph
    if setting.operation == "add" and not small_on_gpu and (found := _arrays(setting, x)):
        name, xp, array = found
        table, other = peers.array_table(xp, length, width, array.dtype), xp.empty_like(array)
        target = other if setting.out else None
        calls[f"fastpe ({name})"] = lambda: fastpe.add_positional(array, out=target)
        calls[name] = lambda: xp.add(array, table, out=target)
        if x is None:
            x = array
            calls["copy"] = lambda: xp.copyto(other, array)
            calls["build-then-add"] = lambda: x + peers.array_table(xp, length, width, x.dtype)
    if x is None:
        raise ImportError("this benchmark needs PyTorch: pip install torch")
    checked, first = _tail(setting.shape)
    bout = Bout(
        calls,
        2 * x.nbytes,
        fastpe.reference.add_positional(values(x[checked]), offset=first),
        checked,
    )
    if setting.operation == "add-after-matmul":
        matrix = _random(setting, 256, 256)
        bout.before = lambda: matrix @ matrix
    return bout


def _steps() -> tuple[list[Any], Callable[[], None]]:
    """A counter that cycles through decoding positions, and a way to set it to the last."""
    state: list[Any] = [None]

    def restart() -> None:
        state[0] = itertools.cycle(range(_DECODED - 1, -1, -1)).__next__

    restart()
    return state, restart


def add_token(setting: Setting) -> Bout:
    x, (step, restart) = _random(setting, *setting.shape), _steps()
    pe, add_positional = peers.table(_DECODED, x.shape[-1], x), fastpe.add_positional
    calls = {
        "fastpe": lambda: add_positional(x, offset=step[0]()),
        "torch": lambda: x + pe[(t := step[0]()) : t + 1],
    }
    if found := _arrays(setting, x):
        name, xp, array = found
        table = peers.array_table(xp, _DECODED, x.shape[-1], array.dtype)
        calls[f"fastpe ({name})"] = lambda: add_positional(array, offset=step[0]())
        calls[name] = lambda: array + table[(t := step[0]()) : t + 1]
    exact = fastpe.reference.add_positional(values(x), offset=_DECODED - 1)
    return Bout(calls, 2 * x.nbytes, exact, ..., restart=restart)


def _around(
    setting: Setting, like: Array, ours: Callable[..., Array], yardstick: str
) -> dict[str, Any]:
    """Our call, and a copy or a fill of as many bytes as its result."""
    out, source = ours(None), like.new_empty(0)
    if yardstick == "copy":
        source = like if like.shape == out.shape else _random(setting, *out.shape)
    target = out if setting.out else None
    measure = (lambda: out.copy_(source)) if yardstick == "copy" else lambda: out.fill_(1)
    return {"fastpe": lambda: ours(target), yardstick: measure}


def per_token(setting: Setting) -> Bout:
    """Padded and packed positions, a learned table, and a square grid."""
    torch, (batch, length, width) = _torch(), setting.shape
    x, rng, how = _random(setting, *setting.shape), np.random.default_rng(0), {}
    pe = peers.table(length, width, x)
    if setting.operation == "padded":
        mask = torch.tensor(np.arange(length) >= rng.integers(0, length // 2 + 1, (batch, 1))).to(
            x.device
        )
        how = {"positions": fastpe.padded_positions(mask), "mask": mask}
    elif setting.operation == "packed":
        ends = np.minimum(np.cumsum(rng.integers(1, length + 1, batch * length)), batch * length)
        positions = fastpe.packed_positions(np.append(0, np.unique(ends)))
        how = {"positions": torch.tensor(positions).to(x.device).view(batch, length)}
    elif setting.operation == "learned":
        how = {"encoding": (pe := _random(setting, length, width))}
    else:
        rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
        how = {"encoding": fastpe.Grid((rows, length // rows))}
        pe = torch.tensor(fastpe.reference.encode(length, width, **how)).to(x)

    def by_hand() -> Array:
        code = pe[how["positions"]] if "positions" in how else pe
        return torch.add(x, code * how["mask"][..., None] if "mask" in how else code, out=spare)

    spare = torch.empty_like(x) if setting.out else None
    calls = _around(setting, x, lambda out: fastpe.add_positional(x, **how, out=out), "copy")
    last = {name: each if name == "encoding" else each[-1] for name, each in how.items()}
    exact = fastpe.reference.add_positional(x[-1], **last)
    return Bout(calls | {"torch": by_hand}, 2 * x.nbytes, exact, -1)


def concat(setting: Setting) -> Bout:
    """Appends a quarter as many columns again."""
    x, (checked, first) = _random(setting, *setting.shape), _tail(setting.shape)
    dim = max(x.shape[-1] // 4, 1)
    pe = peers.table(x.shape[-2], dim, x).expand(*x.shape[:-1], dim)
    calls = _around(setting, x, lambda out: fastpe.concat_positional(x, dim, out=out), "copy")
    calls["torch"] = lambda: _torch().cat([x, pe], dim=-1)
    exact = fastpe.reference.concat_positional(x[checked], dim, offset=first)
    return Bout(calls, 2 * x.nbytes + pe.nbytes, exact, checked)


def _trained(leaf: Array, gradient: Array, **forwards: Callable[[], Array]) -> dict[str, Any]:
    leaf.requires_grad_()
    grad = _torch().autograd.grad
    return {name: lambda f=f: grad(f(), leaf, gradient)[0] for name, f in forwards.items()}


def train_add(setting: Setting) -> Bout:
    x, gradient = _random(setting, *setting.shape), _random(setting, *setting.shape)
    pe, scale, checked = (
        peers.table(x.shape[-2], x.shape[-1], x),
        x.shape[-1] ** 0.5,
        _tail(setting.shape)[0],
    )
    calls = _trained(
        x,
        gradient,
        fastpe=lambda: fastpe.add_positional(x, scale=scale),
        torch=lambda: x * scale + pe,
    )
    return Bout(calls, 4 * x.nbytes, scale * values(gradient[checked]), checked)


def embed(setting: Setting) -> Bout:
    """From 32,000 rows, scaled by the root of the width."""
    *tokens, width = setting.shape
    weight, ids = (
        _random(setting, 32000, width),
        _torch().randint(32000, tokens, device=setting.device),
    )
    pe, scale, (checked, first) = (
        peers.table(tokens[-1], width, weight),
        width**0.5,
        _tail(setting.shape),
    )
    moved = 2 * ids.numel() * weight[0].nbytes

    def ours(out: Array = None) -> Array:
        return fastpe.embed(ids, weight, scale=scale, out=out)

    def by_hand() -> Array:
        return peers.embed(ids, weight, pe, scale)

    if setting.operation == "train-embed":
        gradient, row = _random(setting, *setting.shape), int(ids.flatten()[0])
        exact = scale * values(gradient[ids == row]).sum(0)
        return Bout(_trained(weight, gradient, fastpe=ours, torch=by_hand), 2 * moved, exact, row)
    calls = _around(setting, weight, ours, "copy") | {"torch": by_hand}
    if not setting.out:
        calls["torch.compile"] = _compiled(peers.embed, ids, weight, pe, scale)
    exact = fastpe.reference.add_positional(weight[ids[checked]], scale=scale, offset=first)
    return Bout(calls, moved, exact, checked)


def encode(setting: Setting) -> Bout:
    (length, width), like, (checked, first) = (
        setting.shape,
        _random(setting, 1),
        _tail(setting.shape),
    )
    positions = length if setting.device == "cpu" else _torch().arange(length, device=like.device)
    calls = _around(
        setting,
        like,
        lambda out: fastpe.encode(positions, width, dtype=like.dtype, out=out),
        "fill",
    )
    calls["torch"] = lambda: peers.table(length, width, like)
    exact = fastpe.reference.encode(np.arange(first, length), width)
    return Bout(calls, length * width * like.nbytes, exact, checked)


def rotary(setting: Setting) -> Bout:
    torch, x, (step, restart) = _torch(), _random(setting, *setting.shape), _steps()
    decoding = setting.operation == "rotary-token"
    pe = peers.table(_DECODED if decoding else x.shape[-2], x.shape[-1], x)
    sin, cos = (torch.cat([pe[:, k::2]] * 2, dim=-1) for k in (0, 1))
    checked, first = _tail(setting.shape)
    if decoding:
        first = _DECODED - 1
        calls = {
            "fastpe": lambda: fastpe.apply_rotary(x, offset=step[0]()),
            "torch": lambda: peers.rotate_half(x, cos[(t := step[0]()) : t + 1], sin[t : t + 1]),
        }
    else:
        calls = _around(setting, x, lambda out: fastpe.apply_rotary(x, out=out), "copy")
        if not setting.out:
            calls["torch"] = lambda: peers.rotate_half(x, cos, sin)
            calls["torch.compile"] = _compiled(peers.rotate_half, x, cos, sin)
    exact = fastpe.reference.apply_rotary(x[checked], offset=first)
    return Bout(calls, 2 * x.nbytes, exact, checked, restart=restart)


def features(setting: Setting) -> Bout:
    """The shape is (points, in_dim, dim), or (points, in_dim, levels) for NeRF."""
    torch, (count, in_dim, size) = _torch(), setting.shape
    points, checked = _random(setting, count, in_dim), slice(-_CHECKED, None)
    by_hand: Callable[..., Array]
    if setting.operation.endswith("nerf"):
        name, argument, by_hand = "nerf_features", size, peers.nerf
        numbers = math.pi * 2.0 ** np.arange(size)
    else:
        name, by_hand = "fourier_features", peers.gaussian
        numbers = fastpe.gaussian_weights(in_dim, size + size % 2, 10 / in_dim**0.5, seed=0)
        argument = torch.tensor(numbers).to(points.device)
    function, precise = getattr(fastpe, name), torch.tensor(numbers).to(points.device)
    rounded, result = precise.to(points.dtype), function(points, argument)
    if setting.operation.startswith("train"):
        gradient, some = _random(setting, *result.shape), points[checked].double().requires_grad_()
        (exact,) = torch.autograd.grad(by_hand(some, precise), some, gradient[checked].double())
        calls = _trained(
            points,
            gradient,
            fastpe=lambda: function(points, argument),
            torch=lambda: by_hand(points, rounded),
        )
        return Bout(calls, 2 * result.nbytes, values(exact), checked)
    calls = _around(setting, points, lambda out: function(points, argument, out=out), "fill")
    if not setting.out:
        calls["torch"] = lambda: by_hand(points, rounded)
        calls["torch.compile"] = _compiled(by_hand, points, rounded)
        if (
            by_hand is peers.gaussian
            and setting.device == "cpu"
            and setting.dtype in ("float32", "float64")
            and installed("sklearn")
        ):
            from sklearn.kernel_approximation import RBFSampler

            array = points.numpy()
            sampler = RBFSampler(
                gamma=(math.tau * 10) ** 2 / in_dim / 2, n_components=size, random_state=0
            ).fit(array)
            calls["RBFSampler"] = lambda: sampler.transform(array)
    exact = getattr(fastpe.reference, name)(points[checked], argument)
    # RBFSampler draws its own weights, and 16-bit angles are noise.
    noise = ("torch", "torch.compile") if points.element_size() == 2 else ()
    return Bout(
        calls, result.nbytes + points.nbytes, exact, checked, ("fill", "RBFSampler", *noise)
    )


#: Each operation's bout and default shape.
OPERATIONS: dict[str, tuple[Callable[[Setting], Bout], tuple[int, ...]]] = {
    **dict.fromkeys(("add", "add-after-matmul", "add-channels-first"), (add, (32, 512, 768))),
    "add-token": (add_token, (1, 1, 512)),
    **dict.fromkeys(("padded", "packed", "learned", "grid"), (per_token, (32, 1024, 768))),
    "concat": (concat, (32, 512, 768)),
    "train-add": (train_add, (32, 512, 768)),
    **dict.fromkeys(("embed", "train-embed"), (embed, (32, 512, 768))),
    "encode": (encode, (32768, 1024)),
    "rotary": (rotary, (1, 32, 4096, 128)),
    "rotary-token": (rotary, (1, 32, 1, 128)),
    **dict.fromkeys(("gaussian", "train-gaussian"), (features, (262144, 3, 256))),
    **dict.fromkeys(("nerf", "train-nerf"), (features, (262144, 3, 10))),
}


def prepare(setting: Setting) -> Bout:
    build, usual = OPERATIONS[setting.operation]
    if len(setting.shape) != len(usual) and (build is not add or len(setting.shape) < 2):
        raise ValueError(
            f"shape is {setting.shape}, but {setting.operation} needs one like {usual}"
        )
    return build(setting)
