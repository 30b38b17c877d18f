"""Which apply function a model's attention layers call, found by running each until it does."""

import contextlib
import inspect
import itertools
from unittest import mock

import torch
from torch import nn

from fastpe.hf import _functions

_TOKENS = 7


class _CalledError(Exception):
    """Stops a layer at its apply function. The message is that function's name."""


def _recorder(name: str) -> object:
    def record(*_: object, **__: object) -> None:
        raise _CalledError(name)

    return record


def _call(layer: nn.Module, shape: tuple[int, ...], tables: object) -> None:
    """Calls the layer on the meta device, with a guess for each argument that it needs."""
    x = torch.empty(shape, device="meta")
    known = dict.fromkeys(("query", "key", "value"), x) | {"position_embeddings": tables}
    known["position_ids"] = torch.arange(_TOKENS, device="meta")[None]
    _, *rest = inspect.signature(layer.forward).parameters.values()
    named = [each for each in rest if each.kind == each.POSITIONAL_OR_KEYWORD]
    needed = [each.name for each in named if each.default is each.empty or each.name in known]
    layer(x, **{name: known.get(name) for name in needed})


def called_by(layer: nn.Module) -> str | None:
    """Returns the name of the apply function that the layer calls, or None if none is reached."""
    used = _functions.used_by(type(layer))
    scope = inspect.unwrap(type(layer).forward).__globals__
    widths = {each.in_features: None for each in layer.modules() if isinstance(each, nn.Linear)}
    table = torch.empty(1, _TOKENS, 2, device="meta")
    with mock.patch.dict(scope, {name: _recorder(name) for name in used}):
        for width, lead in itertools.product(widths, [(1, _TOKENS), (_TOKENS,)]):
            with contextlib.suppress(Exception):
                try:
                    _call(layer, (*lead, width), (table, table))
                except _CalledError as called:
                    return str(called)
    return None


def layers(owner: nn.Module) -> list[nn.Module]:
    """Returns the outermost modules that rotate, except in towers with their own rotary module."""
    if _functions.used_by(type(owner)):
        return [owner]
    towers = [
        c
        for c in owner.children()
        if any("RotaryEmb" in type(g).__name__ for g in c.children())
        and not _functions.used_by(type(c))
    ]
    return [each for child in owner.children() if child not in towers for each in layers(child)]


def functions(owner: nn.Module, layer_types: list[str]) -> dict[str, _functions.Function | None]:
    """Returns the apply function of each layer type, or under "" if the layers have no types.

    The value is None for a type whose layers skip the rotation.
    """
    firsts: dict[str, nn.Module] = {}
    for layer in layers(owner):
        index = getattr(layer, "layer_idx", None)
        known = index is not None and index < len(layer_types)
        firsts.setdefault(layer_types[index] if known else "", layer)
    names = {kind: called_by(layer) for kind, layer in firsts.items()}
    seen = {type(firsts[kind]) for kind, name in names.items() if name}
    found = {}
    for kind, layer in firsts.items():
        used = _functions.used_by(type(layer))
        if names[kind] or type(layer) in seen:
            found[kind] = used.get(names[kind] or "")
        elif len(used) == 1:
            (found[kind],) = used.values()
    return found
