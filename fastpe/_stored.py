"""Translates what earlier releases stored, as it is loaded.

A pickle or an fx graph refers to classes and functions by name, and a pickled module has only the
attributes that its release gave it. The tables at the end supply the names and attributes.

fastpe 0.1 also had one reading for each of three rotations that are now refused. `rotate` and
`rotate_both` make those readings explicit, so that what was stored gives the same results:

- A q that is shorter than k starts at k's first position.
- cos and sin that are half as wide as the head have a column for each pair.
- Without coordinates, every axis takes the token's position.
"""

import functools
import importlib
import pkgutil
import sys
from collections import namedtuple
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import rotation
from ._call import rotations, tracing
from ._call.names import Array
from .encodings import Rotary


def _spelled_out(x: Array, named: dict[str, Any]) -> dict[str, Any]:
    rotary = named["rotary"] or Rotary()
    if named.get("cos") is not None:
        rotary = rotations.of_whole_head(rotary, x)
    elif named.get("coordinates") is None:
        rotary = rotary._with(rotary.scaling, None)
    return named | {"rotary": rotary}


def rotate(x: Array, **named: Any) -> Array:
    if tracing.is_proxy(x, *named.values()):
        return tracing.defer(rotate, x=x, **named)
    return rotation.apply_rotary(x, **_spelled_out(x, named))


def rotate_both(q: Array, k: Array, **named: Any) -> Array:
    if tracing.is_proxy(q, k, *named.values()):
        return tracing.defer(rotate_both, q=q, k=k, **named)
    named.setdefault("align", "start")
    return rotation.apply_rotary_qk(q, k, **_spelled_out(q, named))


def _while_loading(then: Callable[..., Array], now: Callable[..., Array]) -> Callable[..., Array]:
    """Returns a function that is `then` for a graph that is being loaded, and `now` for all else.

    Loading a graph traces it again, with proxies as keyword arguments.
    """

    def function(*given: Any, **named: Any) -> Array:
        return (then if not given and tracing.is_proxy(*named.values()) else now)(*given, **named)

    return function


def _blank(base: type, _rotary: bool = False) -> object:
    """Returns an empty patched module of format 2 or 3, for pickle to fill."""

    def fill(module: Any, state: dict[str, Any]) -> None:
        module.__class__ = base
        hf = importlib.import_module("fastpe.hf")  # It imports this module.
        angles, by_layer_type = state.pop("_fastpe_angles", {}), state.pop("_fastpe_ways", {})
        module.__setstate__(state)
        for layer_type, ways in by_layer_type.items():  # Format 2 has only the `Rotary`.
            for way in (each for each in ways.by_function.values() if each.match.columns is None):
                found = hf._angles.matching(module, way.match.rotary, layer_type)
                angles |= {layer_type: found} if found else {}
        hf._marks.put(module, hf._marks.Mark(hf._functions.classes_of(module), angles, False))

    return object.__new__(type(base.__name__, (base,), {"__setstate__": fill}))


def _rename_input(name: str, _module: Any, args: Any, named: dict[str, Any]) -> tuple[Any, Any]:
    """The hook with which a converted module of format 3 takes x under its old name."""
    return args, {"x" if key == name else key: value for key, value in named.items()}


#: For each module, the names that it no longer has. A string says where the object is now.
_NAMES: dict[str, dict[str, Any]] = {
    "fastpe.rotary": {
        "apply_rotary": _while_loading(rotate, rotation.apply_rotary),
        "apply_rotary_qk": _while_loading(rotate_both, rotation.apply_rotary_qk),
    },
    "fastpe.nn._convert": {"_rename_input": _rename_input},
    "fastpe.nn.rotary": {"_rotate_ends": functools.partial(rotate_both, align="end")},
    "fastpe.nn.sequences": {"RotaryEmbedding": "fastpe.nn.rotary:RotaryEmbedding"},
    "fastpe.hf._classes": {"_blank": _blank},
    "fastpe.hf._report": {"Part": "fastpe.hf._report:Outcome"},
    "fastpe.hf._stand_ins": {
        "Ways": namedtuple("Ways", "by_function table_count"),
        "Way": namedtuple("Way", "match widens always_widens"),
    },
    "fastpe.hf._probe": {
        "Match": namedtuple("Match", "arrangement rotary deinterleaves partial heads columns"),
        "Arrangement": namedtuple("Arrangement", "positions inputs"),
    },
}
#: For each class of `fastpe.nn`, the value of each attribute that a pickle may lack.
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "_Additive": {"channel_axis": -1, "fused_dropout": False},
    "PositionalEncoding": {"_knows_its_axes": True},
    "RotaryEmbedding": {"align": "start", "norm": None, "_guesses": True},
    "FourierEmbedding": {"_initial": None},
    "NerfEncoding": {"include_input": None},
}


def former_names(module: str) -> Callable[[str], Any]:
    """Returns the `__getattr__` with which a module finds the names that it no longer has."""

    def find(name: str) -> Any:
        if name not in _NAMES[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        found = _NAMES[module][name]
        return pkgutil.resolve_name(found) if isinstance(found, str) else found

    return find


class Upgraded:
    """A base of PyTorch modules, which fills in the attributes that a pickle lacks."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        for cls in type(self).__mro__:
            if cls.__module__.startswith("fastpe.nn."):
                state = _ATTRIBUTES.get(cls.__name__, {}) | state
        super().__setstate__(state)  # type: ignore[misc]


# These modules no longer have a file.
for _name in ("fastpe.rotary", "fastpe.hf._classes", "fastpe.hf._stand_ins"):
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_NAMES[_name])
