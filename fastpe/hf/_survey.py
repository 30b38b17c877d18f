"""Finding a model's rotations, and probing what fastpe can do for each, without changing it."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from ..encodings import Rotary
from . import _angles, _functions, _wrapping
from ._forms import Form
from ._report import Outcome
from ._tables import Angles

_ROTARY = re.compile(r"(Rotary|Ro[pP][eE])\w*Emb|Rotary$|Emb\w*Rope$")
#: An attribute or config key of one of these names is None or False in a model that has the code
#: for a rotation, but does not use it.
_SWITCHES = ("rope", "rotary_emb", "rotary_embeddings", "use_rotary_positional_embeddings")
_NO_POSITIONS = "they are not computed from a tensor of positions"


class Finding(NamedTuple):
    """What the survey found out about one rotary module, or about a layer that has none."""

    module: nn.Module
    #: The modules, usually attention layers, that call an apply function which fastpe can replace.
    users: list[nn.Module]
    #: The keys are layer types, or None if the module takes no layer type.
    angles: dict[str | None, Angles]
    outcomes: list[Outcome]
    #: Whether the module's frequencies differ from what its config describes.
    contradicts: bool = False


def _is_kernelized(function: Any) -> bool:
    """Returns whether the `kernels` package has put a kernel of its own in a function's place."""
    own = getattr(type(function), "forward", None)
    return own is not None and getattr(function.forward, "__func__", None) is not own


def _forms(layer: nn.Module) -> dict[str, list[Form]]:
    """Returns the forms in which each apply function is a rotation, that of its defaults first."""
    found: dict[str, list[Form]] = {}
    for name, each in _functions.used_by(*_functions.classes_of(layer)).items():
        # That package may give each layer a copy of the function, and replace the copy.
        copies = [c for c in vars(layer).get("_kernel_funcs", {}).values() if type(c) is type(each)]
        inner = [] if any(map(_is_kernelized, [each, *copies])) else _functions.innermost(each)
        calls = (_wrapping.wrapper_for(function).findings.calls for function in inner)
        found[name] = [checked.form for each in calls for checked in each.values()]
    return found


def _paired(rotary: Rotary | None, forms: list[Form]) -> Rotary | None:
    """Returns the rotation to report, with the layout that the apply function has.

    Without a `rotary`, that is only the layout, or None if an argument of the function chooses it.
    """
    layouts: list[Any] = ["interleaved" if each.deinterleaves else each.layout for each in forms]
    if rotary is None:
        return Rotary(layout=layouts[0]) if len(set(layouts)) == 1 else None
    return rotary if rotary.layout in layouts else dataclasses.replace(rotary, layout=layouts[0])


def _outcome(
    name: str, forms: list[Form], layer_type: str | None, rotary: Rotary | None, reason: str
) -> Outcome:
    if not forms:
        reason = "it is no rotation of pairs that the probe knows, or other code has replaced it"
        return Outcome("", layer_type, name, "left", reason)
    status: Any = "fused" if rotary is None else "exact"
    return Outcome("", layer_type, name, status, "" if rotary else reason, _paired(rotary, forms))


def examine(module: nn.Module, users: list[nn.Module], config: object) -> Finding:
    """Probes one rotary module, for each layer type, with each apply function of its users."""
    forms = {each: _forms(each) for each in users}
    functions = [pair for each in forms.values() for pair in each.items()]
    fusing = [each for each in users if any(forms[each].values())]
    reason = None
    if not functions:
        reason = "no layer calls an apply function for it"
    elif _angles.takes_positions(type(module)) and any(each.is_meta for each in module.buffers()):
        reason = "it is on the meta device, where it cannot be checked: load the weights first"
    if reason:
        return Finding(module, [], {}, [Outcome("", None, None, "left", reason)])

    found = Finding(module, fusing, {}, [])
    for layer_type in _angles.layer_types(module):
        rotary, reason = None, "its frequencies could not be derived"
        if not _angles.takes_positions(type(module)):
            reason = _NO_POSITIONS
        elif list(module.parameters()):
            reason = "its frequencies are learned"
        elif fusing:
            rotary, angles, contradicts = _angles.derive(module, config, layer_type)
            found = found._replace(contradicts=found.contradicts or contradicts)
            found.angles.update({layer_type: angles} if angles else {})
        outcomes = (_outcome(name, each, layer_type, rotary, reason) for name, each in functions)
        found.outcomes.extend(dict.fromkeys(outcomes))
    return found


def is_rotary(module: nn.Module) -> bool:
    """Returns whether the module looks like one that computes cos and sin."""
    is_axial = {"axes_dim", "theta"} <= vars(module).keys()
    return bool(_ROTARY.search(type(module).__name__) or is_axial or _angles.frequencies(module))


def _is_switched_off(module: nn.Module) -> bool:
    config = vars(module).get("_internal_dict")  # This is where diffusers keeps a model's config.
    settings = {**vars(module), **(config if isinstance(config, Mapping) else {})}
    switches = [settings[name] for name in _SWITCHES if name in settings]
    return any(each is None or each is False for each in switches)


def _ancestors(name: str, named: dict[str, nn.Module]) -> list[str]:
    """Returns the names of the modules that hold the one of this name, the nearest first."""
    parts = name.split(".") if name else []
    names = (".".join(parts[:count]) for count in reversed(range(len(parts))))
    return [each for each in names if each in named]  # A pipeline itself is no module.


def survey(named: dict[str, nn.Module]) -> list[Finding]:
    """Returns a `Finding` for each rotary module, and for each layer that rotates without one."""
    used_by = functools.cache(_functions.used_by)
    rotating = {name: each for name, each in named.items() if used_by(*_functions.classes_of(each))}
    # A layer may keep its frequencies itself, and a rotary module may have a method that rotates.
    sources = {
        name: each
        for name, each in named.items()
        if is_rotary(each) and (name not in rotating or _ROTARY.search(type(each).__name__))
    }
    layers = {name: _ancestors(name, named) for name in rotating if name not in sources}
    findings, served = {}, set()
    for name, module in sources.items():
        # Its users are the layers that rotate inside the nearest ancestor that has such layers.
        users, config = [], None
        for owner in _ancestors(name, named):
            if users := [each for each, held in layers.items() if owner in (each, *held)]:
                config = getattr(named[owner], "config", None)
                break
        users += [name] * (name in rotating)
        served.update(users)
        config = getattr(module, "config", config)
        findings[name] = examine(module, [named[each] for each in users], config)
    for name, held in layers.items():
        if name not in served and not any(_is_switched_off(named[each]) for each in (name, *held)):
            forms = _forms(named[name])
            reason = "no rotary module of the model computes them"
            outcomes = [_outcome(n, each, None, None, reason) for n, each in forms.items()]
            findings[name] = Finding(named[name], [named[name]] * any(forms.values()), {}, outcomes)
    return [
        found._replace(outcomes=[each._replace(module=name) for each in found.outcomes])
        for name, found in findings.items()
    ]
