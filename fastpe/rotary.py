"""The rotations that stored fx graphs and modules of fastpe 0.1 call. They refer to these names.

That release had one reading for each of three calls that are now refused. These functions make
those readings explicit, so that what was stored gives the results that it gave then:

- A q that is shorter than k starts at k's first position.
- cos and sin that are half as wide as the head have a column for each pair.
- Without coordinates, every axis takes the token's position.
"""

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


# Loading a graph traces it again, with proxies as keyword arguments. That is the only time that it
# calls these two, so any other caller gets the public function.
def apply_rotary(*given: Any, **named: Any) -> Array:
    is_loading = not given and tracing.is_proxy(*named.values())
    return (rotate if is_loading else rotation.apply_rotary)(*given, **named)


def apply_rotary_qk(*given: Any, **named: Any) -> Array:
    is_loading = not given and tracing.is_proxy(*named.values())
    return (rotate_both if is_loading else rotation.apply_rotary_qk)(*given, **named)
