"""Makes a `Request` of a public function's keyword arguments, with the checks that need no array.

    add(x=x, encoding="whisper", offset=3, seq_axis=None)

Each function here names only the arguments that make up its encoding, and passes the others to
`_request`. That function knows every option by its public name, and raises for a name that it does
not know, so no argument can be lost or mistaken for another.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._spec import LEARNED, Fourier, Harmonics, Nerf, Spec
from ..encodings import Grid, RMSNorm, Rotary, Sinusoidal, _sinusoidal
from ..hash_grid import HashGrid
from . import operations, tracing, values
from .alignment import OF_QUERIES
from .names import ALIGNS, BACKENDS, CONVENTIONS, Align, Array
from .request import Arrays, Operation, Options, Pair, Request

_PLAIN_ROTARY = Rotary()
_FOURIER = {
    (layout, cos_first): Fourier(layout, cos_first)
    for layout in ("halves", "interleaved")
    for cos_first in (False, True)
}


def split_encoding(encoding: object) -> tuple[Spec, Array]:
    """Returns the `Spec` of an `encoding` argument, and its learned table or None."""
    if isinstance(encoding, Grid):
        return encoding, None
    if encoding is None or isinstance(encoding, (str, Sinusoidal)):
        return _sinusoidal("encoding", encoding), None
    if isinstance(encoding, Rotary):
        raise TypeError("encoding is a Rotary, which rotates channels: pass it to apply_rotary")
    if not isinstance(encoding, (list, tuple)) and not hasattr(encoding, "shape"):
        raise TypeError(
            "encoding must be None, a preset's name, a Sinusoidal, a Grid or a 2-D array, "
            f"not {type(encoding).__name__} ({encoding!r})"
        )
    return LEARNED, encoding


class _Usual(int):
    """The type of the default `seq_axis`, which tells it from a -2 that the caller wrote.

    The public functions pass this default on as None.
    """


USUAL_AXIS: int = _Usual(-2)


def _split_offset(offset: object) -> tuple[int, Array]:
    """Returns the offset as an int and an array, of which one is 0 or None."""
    if values.is_integer(offset):
        return values.integer("offset", offset), None
    has_rows = isinstance(offset, (list, tuple)) or hasattr(offset, "shape")
    if offset is not None and (isinstance(offset, np.generic) or not has_rows):
        raise TypeError(
            f"offset must be an int or an integer array, not {type(offset).__name__} ({offset!r}); "
            "pass real numbers as positions"
        )
    return 0, offset


def is_array(number: object) -> bool:
    # torch.compile cannot ask a symbolic number for an attribute, so numbers are ruled out first.
    return not isinstance(number, (int, float, np.generic)) and hasattr(number, "shape")


def _backend(name: str, backend: object) -> str | None:
    return None if backend is None else values.choice(name, backend, BACKENDS)


def checked_align(name: str, align: object) -> Align | None:
    return None if align is None else values.choice(name, align, ALIGNS)


def checked_norm(name: str, norm: object) -> RMSNorm | None:
    if norm is not None and not isinstance(norm, RMSNorm):
        raise TypeError(
            f"{name} must be None or a fastpe.RMSNorm, not {type(norm).__name__}: pass "
            "norm=fastpe.RMSNorm(eps), and a module's weight as norm_weight"
        )
    return norm


#: For each argument that is an array, its field of `Arrays`.
_ARRAYS = {"x": "source", "weight": "source", "weights": "fourier_weights"}
_ARRAYS |= {field: field for field in Arrays._fields}
#: For each argument that needs a check, its field of `Options` and that check.
_OPTIONS: dict[str, tuple[str, Callable[[str, Any], object]]] = {
    "scale": ("scale", values.real),
    "amplitude": ("amplitude", values.real),
    "dropout": ("drop_below", values.drop_below),
    "dim": ("width", values.width),
    "seq_axis": ("axis", values.integer),
    "channel_axis": ("channel_axis", values.fixed),
    "norm": ("norm", checked_norm),
    "align": ("align", checked_align),
    "backend": ("backend", _backend),
}


def _request(operation: Operation, encoding: Spec, given: dict[str, Any]) -> Request:
    """Sorts the arguments into arrays and options. `Options` refuses a name that it lacks."""
    offset, offsets = _split_offset(given.pop("offset", 0))
    out, arrays, options = given.pop("out", None), {"offsets": offsets}, {}
    for name, value in given.items():
        if name in _ARRAYS:
            arrays[_ARRAYS[name]] = value
        elif name in ("scale", "amplitude") and is_array(value):
            arrays["factor"] = value
        elif name in _OPTIONS:
            field, check = _OPTIONS[name]
            options[field] = check(name, value)
        else:
            options[name] = value
    return Request(Options(operation, encoding, **options), Arrays(**arrays), offset, out)  # type: ignore[arg-type]


def _encoded(operation: Operation, given: dict[str, Any]) -> Request:
    """Builds the request of an operation that takes an `encoding` argument."""
    spec, given["table"] = split_encoding(given.pop("encoding", None))
    return _request(operation, spec, given)


def _along_x(operation: Operation, given: dict[str, Any]) -> Request:
    """Builds the request of an operation that takes `seq_axis` and `channel_axis`.

    A `seq_axis` of None means the default, -2. Unlike a -2 that the caller wrote, the default moves
    to another axis if it turns out to be the channel axis.
    """
    if given.get("seq_axis") is None:
        given["seq_axis"] = -2
        given["usual_axis"] = values.fixed("channel_axis", given.get("channel_axis", -1)) != -1
    return _encoded(operation, given)


def add(**given: object) -> Request:
    return _along_x(operations.ADD, given)


def concat(**given: object) -> Request:
    return _along_x(operations.CONCAT, given)


def embed(**given: object) -> Request:
    return _encoded(operations.EMBED, given)


def encode(**given: object) -> Request:
    return _encoded(operations.ENCODE, given)


def _check_given_waves(rotary: Rotary, cos: object, sin: object) -> None:
    if cos is None or sin is None:
        raise ValueError(f"{'cos' if cos is None else 'sin'} is None, but cos and sin go together")
    for name in ("scaling", "frequencies", "axes"):
        if getattr(rotary, name) is not None:
            raise ValueError(f"cos and sin set the angles, so the Rotary's {name} must be None")


def rotate(rotary: object = None, coordinates: object = None, **given: object) -> Request:
    """Builds the request of a rotation.

    The request's `Rotary` keeps its `axes` only if the caller gave coordinates, so later code can
    tell from `axes` whether the positions are coordinates.
    """
    if rotary is None:
        rotary = _PLAIN_ROTARY
    elif not isinstance(rotary, Rotary):
        raise TypeError(f"rotary must be None or a Rotary, not {rotary!r}")
    if given.get("cos") is not None or given.get("sin") is not None:
        _check_given_waves(rotary, given.get("cos"), given.get("sin"))
    if coordinates is None:
        if rotary._needs_coordinates:
            raise ValueError(
                "this Rotary is for a grid, where each axis has a coordinate of its own: pass "
                f"coordinates, with a last axis of size {max(rotary.axes or ()) + 1}"
            )
        rotary = rotary if rotary.axes is None else rotary._with(rotary.scaling, None)
    elif rotary.axes is None:
        raise ValueError("coordinates need a Rotary with axes; for one axis, pass positions")
    elif given.get("positions") is not None:
        raise ValueError("coordinates take the place of positions: pass only one of the two")
    else:
        given["positions"] = coordinates
    operation = operations.ROTATE if given.get("norm") is None else operations.NORMED_ROTATE
    return _request(operation, rotary, given)


def split_weights(norm_weight: object) -> tuple[Array, Array]:
    """Returns the weights of q and of k, given the `norm_weight` of `apply_rotary_qk`.

    Pickled fx graphs refer to this function by its name, so that must not change.
    """
    if isinstance(norm_weight, (tuple, list)) and len(norm_weight) == 2:
        return norm_weight[0], norm_weight[1]
    if norm_weight is None:
        return None, None
    if not tracing.is_proxy(norm_weight):
        raise TypeError("norm_weight must be a pair of arrays, one for q and one for k")
    both = tracing.defer(split_weights, norm_weight=norm_weight)
    return both[0], both[1]


def rotate_both(
    q: object, k: object, out_q: object = None, out_k: object = None, **given: object
) -> Pair:
    """Builds the requests of q and k. An argument such as `q_positions` applies to q alone."""
    names = [name for name in given if name.startswith(OF_QUERIES)]
    changes = {name[len(OF_QUERIES) :]: given.pop(name) for name in names}
    own = rotate(x=q, out=out_q, **given | changes) if changes else None
    return operations.paired(rotate(x=q, out=out_q, **given), k, out_k, own)


def fourier(
    points: object, dim: object, layout: object, cos_first: object, **given: object
) -> Request:
    order = values.choice("layout", layout, ("halves", "interleaved"))
    spec = _FOURIER[order, values.flag("cos_first", cos_first)]
    if given["weights"] is None:
        raise TypeError("weights is None, but must be a matrix such as gaussian_weights gives")
    if dim is not None:
        given["dim"] = dim
    return _request(operations.FEATURES, spec, given | {"positions": points})


def nerf_spec(levels: Any, convention: object, include_input: object) -> Nerf:
    """`levels` is a count, or a sequence of exponents. Whole exponents are kept as ints."""
    if not hasattr(levels, "__len__") or values.is_integer(levels):
        levels = range(values.fixed("levels", levels, 1))
    exponents = [values.finite("levels", k) for k in values.entries("levels", levels, "level")]
    if max(map(abs, exponents)) > 127:
        raise ValueError(f"levels is {levels}, but needs one or more exponents from -127 to 127")
    return Nerf(
        tuple([int(k) if k == int(k) else k for k in exponents]),
        values.choice("convention", convention, CONVENTIONS),
        None if include_input is None else values.flag("include_input", include_input),
    )


def nerf(
    points: object, levels: object, convention: object, include_input: object, **given: object
) -> Request:
    """Builds the request of NeRF's features. `levels` may be a finished `Nerf`."""
    spec = levels if isinstance(levels, Nerf) else nerf_spec(levels, convention, include_input)
    return _request(operations.FEATURES, spec, given | {"positions": points})


def harmonics_spec(levels: object) -> Harmonics:
    return Harmonics(values.fixed("levels", levels, 1, 8))


def harmonics(directions: object, levels: object, **given: object) -> Request:
    spec = harmonics_spec(levels)
    return _request(operations.HARMONICS, spec, given | {"positions": directions})


def checked_grid(grid: object) -> HashGrid:
    if not isinstance(grid, HashGrid):
        remedy = ": call HashGrid.from_config on it" * isinstance(grid, dict)
        raise TypeError(f"grid must be a fastpe.HashGrid, not {type(grid).__name__}{remedy}")
    return grid


def hashed(points: object, grid: object, **given: object) -> Request:
    return _request(operations.HASH, checked_grid(grid), given | {"positions": points})
