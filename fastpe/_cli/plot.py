"""The `fastpe plot KIND -o FILE` command, which draws an encoding to a file."""

from __future__ import annotations

import argparse
import io
from collections.abc import Callable
from pathlib import Path

from ..analysis import _plots
from ..encodings import _PRESETS

_KINDS: dict[str, Callable[..., object]] = {
    "table": _plots.plot_table,
    "waves": _plots.plot_waves,
    "similarity": _plots.plot_similarity,
    "error": _plots.plot_error,
}
#: The flags that belong to only one kind of plot, with that kind.
_OWNERS = {"channels": "waves", "origin": "similarity"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", choices=list(_KINDS), help="what to draw")
    add("-o", "--output", required=True, metavar="FILE", help="a .png, .svg or .pdf file to write")
    add("--length", type=int, help="the number of positions (default: 128; 2**24 for error)")
    add("--dim", type=int, help="the width (default: 128; 512 for error)")
    add("--encoding", metavar="PRESET", help=f"{', '.join(_PRESETS)} (default: vaswani)")
    add("--channels", type=int, nargs="+", metavar="N", help="waves: the channels to draw")
    add("--origin", type=int, help="similarity: the position to compare with (default: the middle)")
    add(
        "--dpi", type=int, default=120, help="dots per inch of an 8 by 4 inch figure (default: 120)"
    )


def run(args: argparse.Namespace) -> int:
    given = {name: getattr(args, name) for name in ("length", "dim", "encoding", *_OWNERS)}
    options = {name: value for name, value in given.items() if value is not None}
    for name, kind in _OWNERS.items():
        if name in options and args.kind != kind:
            raise ValueError(f"--{name} belongs to the {kind} plot: leave it out for {args.kind}")
    if not 10 <= args.dpi <= 1200:
        raise ValueError(f"--dpi is {args.dpi}, but must lie between 10 and 1200")
    # A bare Figure needs no display and leaves pyplot's state alone.
    figure = _plots.matplotlib_module("figure").Figure(**_plots.FIGURE)
    formats = figure.canvas.get_supported_filetypes()
    output = Path(args.output).expanduser()
    if (kind := output.suffix[1:].lower()) not in formats:
        raise ValueError(
            f"--output is {str(args.output)!r}, but must end in one of .{', .'.join(formats)}"
        )
    _KINDS[args.kind](**options, ax=figure.subplots())
    # Draw into memory first, so that a failure leaves no broken file.
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=args.dpi)
    output.write_bytes(picture.getvalue())
    return 0
