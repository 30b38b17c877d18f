"""Finding a model's rotary modules, and probing what can replace each. The model is not changed."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from .._call.names import LAYOUTS
from ..encodings import Rotary
from . import _functions, _probe
from ._functions import Function
from ._probe import ProbedModule
from ._proxies import Replacement, Replacements
from ._report import Outcome

_ROTARY = re.compile(r"(Rotary|Ro[pP][eE])\w*Emb|Rotary$")


class Finding(NamedTuple):
    """What the survey found out about one rotary module."""

    module: nn.Module
    #: The modules, usually attention layers, that call an apply function with its cos and sin.
    users: list[nn.Module]
    #: The keys are layer types, or None if the module takes no layer type.
    replacements: dict[str | None, Replacements]
    outcomes: list[Outcome]


def _frequencies(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the module's `inv_freq` buffers by layer type, or under "" if it has no types."""
    named = module.named_buffers(recurse=False)
    found = {
        name.removesuffix("inv_freq").rstrip("_"): b
        for name, b in named
        if name.endswith("inv_freq")
    }
    return {name: each for name, each in found.items() if not name.endswith(("original", "long"))}


def _candidates(probed: ProbedModule) -> Iterator[Rotary]:
    """Yields the rotations that the module may compute, for the probe to check.

    The first is the one that the config describes. The second is an unscaled rotation whose base is
    estimated from the module's `inv_freq` buffer.
    """
    with contextlib.suppress(TypeError, ValueError), warnings.catch_warnings():
        # Warnings about guesses do not matter, since the probe checks the result.
        warnings.simplefilter("ignore")
        yield Rotary.from_config(probed.config, layer_type=probed.layer_type)
    kind = getattr(probed.module, "rope_type", "default")
    if (kind.get(probed.layer_type) if isinstance(kind, dict) else kind) != "default":
        # The scaling might begin beyond the probe's positions, where a wrong guess would pass.
        return
    with contextlib.suppress(ArithmeticError, LookupError, ValueError, RuntimeError):
        rates = _frequencies(probed.module)[probed.layer_type or ""]
        base = float(rates[-1]) ** (-len(rates) / (len(rates) - 1))
        yield Rotary(float(f"{base:.5g}"), dim=2 * len(rates))


def _exact_match(probed: ProbedModule, function: Function) -> _probe.Match | None:
    """Returns a `Match` with which fastpe can compute the angles itself, or None."""
    for rotary in _candidates(probed):
        # A one-axis rotation would match an M-RoPE module on text, but be wrong for images.
        if rotary.axes or probed.axes() == 1:
            for layout in sorted(LAYOUTS, key=rotary.layout.__ne__):
                if match := _probe.find(
                    probed, function, dataclasses.replace(rotary, layout=layout)
                ):
                    return match
    return None


def _find_replacement(
    probed: ProbedModule, name: str, function: Function
) -> tuple[Replacement | None, Outcome]:
    """Returns the replacement for one apply function, or None, and the outcome to report."""
    outcome = Outcome(
        "", probed.layer_type, name, "left", "it is no rotation of pairs that the probe knows"
    )
    if not (0 < len(_functions.signature_of(function).inputs) <= 2):
        return None, outcome
    learns = bool(list(probed.module.parameters()))
    if match := None if learns else _exact_match(probed, function):
        outcome = outcome._replace(status="exact", reason="", rotary=match.rotary)
    elif match := _probe.find_pairing(probed, function):
        reason = "its frequencies are learned" if learns else "its frequencies could not be derived"
        outcome = outcome._replace(status="fused", reason=reason, rotary=match.rotary)
    else:
        return None, outcome
    return Replacement(match, *_probe.promotes(probed, function, match)), outcome


@torch.no_grad()
def examine(module: nn.Module, users: list[nn.Module], config: object) -> Finding:
    """Probes one rotary module, for each layer type, with each apply function of its users."""
    names = list(inspect.signature(_functions.original_class(type(module)).forward).parameters)[2:]
    functions = {
        _functions.key(n, f): (n, f) for u in users for n, f in _functions.used_by(type(u)).items()
    }
    reason = None
    if names not in (["position_ids"], ["position_ids", "layer_type"]):
        reason = "it does not take position_ids"
    elif not functions:
        reason = "no layer calls an apply function for it"
    elif any(each.is_meta for each in module.buffers()):
        reason = "it is on the meta device, where it cannot be checked"
    if reason:
        return Finding(module, [], {}, [Outcome("", None, None, "left", reason)])

    found = Finding(module, users, {}, [])
    for layer_type in list(_frequencies(module)) if "layer_type" in names else [None]:
        replacements = {}
        for key, (name, function) in functions.items():
            replacement, outcome = _find_replacement(
                ProbedModule(module, layer_type, config), name, function
            )
            found.outcomes.append(outcome)
            if replacement:
                replacements[key] = replacement, len(_functions.signature_of(function).tables)
        if replacements:
            found.replacements[layer_type] = Replacements(
                {key: replacement for key, (replacement, _) in replacements.items()},
                max(n for _, n in replacements.values()),
            )
    return found


def survey(model: nn.Module) -> list[Finding]:
    """Returns a `Finding` for each rotary module in the model."""
    named = dict(model.named_modules())
    rotates = {cls: bool(_functions.used_by(cls)) for cls in set(map(type, named.values()))}
    findings = []
    for name, module in named.items():
        if rotates[type(module)] or not (
            _ROTARY.search(type(module).__name__) or _frequencies(module)
        ):
            continue
        owner, users = name, list[nn.Module]()
        # Its users are the layers that rotate inside the nearest ancestor that has such layers.
        while owner and not users:
            owner = owner.rpartition(".")[0]
            users = [each for each in named[owner].modules() if rotates[type(each)]]
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            found = examine(
                module, users, getattr(module, "config", getattr(named[owner], "config", None))
            )
        findings.append(
            found._replace(outcomes=[each._replace(module=name) for each in found.outcomes])
        )
    return findings
