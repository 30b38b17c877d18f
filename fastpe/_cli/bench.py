"""The `fastpe bench` command, which times cases or prints a stored report."""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

from .._benchmark import catalog, report, timing
from .._benchmark.contest import Setting, installed
from .._call.names import FLOATS
from .._run import backends


def _counts(text: str) -> tuple[int, ...]:
    parts = re.split(r"[,x×]\s*", text.strip("()[] "))  # noqa: RUF001
    if not all(part.isdecimal() and int(part) for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not made of whole numbers above 0")
    return tuple(map(int, parts))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, (operations, suites, sweeps) = parser.add_argument, catalog.load()
    add(
        "--op",
        choices=operations,
        metavar="OP",
        help=f"one of {', '.join(operations)}; default add",
    )
    add("--shape", type=_counts, action="append", help="such as 32,512,768; may be repeated")
    add("--dtype", choices=FLOATS, default="float32")
    add("--device", choices=suites, default="cpu")
    add("--out", action="store_true", help="write into an existing array")
    add("--huge-pages", action="store_true", help="give torch huge pages too, on Linux")
    add("--suite", action="store_true", help="the cases of make bench, or those of --op")
    add(
        "--sweep",
        choices=sweeps,
        action="append",
        default=[],
        metavar="NAME",
        help=f"time many shapes: {', '.join(sweeps) or 'this needs a checkout'}; may be repeated",
    )
    add("--startup", action="store_true", help="time the first calls of new processes")
    add("--peer", action="append", default=[], help="time only this peer; may be repeated")
    add("--rounds", type=lambda text: _counts(text)[0], default=15, help="turns for each contender")
    add(
        "--json",
        type=os.path.expanduser,
        nargs="?",
        const="-",
        metavar="FILE",
        help="write JSON there, or to stdout; in a folder it is named after the processor",
    )
    add(
        "--show",
        type=os.path.expanduser,
        metavar="FILE",
        help="print a stored JSON report, and measure nothing",
    )


def _progress(prefix: str, step: str) -> None:
    if sys.stderr.isatty():
        print(
            f"\r\033[K{prefix}: {step}" if step else "\r\033[K", end="", file=sys.stderr, flush=True
        )
    elif step.startswith("making"):
        print(f"{prefix}...", file=sys.stderr, flush=True)


def _store(args: argparse.Namespace, results: list[dict[str, object]], **more: object) -> None:
    stored = report.document(results, **more)
    if args.json == "-":
        return print(report.dumps(stored), end="")
    path = Path(args.json)
    if path.is_dir():
        path /= f"{report.file_stem(args.device, stored['machine'])}.json"
    path.write_text(report.dumps(stored), encoding="utf-8")


def run(args: argparse.Namespace) -> int:
    if args.show:
        print(report.tables(report.load(args.show)))
        return 0
    operations, suites, sweeps = catalog.load()
    own_cases = args.sweep or args.startup
    chosen = args.suite or args.op or args.shape or args.out or args.huge_pages or args.peer
    if own_cases and (chosen or (args.dtype, args.device) != ("float32", "cpu")):
        raise ValueError(
            "--sweep and --startup have fixed cases, and take only --rounds and --json"
        )
    if args.device == "cuda" and (reason := backends.why_no_cuda()):
        raise backends.BackendError(f"--device cuda cannot run: {reason}")
    if args.json not in (None, "-") and not Path(args.json).absolute().parent.is_dir():
        raise ValueError(f"--json is {args.json}, but that folder does not exist")
    if own_cases:
        settings = []
    elif args.suite:
        settings = [each for each in suites[args.device] if args.op in (None, each.operation)]
    else:
        name = args.op or "add"
        shapes = args.shape or [operations[name].shape]
        how = args.dtype, args.device, args.out, (), args.huge_pages
        settings = [Setting(name, shape, *how) for shape in shapes]
    results: list[dict[str, object]] = []
    failed = False
    for number, setting in enumerate(settings, 1):
        progress = functools.partial(_progress, f"[{number}/{len(settings)}] {setting.label}")
        try:
            results.append(timing.measure(setting, args.rounds, args.peer, progress))
        except Exception as error:
            if not args.suite:
                raise
            progress("")
            absent = isinstance(error, ModuleNotFoundError)
            failed |= not absent
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            verdict = "skipped" if absent else "FAILED"
            print(f"{setting.label} {verdict}: {reason}", end="\n\n", file=sys.stderr, flush=True)
            continue
        progress("")
        if args.json != "-":
            print(report.table(results[-1]), end="\n\n", flush=True)
            if args.suite and args.json and Path(args.json).is_dir():
                # Save after every case, because a later one may hang or end the process.
                _store(args, results)
    whole = results and args.suite and args.device == "cpu" and not args.op
    more: dict[str, Any] = {}
    try:
        for name in sweeps if whole and installed("torch") else args.sweep:
            swept = timing.sweep(name, args.rounds, functools.partial(_progress, f"sweep {name}"))
            more.setdefault("sweeps", []).append(swept)
        if args.startup or (whole and args.json):
            _progress("start-up", "making new processes")
            # Every round compiles from nothing, which takes seconds, so there are few of them.
            more["startup"] = timing.startup(min(args.rounds, 5))
            more["first_calls"] = timing.first_calls(min(args.rounds, 5))
    finally:
        # A failure or an interruption here must not lose what has been measured.
        _progress("", "")
        if more and args.json != "-":
            print(report.tables({"results": [], **more}))
        if (results or more) and args.json:
            _store(args, results, **more)
    return int(failed or not (results or more))
