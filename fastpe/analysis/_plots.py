"""Pictures of an encoding. Each draws on `ax`, or on a new pyplot figure, and returns the axes."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._call import values
from .._call.names import Array
from ..additive import Encoding, encode
from ..encodings import Sinusoidal, _sinusoidal
from . import _error
from ._inputs import on_host
from ._pairs import pair_columns
from ._similarity import directions

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURE: dict[str, Any] = {"figsize": (8, 4), "layout": "constrained"}
MAX_POSITIONS = 2**20
MAX_VALUES = 2**25
MAX_ERROR_WIDTH = 2**14


def matplotlib_module(name: str) -> Any:
    try:
        return importlib.import_module(f"matplotlib.{name}")
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install matplotlib") from error


def _check_size(length: int, dim: int) -> None:
    if length > MAX_POSITIONS or length * dim > MAX_VALUES:
        raise ValueError(
            f"length is {length} and dim is {dim}, but a plot takes at most 2**20 positions and "
            "2**25 values, far more than a figure has pixels: draw fewer"
        )


def _axes(ax: Axes | None) -> Axes:
    return matplotlib_module("pyplot").subplots(**FIGURE)[1] if ax is None else ax


def _finish_lines(ax: Axes, title: str, ylabel: str) -> Axes:
    ax.set(title=title, xlabel="position", ylabel=ylabel)
    ax.margins(x=0)
    ax.grid(alpha=0.3)
    return ax


def plot_table(
    length: int = 128, dim: int = 128, encoding: Encoding = None, *, ax: Axes | None = None
) -> Axes:
    """Draws the `(length, dim)` table as a heat map, with one row for each position.

    Args:
        length: the number of positions.
        dim: the number of channels.
        encoding: None, a preset's name, a `Sinusoidal` or a learned table.
        ax: the matplotlib axes to draw on and return. By default, a new figure is made.

    >>> axes = fastpe.analysis.plot_table(64, 32, "whisper")
    """
    length, dim = values.integer("length", length, 1), values.integer("dim", dim, 1)
    _check_size(length, dim)
    table = on_host("encoding", encode(length, dim, encoding))
    limit = float(np.abs(table[np.isfinite(table)]).max(initial=0)) or 1.0
    ax = _axes(ax)
    image = ax.imshow(table, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="value")
    ax.set(title=f"The encoding at width {dim}", xlabel="channel", ylabel="position")
    ax.locator_params(integer=True)
    return ax


def _channels(channels: Sequence[int] | None, dim: int, encoding: Sinusoidal) -> list[int]:
    if channels is None:
        sines, cosines = pair_columns(encoding, dim)
        pairs = sorted({len(sines) // 5, 2 * len(sines) // 5}) if dim > 1 else []
        return [int(side[k]) for k in pairs for side in (sines, cosines)] or [0]
    if isinstance(channels, str) or not hasattr(channels, "__len__"):
        raise TypeError(f"channels must be a sequence of ints, such as [0, 1], not {channels!r}")
    chosen = [values.integer("channels", each) for each in channels]
    if not chosen or not all(0 <= each < dim for each in chosen):
        raise ValueError(f"channels is {chosen}, but needs one or more of 0..{dim - 1}")
    return chosen


def plot_waves(
    length: int = 128,
    dim: int = 128,
    encoding: Sinusoidal | str | None = None,
    *,
    channels: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws some channels against position. A pair shares a colour, and its cosine is dashed.

    Args:
        length: the number of positions.
        dim: the number of channels.
        encoding: None, a preset's name or a `Sinusoidal`.
        channels: the indices of the channels. By default, they are a fast pair and a slow one.
        ax: the matplotlib axes to draw on and return. By default, a new figure is made.

    >>> axes = fastpe.analysis.plot_waves(64, 32, channels=[0, 1, 8, 9])
    """
    length, dim = values.integer("length", length, 2), values.integer("dim", dim, 1)
    encoding = _sinusoidal("encoding", encoding)
    _check_size(length, dim)
    chosen = _channels(channels, dim, encoding)
    table = encode(length, dim, encoding)
    roles = {
        column: (k, name)
        for name, columns in zip(("sin", "cos"), pair_columns(encoding, dim), strict=True)
        for k, column in enumerate(columns.tolist())
    }
    ax = _axes(ax)
    colours: dict[int | None, str] = {}
    for channel in chosen:
        pair, name = roles.get(channel, (None, "no pair"))
        ax.plot(
            table[:, channel],
            color=colours.setdefault(pair, f"C{len(colours)}"),
            linestyle="--" if name == "cos" else "-",
            label=f"{channel}: {name}" + ("" if pair is None else f" of pair {pair}"),
        )
    ax.legend(title="channel", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return _finish_lines(ax, f"Channels of the encoding at width {dim}", "value")


def plot_similarity(
    length: int = 128,
    dim: int | None = None,
    encoding: Encoding = None,
    *,
    embedding: Array | None = None,
    origin: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the cosine between a word at one position and elsewhere, added and appended.

    Args:
        length: the number of positions.
        dim: the width of the default word, which is 128 if this is None.
        encoding: None, a preset's name, a `Sinusoidal` or a learned table.
        embedding: the word's vector, `(D,)`. By default, it is a seeded standard normal one.
        origin: the position to compare with. By default, it is the middle one.
        ax: the matplotlib axes to draw on and return. By default, a new figure is made.

    >>> axes = fastpe.analysis.plot_similarity(64, origin=10)
    """
    length = values.integer("length", length, 2)
    origin = length // 2 if origin is None else values.integer("origin", origin)
    if not 0 <= origin < length:
        raise ValueError(f"origin is {origin}, but must be one of the positions 0..{length - 1}")
    if embedding is None:
        dim = 128 if dim is None else values.integer("dim", dim, 1)
        _check_size(length, dim)
        embedding = np.random.default_rng(0).standard_normal(dim)
    _check_size(length, on_host("embedding", embedding).size)
    added, appended = (directions(embedding, length, encoding, how) for how in ("add", "concat"))
    width = added.shape[1]
    if dim not in (None, width):
        raise ValueError(f"dim is {dim}, but embedding has width {width}: leave dim unset")
    ax = _axes(ax)
    ax.plot(added @ added[origin], label="added: word + PE")
    ax.plot(appended @ appended[origin], label="appended: [word, PE]", linestyle="--")
    ax.legend()
    title = f"One word of width {width} at different positions"
    return _finish_lines(ax, title, f"cosine with the word at position {origin}")


def plot_error(
    length: int = 2**24,
    dim: int = 512,
    encoding: Sinusoidal | str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draws the error against position, of fastpe in float32 and of the usual float32 table.

    Both are measured against fastpe in float64, over all channels of 16 rows at each point.

    Args:
        length: the farthest position.
        dim: the number of channels.
        encoding: None, a preset's name or a `Sinusoidal`.
        ax: the matplotlib axes to draw on and return. By default, a new figure is made.

    >>> axes = fastpe.analysis.plot_error(2**12, 32)
    """
    length, dim = values.integer("length", length, 3), values.integer("dim", dim, 2)
    if length > _error.MAX_LENGTH:
        raise ValueError(
            f"length is {length}, but must be at most 2**32, where float64 is still a yardstick"
        )
    if dim > MAX_ERROR_WIDTH:
        raise ValueError(f"dim is {dim}, but this plot takes at most {MAX_ERROR_WIDTH}")
    positions, usual, ours = _error.errors(length, dim, _sinusoidal("encoding", encoding))
    ax = _axes(ax)
    ax.loglog(positions, usual, color="C1", label="the usual float32 table")
    ax.loglog(positions, ours, color="C0", label="fastpe in float32")
    ax.legend(loc="upper left")
    return _finish_lines(ax, f"Error of the encoding at width {dim}", "largest absolute error")
