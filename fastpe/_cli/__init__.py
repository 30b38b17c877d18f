"""The `fastpe` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from fastpe_kernels import store

from .. import __version__
from .._benchmark import machine
from . import bench, check, plot, warm

#: These errors are printed as one line, with no traceback. RuntimeError is among them because torch
#: and matplotlib use it to report a lack of memory or a missing program.
_EXPECTED = (
    ArithmeticError,
    ImportError,
    IndexError,
    MemoryError,
    OSError,
    RuntimeError,
    ValueError,
)


def _info(_: argparse.Namespace) -> int:
    for name, value in (machine.describe() | {"kernel cache": store.describe()}).items():
        print(f"{name:<13} {value}")
    return 0


def _check(args: argparse.Namespace) -> int:
    _info(args)
    return check.run()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("fastpe", description="Fused positional encodings.")
    parser.add_argument("--version", action="version", version=f"fastpe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "show the backends, the CPU's features and the threads"
    commands.add_parser("info", help=about).set_defaults(run=_info)
    about = "run every operation on every device here, against the reference"
    commands.add_parser("check", help=about, description=about).set_defaults(run=_check)
    for name, module, about in (
        ("warm", warm, "compile kernels now, so that no later call has to"),
        ("bench", bench, "time fastpe beside a copy and each installed peer"),
        ("plot", plot, "draw an encoding to a file"),
    ):
        # With abbreviations, argparse would refuse a flag such as "--a" that is meant for a script.
        abbreviates = module is not warm
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=abbreviates)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except _EXPECTED as error:
        print(f"fastpe: {str(error).strip() or type(error).__name__}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
