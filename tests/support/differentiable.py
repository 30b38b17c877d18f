"""Small float64 calls of each operation, with the inputs that have gradients."""

import pytest
import torch

import fastpe
from fastpe import Grid, HashGrid, RMSNorm, Rotary, Sinusoidal

from .cases import YARN
from .marks import thorough_when

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has removed it")


def calls(device="cpu", dtype=torch.float64):
    """Each is a function and its differentiable arguments."""
    generator = torch.Generator().manual_seed(0)

    def values(*shape):
        return (torch.rand(shape, generator=generator, dtype=torch.float64) * 2 - 1).to(
            device, dtype
        )

    def given(rows):
        return torch.tensor(rows, device=device)

    x, heads, points = values(2, 3, 4), values(2, 2, 3, 6), values(2, 3, 2)
    mask, ids, offsets = given([[0, 1, 1], [1, 1, 0]]), given([[0, 2, 2], [4, 0, 1]]), given([1, 0])
    paired, scaled = Rotary(layout="interleaved", dim=4), Rotary(scaling=YARN)
    of_axes = Rotary(frequencies=[1, -0.3, 0], axes=[1, 0, 1], blocks=[4, 2], first=1)
    last = Rotary(layout="interleaved", dim=4, first=-4, amplitude=0.5)
    half, flat, square = Sinusoidal(amplitude=0.5, start=3), Grid((1, 2), prefix=1), Grid((2, 3))
    hashed = HashGrid(2, 2, table_size=8, base_resolution=2, growth=2, interpolation="smoothstep")
    f = fastpe
    return {
        "add": (lambda x: f.add_positional(x, offset=3), [x]),
        "add-real": (
            lambda x, p: f.add_positional(x, half, positions=p, mask=mask, offset=offsets, scale=2),
            [x, values(3)],
        ),
        "add-table": (
            lambda x, t: f.add_positional(x, t, mask=mask, offset=offsets),
            [x, values(5, 4)],
        ),
        "add-shared-table": (lambda x, t: f.add_positional(x, t, seq_axis=0), [x, values(5, 4)]),
        "add-grid": (lambda x: f.add_positional(x, flat), [x]),
        "add-real-grid": (lambda x, p: f.add_positional(x, square, positions=p), [x, points]),
        "add-flat-real-grid": (
            lambda x, p: f.add_positional(x, flat, positions=p),
            [x, values(3, 2)],
        ),
        "add-channels-first": (
            lambda x, t: f.add_positional(x, t, channel_axis=1, scale=2),
            [x, values(1, 5, 3)],
        ),
        "concat-channels-first": (
            lambda x, p: f.concat_positional(x, 4, Grid((None, None)), positions=p, channel_axis=0),
            [values(3, 2, 3), points],
        ),
        "concat": (
            lambda x, p: f.concat_positional(x, 5, "whisper", positions=p),
            [x, values(2, 3)],
        ),
        "concat-table": (lambda x, t: f.concat_positional(x, 2, t), [x, values(3, 2)]),
        "embed": (lambda w, p: f.embed(ids, w, positions=p, scale=3), [values(5, 4), values(1, 3)]),
        "embed-table": (
            lambda w, t: f.embed(ids, w, t, positions=ids),
            [values(5, 4), values(6, 4)],
        ),
        "encode": (lambda p: f.encode(p, 6, "stable-diffusion", dtype=dtype), [values(3)]),
        "rotate": (lambda x: f.apply_rotary(x, scaled, offset=offsets), [heads]),
        "rotate-real": (lambda x, p: f.apply_rotary(x, scaled, positions=p), [heads, values(3)]),
        "rotate-pairs": (
            lambda x, p: f.apply_rotary(x, paired, positions=p),
            [heads, values(2, 3)],
        ),
        "rotate-axes": (
            lambda x, p: f.apply_rotary(x, of_axes, coordinates=p, offset=offsets),
            [values(2, 2, 3, 8), points],
        ),
        "rotate-by-rows": (
            lambda x, c, s: f.apply_rotary(x, last, cos=c, sin=s, positions=ids),
            [heads, values(5, 2), values(5, 2)],
        ),
        "rotate-by-tokens": (
            lambda x, c, s: f.apply_rotary(x, cos=c, sin=s),
            [heads, values(1, 2, 3, 3), values(1, 2, 3, 3)],
        ),
        "rotate-by-channels": (
            lambda x, c, s: f.apply_rotary(x, Rotary(blocks=[4, 2], first=1), cos=c, sin=s),
            [values(2, 2, 3, 8), values(2, 3, 6), values(2, 3, 6)],
        ),
        "rotate-pairs-by-channels": (
            lambda x, c, s: f.apply_rotary(x, last, cos=c, sin=s, positions=ids),
            [heads, values(5, 4), values(5, 4)],
        ),
        "rotate-both": (
            lambda q, k: torch.cat(f.apply_rotary_qk(q, k, scaled, positions=ids), dim=1),
            [heads, values(2, 1, 3, 6)],
        ),
        "rotate-both-real": (
            lambda q, k, p: torch.cat(f.apply_rotary_qk(q, k, scaled, positions=p), dim=1),
            [heads, values(2, 1, 3, 6), values(3)],
        ),
        "rotate-norm": (
            lambda x, w: f.apply_rotary(x, paired, norm=RMSNorm(0.1, 1), norm_weight=w),
            [heads, values(6)],
        ),
        "rotate-norm-by-tables": (
            lambda x, w, c, s: f.apply_rotary(x, cos=c, sin=s, norm=RMSNorm(), norm_weight=w),
            [heads, values(12), values(3, 6), values(3, 6)],
        ),
        "rotate-both-norm": (
            lambda q, k, v, w: torch.cat(
                f.apply_rotary_qk(q, k, norm=RMSNorm(across_heads=True), norm_weight=(v, w)), dim=1
            ),
            [heads, values(2, 3, 3, 6), values(2, 6), values(6)],
        ),
        "fourier": (
            lambda p, w, s: f.fourier_features(p, w, phase=s, dim=5, amplitude=0.5),
            [points, values(3, 2), values(3)],
        ),
        "fourier-wide": (
            lambda p, w: f.fourier_features(p, w, layout="interleaved"),
            [values(2, 65), values(2, 65)],
        ),
        "nerf": (lambda p: f.nerf_features(p, 2), [points]),
        "nerf-with-input": (lambda p: f.nerf_features(p, 2, convention="shap-e"), [points]),
        "add-learned-scale": (lambda x, s: f.add_positional(x, scale=s), [x, values()]),
        "embed-learned-scale": (lambda w, s: f.embed(ids, w, scale=s), [values(5, 4), values()]),
        "add-dropout": (lambda x: f.add_positional(x, scale=2, dropout=0.4, seed=3), [x]),
        "add-table-dropout": (
            lambda x, t, s: f.add_positional(x, t, channel_axis=1, scale=s, dropout=0.4, seed=3),
            [x, values(5, 3), values()],
        ),
        "embed-dropout": (
            lambda w, p: f.embed(ids, w, positions=p, scale=3, dropout=0.4, seed=3),
            [values(5, 4), values(3)],
        ),
        "fourier-learned-amplitude": (
            lambda p, w, a: f.fourier_features(p, w, amplitude=a),
            [points, values(3, 2), values()],
        ),
        "nerf-faded": (
            lambda p, w, v: f.nerf_features(
                p,
                (-2, -0.5),
                convention="nerfstudio",
                include_input=True,
                level_weights=w,
                variance=v,
            ),
            [points, values(2), values(2, 3, 2).abs()],
        ),
        "hash": (
            lambda t, p, w: f.hash_features(p, t, hashed, level_weights=w),
            [values(hashed.size), points, values(2)],
        ),
        "harmonics": (lambda d: f.spherical_harmonics(d, 4), [values(2, 2, 3) / 2]),
    }


NAMES = tuple(calls())


def exact(name, inputs):
    """A call's result in float64, by the kernels that the tests of gradients use anyway."""
    return calls()[name][0](*(each.double() for each in inputs))


def leaves(tensors):
    return [each.detach().clone().requires_grad_() for each in tensors]


#: Each of these needs kernels of its own, and differs little from another call.
_VARIATIONS = ("add-shared-table", "add-flat-real-grid", "concat-channels-first", "concat-table")
_VARIATIONS += ("embed-table", "rotate-pairs-by-channels", "rotate-both-real", "nerf-with-input")
_VARIATIONS += ("rotate-norm-by-tables", "rotate-both-norm", "embed-learned-scale", "embed-dropout")
USUAL = tuple(name for name in NAMES if name not in _VARIATIONS)
#: Runs a test for each call. `make test` leaves out the variations, unless they run on a GPU.
every_call = pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[thorough_when(lambda _: True)] * (n in _VARIATIONS)) for n in NAMES],
)
