"""The `fastpe warm` command, which fills the kernel cache ahead of the first call."""

from __future__ import annotations

import argparse
import functools
import itertools
import re

from fastpe_kernels import store
from fastpe_kernels.cuda import driver

from .._call.names import FLOATS
from .._cases import CASES
from .._run import backends
from .._warm import script

#: The choices of `--op`. Each stands for the rows of `CASES` whose names start with it.
OPERATIONS = tuple(dict.fromkeys(n.partition("-")[0] for n, case in CASES.items() if case.warmed))
_DTYPES = ("float32", "float16", "bfloat16")
_OLDEST_GPU = 75


def _architecture(text: str) -> int:
    found = re.fullmatch(r"sm_([0-9]{2,3})", text)
    if not found or int(found[1]) < _OLDEST_GPU:
        raise argparse.ArgumentTypeError(f"{text!r} is not sm_{_OLDEST_GPU} or later, as in sm_90")
    return int(found[1])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", action="append", choices=OPERATIONS, help="may repeat; by default, all")
    add("--dtype", action="append", choices=FLOATS, help="may repeat; by default, all but float64")
    add("--all-cpus", action="store_true", help="compile for every instruction-set level")
    about = "also compile for this GPU, such as sm_90; may repeat, and needs no GPU"
    add("--arch", action="append", type=_architecture, default=[], help=about)
    about = "also time the ways of moving large data, and keep the fastest"
    add("--tune", action="store_true", help=about)
    about = "a script and its arguments: run it, and warm each kind of call that it makes"
    add("script", nargs=argparse.REMAINDER, help=about)


def run(args: argparse.Namespace) -> int:
    """Returns the exit status, which is the script's if there is one."""
    # These load LLVM and tqdm, which the other commands can do without.
    from fastpe_kernels.cpu import target

    from .._warm import tuning, workers
    from .._warm.wanted import Wanted, watching

    store.require_writable()
    wanted, status = Wanted(), 0
    if args.script:
        with watching(functools.partial(wanted.add, args.arch), run=True):
            status = script.run(*args.script)
    if args.op or args.dtype or not args.script:
        present = [] if backends.why_no_cuda() else [driver.describe(0).architecture]
        for each in itertools.product(args.op or OPERATIONS, args.dtype or _DTYPES):
            wanted.add_operation({*args.arch, *present}, *each)

    levels = target.levels() if args.all_cpus else [target.processor()]
    counts = f"{len(wanted.cpu) * len(levels)} CPU and {len(wanted.cuda)} GPU kernels"
    print(f"Warming {counts}.", flush=True)
    workers.compile_all(wanted, levels)
    if args.tune:
        for line in tuning.tune():
            print(line, flush=True)
        store.require_writable()
    print(store.describe())
    return status
