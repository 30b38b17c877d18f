"""Running the norm of q or k through fastpe's kernel, once a probe has shown that it is an RMSNorm.

The kernel norms and then rotates, so here it rotates by angles of zero. A tiny constant x shows eps
and the weight's offset, since the result is then `x / sqrt(eps) * (weight + offset)`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .. import reference
from .._arrays.torch import has_kernels
from .._torch import redirect
from .._torch.state import FLOATS, autocast_dtype, in_memory_order, watched
from ..encodings import RMSNorm, Rotary
from ..rotation import apply_rotary
from ._functions import innermost_forward, unwrapped
from ._reads import Memo
from ._report import Outcome

#: This finds names such as `q_norm`, `key_layernorm` and `norm_added_k`.
_NAME = re.compile(r"(?=.*norm)(?!.*_a_)(.*_)?(q|k|qk|query|key)(_.*)?$")
_TINY = 2.0**-40


def _probe(forward: FunctionType, module: Any, x: Tensor) -> tuple[RMSNorm, Rotary, bool] | None:
    """Returns the kernel's options for such an x, and if `forward` keeps its order in memory."""
    weight, generator = getattr(module, "weight", None), torch.Generator().manual_seed(0)
    # A weight has an entry for each channel, and may have a row for each head.
    last = x.shape[-1:] if weight is None else weight.shape
    shape = (*(2, 5, 3, 3)[: x.ndim - len(last)], *last)
    if x.shape[-len(last) :] != last or x.ndim <= len(last) or len(last) > 2:
        return None

    def run(x: Tensor, values: Tensor) -> Any:
        module.weight = None if weight is None else values
        with torch.autocast("cpu", enabled=False):
            result = forward(module, copy := x.clone())
        return result.double() if torch.equal(copy, x) else None

    tiny = torch.full(shape, _TINY).float().transpose(0, -2).contiguous().transpose(0, -2)
    results = [run(tiny, tiny.new_full(last, each)) for each in (0, 1)]
    of_zero, of_one = (each.flatten()[0].item() for each in results)
    gain, offset = (of_one, 0.0) if weight is None else (of_one - of_zero, of_zero)
    eps, offset = float(f"{(_TINY / gain) ** 2:.6g}"), round(offset / gain, 5)
    unturned = Rotary(frequencies=[0.0] * (shape[-1] // 2), dim=shape[-1])

    def agrees(norm: RMSNorm, size: float, of_x: torch.dtype, of_weight: torch.dtype) -> bool:
        x, values = (2 * torch.rand(each, generator=generator) - 0.8 for each in (shape, last))
        x, values = (size * x).to(of_x), values.to(of_weight)
        how: dict[str, Any] = {"norm_weight": None if weight is None else values.double().numpy()}
        ours = reference.apply_rotary(x.double().numpy(), unturned, seq_axis=0, norm=norm, **how)
        rounding = max(torch.finfo(each).eps for each in (of_x, of_weight, torch.float32))
        theirs = run(x, values).numpy()
        return theirs.shape == shape and abs(ours - theirs).max() <= 8 * rounding * abs(ours).max()

    dtypes = (torch.float32, torch.float32), (x.dtype, (x if weight is None else weight).dtype)
    for norm in (RMSNorm(eps, offset), RMSNorm(eps, offset, across_heads=True)):
        if all(agrees(norm, size, *each) for size in (eps**0.5, 1, 3e4) for each in dtypes):
            return norm, unturned, not results[0].is_contiguous()
    return None


def survey(named: dict[str, nn.Module], layers: Collection[nn.Module]) -> Iterator[Outcome]:
    """Probes each norm of q or k in those layers, on the kind of x that it probably gets."""
    for name, module in named.items():
        owner, _, last = name.rpartition(".")
        if named.get(owner) not in layers or not _NAME.match(last) or type(module) is nn.Identity:
            continue
        shape = getattr(getattr(module, "weight", None), "shape", None)
        x = torch.zeros(1, 1, *shape or getattr(module, "normalized_shape", (16,))).float()
        forward, norm, reason = innermost_forward(type(module)), None, "other code has replaced it"
        if forward in unwrapped(module.forward):
            norm, *_ = Memo(redirect.own(forward)).get(module, None, _probe, x) or [None]
            reason = "" if norm else "it is no RMSNorm that the probe knows"
        yield Outcome(name, None, None, "left" if reason else "exact", reason, None, norm)


def _probe_call(forward: FunctionType, stand_in: Any, module: nn.Module, x: Tensor) -> Any:
    found = has_kernels(x) and x.dtype in FLOATS and _probe(forward, stand_in, x)
    # The dtype may depend on the device's rules for autocast, so the real call has to show it.
    return found and (*found, forward(module, x).dtype)


def take(memo: Memo, module: Any, x: Any) -> Tensor | None:
    """Returns the normed x, or None if `forward` has to run."""
    if type(x) is not Tensor or watched() or x.is_nested:
        return None
    weight, shape, of_x, device = getattr(module, "weight", None), x.shape, x.dtype, x.device
    of_weight = None if weight is None else (type(weight), weight.dtype, weight.shape)
    last = shape[-2:] if of_weight and len(of_weight[2]) == 2 else shape[-1:]
    kind = of_x, device, len(shape), last, of_weight, autocast_dtype(x)
    if not (found := memo.get(module, kind, _probe_call, module, x)):
        return None
    norm, unturned, keeps_order, dtype = found

    def run(x: Tensor, _axis: int = 0) -> Tensor:
        return apply_rotary(x, unturned, seq_axis=0, norm=norm, norm_weight=weight)

    if dtype is of_x and x.is_contiguous():
        return run(x)
    if x.stride(-1) != 1 or (keeps_order and (len(last) == 2 or norm.across_heads)):
        return None  # The heads must stay the last axis of the tokens.
    wide = x.to(torch.promote_types(of_x, dtype))
    return (in_memory_order(wide, 0, run) if keeps_order else run(wide)).to(dtype)
