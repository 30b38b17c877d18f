"""Each public function's arguments to a `Request`, with the checks that need no array."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._spec import LEARNED, Fourier, Nerf, Spec
from ..encodings import Grid, Rotary, Sinusoidal, _sinusoidal
from . import operations, values
from .names import BACKENDS, CONVENTIONS, Array, Backend
from .request import Arrays, Options, Pair, Request

_PLAIN_ROTARY = Rotary()
_FOURIER = {
    (layout, cos_first): Fourier(layout, cos_first)
    for layout in ("halves", "interleaved")
    for cos_first in (False, True)
}


def _backend(backend: object) -> Backend | None:
    return None if backend is None else values.choice("backend", backend, BACKENDS)


def split_encoding(encoding: object) -> tuple[Spec, Array]:
    """Its description, and its table if it is learned."""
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
    return LEARNED, encoding


def _split_offset(offset: object) -> tuple[int, Array]:
    if offset is None:
        return 0, None
    if values.is_integer(offset):
        return values.integer("offset", offset), None
    if isinstance(offset, np.generic) or not (
        isinstance(offset, (list, tuple)) or hasattr(offset, "shape")
    ):
        raise TypeError(
            f"offset must be an int or an integer array, not {type(offset).__name__} ({offset!r}); "
            "pass real numbers as positions"
        )
    return 0, offset


class _Usual(int):
    """The default of `seq_axis`, as against a -2 that the caller wrote. It is parsed as None."""


USUAL_AXIS: int = _Usual(-2)


def _axes(seq_axis: object, channel_axis: object) -> dict[str, Any]:
    axis = -2 if seq_axis is None else values.integer("seq_axis", seq_axis)
    channels = values.fixed("channel_axis", channel_axis)
    return {
        "axis": axis,
        "channel_axis": channels,
        "usual_axis": seq_axis is None and channels != -1,
    }


def add(
    x: Array, encoding: object, offset: object, positions: Array, mask: Array, scale: object,
    seq_axis: object, out: Array = None, backend: object = None, channel_axis: object = -1,
) -> Request:  # fmt: skip
    spec, table = split_encoding(encoding)
    (scale, factor), axes = values.factor("scale", scale), _axes(seq_axis, channel_axis)
    start, offsets = _split_offset(offset)
    options = Options(operations.ADD, spec, scale, backend=_backend(backend), **axes)
    arrays = Arrays(x, table, positions, mask=mask, offsets=offsets, factor=factor)
    return Request(options, arrays, start, out)


def concat(
    x: Array, dim: object, encoding: object, offset: object, positions: Array, mask: Array,
    seq_axis: object, out: Array = None, backend: object = None, channel_axis: object = -1,
) -> Request:  # fmt: skip
    spec, table = split_encoding(encoding)
    width, axes = values.width("dim", dim), _axes(seq_axis, channel_axis)
    start, offsets = _split_offset(offset)
    options = Options(operations.CONCAT, spec, width=width, backend=_backend(backend), **axes)
    return Request(options, Arrays(x, table, positions, mask=mask, offsets=offsets), start, out)


def embed(
    ids: Array, weight: Array, encoding: object, offset: object, positions: Array, mask: Array,
    scale: object, seq_axis: object, out: Array = None, backend: object = None,
    padding_idx: int | None = None,
) -> Request:  # fmt: skip
    spec, table = split_encoding(encoding)
    (scale, factor), axis = values.factor("scale", scale), values.integer("seq_axis", seq_axis)
    start, offsets = _split_offset(offset)
    options = Options(
        operations.EMBED, spec, scale, axis=axis, padding_idx=padding_idx, backend=_backend(backend)
    )
    arrays = Arrays(weight, table, positions, ids, mask, offsets, factor=factor)
    return Request(options, arrays, start, out)


def encode(
    positions: Array, dim: object, encoding: object, mask: Array, dtype: str, out: Array = None,
    backend: object = None,
) -> Request:  # fmt: skip
    spec, table = split_encoding(encoding)
    width = values.width("dim", dim)
    options = Options(operations.ENCODE, spec, width=width, dtype=dtype, backend=_backend(backend))
    return Request(options, Arrays(table=table, positions=positions, mask=mask), out=out)


def _check_given_waves(rotary: Rotary, cos: Array, sin: Array) -> None:
    if cos is None or sin is None:
        raise ValueError(f"{'cos' if cos is None else 'sin'} is None, but cos and sin go together")
    for name in ("scaling", "frequencies", "axes"):
        if getattr(rotary, name) is not None:
            raise ValueError(f"cos and sin set the angles, so the Rotary's {name} must be None")


def rotate(
    x: Array, rotary: object, offset: object, positions: Array, seq_axis: object,
    out: Array = None, backend: object = None, coordinates: Array = None, cos: Array = None,
    sin: Array = None,
) -> Request:  # fmt: skip
    """In the request, the encoding has axes only if the positions are coordinates."""
    if rotary is None:
        rotary = _PLAIN_ROTARY
    elif not isinstance(rotary, Rotary):
        raise TypeError(f"rotary must be None or a Rotary, not {rotary!r}")
    if cos is not None or sin is not None:
        _check_given_waves(rotary, cos, sin)
    if coordinates is None:
        rotary = rotary if rotary.axes is None else rotary._with(rotary.scaling, None)
    elif rotary.axes is None:
        raise ValueError("coordinates need a Rotary with axes; for one axis, pass positions")
    elif positions is not None:
        raise ValueError("coordinates take the place of positions: pass only one of the two")
    else:
        positions = coordinates
    axis = values.integer("seq_axis", seq_axis)
    start, offsets = _split_offset(offset)
    options = Options(operations.ROTATE, rotary, axis=axis, backend=_backend(backend))
    return Request(options, Arrays(x, cos, positions, offsets=offsets, phase=sin), start, out)


def rotate_both(
    q: Array, k: Array, rotary: object, offset: object, positions: Array, seq_axis: object,
    backend: object, coordinates: Array, cos: Array, sin: Array, *out: Array,
) -> Pair:  # fmt: skip
    out_q, out_k = out or (None, None)
    request = rotate(q, rotary, offset, positions, seq_axis, out_q, backend, coordinates, cos, sin)
    return operations.paired(request, k, out_k)


def fourier(
    points: Array, weights: Array, dim: object, phase: Array, amplitude: object, layout: object,
    cos_first: object, out: Array = None, backend: object = None,
) -> Request:  # fmt: skip
    order = values.choice("layout", layout, ("halves", "interleaved"))
    amplitude, factor = values.factor("amplitude", amplitude)
    options = Options(
        operations.FEATURES,
        _FOURIER[order, values.flag("cos_first", cos_first)],
        amplitude=amplitude,
        width=None if dim is None else values.width("dim", dim),
        backend=_backend(backend),
    )
    if weights is None:
        raise TypeError("weights is None, but must be a matrix such as gaussian_weights gives")
    arrays = Arrays(table=weights, positions=points, phase=phase, factor=factor)
    return Request(options, arrays, out=out)


def nerf_spec(levels: object, convention: object) -> Nerf:
    if not isinstance(levels, range):
        levels = range(values.integer("levels", levels, 1))
    if len(levels) == 0 or max(abs(levels[0]), abs(levels[-1])) > 127:
        raise ValueError(f"levels is {levels}, but needs one or more exponents from -127 to 127")
    return Nerf(tuple(levels), values.choice("convention", convention, CONVENTIONS))


def nerf(
    points: Array, levels: object, convention: object, out: Array = None, backend: object = None
) -> Request:
    options = Options(operations.FEATURES, nerf_spec(levels, convention), backend=_backend(backend))
    return Request(options, Arrays(positions=points), out=out)
