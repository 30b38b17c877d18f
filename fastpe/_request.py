"""What a public function asks for, in the one form that every layer below it takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from . import _values
from ._spec import Fourier, Nerf, Spec
from .encodings import Grid, Rotary, Sinusoidal, _sinusoidal

#: A NumPy or CuPy array, a PyTorch tensor, a Numba device array, or a nested list.
Array = Any

FLOATS = ("float16", "bfloat16", "float32", "float64")


class Arrays(NamedTuple):
    """The inputs, or something about each, in the order of the kernels' `Call`."""

    source: Any = None  # x, an embedding matrix, or a gradient
    table: Any = None  # a learned table, or Fourier weights
    positions: Any = None  # or points
    ids: Any = None
    mask: Any = None
    offsets: Any = None
    phase: Any = None


class Options(NamedTuple):
    """Whatever else a plan depends on."""

    #: "add", "concat", "embed", "encode", "rotate", "features" or "pullback".
    operation: str
    #: None for a learned table.
    encoding: Any = None
    #: The factor on the source; the features' amplitude; -1 to rotate backwards.
    scale: float = 1.0
    #: `seq_axis`, an axis of the carrier.
    axis: int = -1
    width: int | None = None
    dtype: str | None = None
    #: Above 0, the code's derivative of that order with respect to its angle.
    order: int = 0
    #: A row of the embedding matrix that gets no gradient.
    padding_idx: int | None = None
    backend: str | None = None

    @property
    def carrier(self) -> str:
        """The input whose leading axes are the tokens."""
        if self.operation in ("add", "concat", "rotate"):
            return "source"
        return "ids" if self.operation == "embed" else "positions"

    def leader(self, arrays: Arrays) -> str:
        """The input whose library and device the result takes."""
        if self.operation == "encode" and arrays.table is not None:
            return "table"
        return "source" if self.operation == "embed" else self.carrier

    def name(self, field: str) -> str:
        """What the caller knows an input as."""
        names = {"source": "x", "table": "encoding", "offsets": "offset"}
        if self.operation == "embed":
            names["source"] = "weight"
        if self.operation in ("features", "pullback"):
            names |= {"table": "weights", "positions": "points"}
        return names.get(field, field)


class Request(NamedTuple):
    options: Options
    arrays: Arrays
    offset: int = 0

    def having(self, **changes: Any) -> Request:
        """With other options, arrays or offset, by their fields' names."""
        offset = changes.pop("offset", self.offset)
        arrays = {name: changes.pop(name) for name in Arrays._fields if name in changes}
        return Request(self.options._replace(**changes), self.arrays._replace(**arrays), offset)


def _backend(backend: str | None) -> str | None:
    if backend is None:
        return None
    return _values.choice("backend", backend, ("cpu", "cuda", "reference"))


def split_encoding(encoding: Any) -> tuple[Spec | None, Array]:
    """A description, or else a learned table."""
    if isinstance(encoding, Grid):
        return encoding, None
    if encoding is None or isinstance(encoding, (str, Sinusoidal)):
        return _sinusoidal("encoding", encoding), None
    if isinstance(encoding, Rotary):
        raise TypeError("encoding is a Rotary, which turns channels: pass it to apply_rotary")
    if not isinstance(encoding, (list, tuple)) and not hasattr(encoding, "shape"):
        raise TypeError(
            "encoding must be None, a preset's name, a Sinusoidal, a Grid or a 2-D array, "
            f"not {type(encoding).__name__} ({encoding!r})"
        )
    return None, encoding


def _split_offset(offset: Any) -> tuple[int, Array]:
    if _values.is_integer(offset):
        return _values.integer("offset", offset), None
    if isinstance(offset, np.generic) or not (
        isinstance(offset, (list, tuple)) or hasattr(offset, "shape")
    ):
        raise TypeError(
            f"offset must be an int or an integer array, not {type(offset).__name__} ({offset!r}); "
            "pass real numbers as positions"
        )
    return 0, offset


def sequence(
    operation: str,
    source: Array,
    encoding: Any,
    *,
    offset: Any = 0,
    positions: Array = None,
    mask: Array = None,
    ids: Array = None,
    scale: float = 1.0,
    axis: int = -1,
    width: int | None = None,
    dtype: str | None = None,
    backend: str | None = None,
) -> Request:
    """A request for an operation on tokens that have positions."""
    if operation != "rotate":
        spec, table = split_encoding(encoding)
    elif encoding is None or isinstance(encoding, Rotary):
        spec, table = _PLAIN_ROTARY if encoding is None else encoding, None
    else:
        raise TypeError(f"rotary must be None or a Rotary, not {encoding!r}")
    if operation in ("concat", "encode"):
        width = _values.integer("dim", width)
    scale, axis = _values.real("scale", scale), _values.integer("seq_axis", axis)
    start, offsets = _split_offset(offset)
    options = Options(operation, spec, scale, axis, width, dtype, 0, None, _backend(backend))
    return Request(options, Arrays(source, table, positions, ids, mask, offsets, None), start)


_PLAIN_ROTARY = Rotary()


def fourier(
    points: Array,
    weights: Array,
    dim: int | None,
    phase: Array,
    amplitude: float,
    layout: str,
    cos_first: bool,
    backend: str | None = None,
) -> Request:
    layout = _values.choice("layout", layout, ("halves", "interleaved"))
    options = Options(
        "features",
        _FOURIER[layout, _values.flag("cos_first", cos_first)],
        _values.real("amplitude", amplitude),
        width=None if dim is None else _values.integer("dim", dim),
        backend=_backend(backend),
    )
    if weights is None:
        raise TypeError("weights is None, but must be a matrix such as gaussian_weights gives")
    return Request(options, Arrays(table=weights, positions=points, phase=phase))


_FOURIER = {
    (layout, cos_first): Fourier(layout, cos_first)
    for layout in ("halves", "interleaved")
    for cos_first in (False, True)
}


def nerf_spec(levels: int | range, convention: str) -> Nerf:
    if not isinstance(levels, range):
        levels = range(_values.integer("levels", levels, 1))
    if len(levels) == 0 or max(abs(levels[0]), abs(levels[-1])) > 127:
        raise ValueError(f"levels is {levels}, but needs one or more exponents from -127 to 127")
    conventions = ("paper", "nerf-code", "shap-e", "nerfstudio")
    return Nerf(tuple(levels), _values.choice("convention", convention, conventions))


def nerf(points: Array, spec: Nerf, backend: str | None = None) -> Request:
    return Request(Options("features", spec, backend=_backend(backend)), Arrays(positions=points))
