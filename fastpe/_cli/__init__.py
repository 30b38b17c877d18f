"""The `fastpe` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from .. import BackendError, __version__
from .._benchmark import machine
from . import bench, plot


def _info(_: argparse.Namespace) -> int:
    for name, value in (machine.describe() | {"kernel cache": machine.cache()}).items():
        print(f"{name:<13} {value}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("fastpe", description="Fused positional encodings.")
    parser.add_argument("--version", action="version", version=f"fastpe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "show the backends, the CPU's features and the threads"
    commands.add_parser("info", help=about).set_defaults(run=_info)
    for name, module, about in (
        ("bench", bench, "time fastpe beside a copy and each installed peer"),
        ("plot", plot, "draw an encoding to a file"),
    ):
        command = commands.add_parser(name, help=about, description=about)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (BackendError, ImportError, MemoryError, OSError, ValueError) as error:
        print(f"fastpe: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
