"""The benchmark's JSON, and its table for a terminal."""

from __future__ import annotations

import datetime
import json
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import machine

#: The version of the JSON. Stored reports must keep opening, so a new one needs a migration in
#: `load`.
FORMAT = 1


def document(results: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="minutes")
    about = {"format": FORMAT, "date": now, "machine": machine.describe()}
    return about | {"results": results, **more}


def file_stem(device: str, described: dict[str, str]) -> str:
    """Returns a name such as "cpu-amd-epyc-znver4", so each processor has its own report file."""
    name = re.sub(r"\((r|tm)\)|_", "", described[device].lower().rpartition(",")[0])
    return "-".join([device, *re.findall(r"[a-z0-9]+", name)])


def dumps(report: dict[str, Any]) -> str:
    """Returns the report as JSON, with floats rounded to four digits: no timing is more precise."""
    rounded = json.loads(json.dumps(report), parse_float=lambda text: float(f"{float(text):.4g}"))
    return json.dumps(rounded, indent=1, ensure_ascii=False) + "\n"


def load(path: str | Path) -> dict[str, Any]:
    content, wrong = Path(path).read_bytes(), f"{path} is not a benchmark report of format {FORMAT}"
    try:
        report: dict[str, Any] = json.loads(content)
        if report["format"] != FORMAT:
            raise ValueError(f"its format is {report['format']!r}")
        # Formatting reads the fields that a report needs, so it fails if one is missing.
        tables(report)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{wrong} ({type(error).__name__}: {error})") from error
    return report


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def spread(entry: dict[str, Any]) -> str:
    """Returns half the interquartile range, as a percentage of the median."""
    low, high = entry["quartiles"]
    return f"±{50 * (high - low) / entry['seconds']:.0f}%"


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in rows
    )


def table(result: dict[str, Any]) -> str:
    contenders = result["contenders"]
    copy = contenders.get("copy", contenders.get("fill"))
    rows = [["", "time", "spread", "GB/s", "time/copy", "time/fastpe", "error", "target"]]
    for name, entry in contenders.items():
        target = result["targets"].get(name)
        verdict = target and f"{target:.2f} {'met' if entry['speedup'] >= target else 'MISSED'}"
        rows.append([
            name,
            duration(entry["seconds"]),
            spread(entry),
            f"{result['bytes'] / entry['seconds'] / 1e9:.1f}",
            f"{entry['seconds'] / copy['seconds']:.2f}" if copy else "",
            f"{entry['speedup']:.2f}",
            "" if entry["error"] is None else f"{entry['error']:.1e}",
            verdict or "",
        ])  # fmt: skip
    if "fill" in contenders:
        rows[0][4] = "time/fill"
    skipped = [f"{name} skipped: {reason}" for name, reason in result["skipped"].items()]
    return "\n".join([f"{result['label']} on {result['device']}", columns(rows), *skipped])


def sweep_rows(sweeps: list[dict[str, Any]], missed: str = "{} MISSED") -> list[list[str]]:
    """Returns a header and a row for each sweep. A figure above its target is put in `missed`."""
    rows = [["sweep", "shapes", "ratio", "median (target)", "worst (target)", "worst case"]]
    for sweep in sweeps:
        ratios, cells = sweep["ratios"], []
        worst = max(ratios, key=ratios.get)
        figures = {"median": statistics.median(ratios.values()), "worst": ratios[worst]}
        for name, figure in figures.items():
            target = sweep["targets"].get(name)
            text = f"{figure:.2f}" + (f" ({target:.2f})" if target else "")
            cells.append(missed.format(text) if target and figure > target else text)
        ratio = f"fastpe's time ÷ {sweep['peer']}'s"
        rows.append([sweep["name"], str(len(ratios)), ratio, *cells, worst])
    return rows


def startup_rows(times: dict[str, float]) -> list[list[str]]:
    rows = [[name, duration(t), f"{t / times['import numba']:.2f}"] for name, t in times.items()]
    return [["process", "time", "÷ import"], *rows]


def first_call_rows(times: dict[str, float]) -> list[list[str]]:
    times = times | {"together": sum(times.values())}
    return [["first call, in this order", "time"], *([n, duration(t)] for n, t in times.items())]


#: The keys that a report may have besides "results", and the function that tabulates each.
_OPTIONAL: dict[str, Callable[[Any], list[list[str]]]] = {
    "sweeps": sweep_rows,
    "startup": startup_rows,
    "first_calls": first_call_rows,
}


def tables(report: dict[str, Any]) -> str:
    """Returns everything that the report measured, as text for a terminal."""
    more = [columns(rows(report[key])) for key, rows in _OPTIONAL.items() if key in report]
    return "\n\n".join([*map(table, report["results"]), *more])
