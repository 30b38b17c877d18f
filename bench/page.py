"""Writes the tables and the chart of docs/performance.md from the JSON in bench/results."""

import re
from pathlib import Path

from fastpe._benchmark import report

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "performance.md"
CHARTED = ("add", "embed", "encode", "gaussian", "nerf", "rotary")


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def _peers(result: dict) -> dict[str, dict]:
    return {name: e for name, e in result["contenders"].items() if not name.startswith("fastpe")}


def _case(result: dict) -> str:
    return result["label"].removesuffix(" out=")


def _ratio(result: dict, name: str) -> str:
    speedup, target = result["contenders"][name]["speedup"], result["targets"].get(name)
    text = f"{name} {speedup:.2f}" + (f" ({target:.2f})" if target else "")
    return f"**{text}**" if target and speedup < target else text


def _speeds(results: list[dict]) -> str:
    rows = []
    for result in results:
        ours = result["contenders"]["fastpe"]
        timed = f"{report.duration(ours['seconds'])} {report.spread(ours)}"
        ratios = ", ".join(_ratio(result, name) for name in _peers(result))
        rows.append(
            [_case(result), timed, f"{result['bytes'] / ours['seconds'] / 1e9:.0f}", ratios]
        )
    return _table(["case", "fastpe", "GB/s", "peer's time ÷ fastpe's (target)"], rows)


def _losses(results: list[dict]) -> str:
    rows = []
    for result in results:
        for name, entry in _peers(result).items():
            missed = entry["speedup"] < result["targets"].get(name, 0)
            if missed or (entry["speedup"] < 1 and name not in ("copy", "fill")):
                rows.append([result["label"], name, "misses its target" if missed else "is slower"])
    return _table(["case", "against", "fastpe"], rows) if rows else "None."


def _memory(results: list[dict]) -> str:
    rows = []
    for result in results:
        peaks = [
            result["contenders"].get(name, {}).get("peak_bytes") for name in ("fastpe", "torch")
        ]
        longest = result["operation"] == "add" and result["shape"][-2] >= 32768
        if (
            None not in peaks
            and result["dtype"] == "float32"
            and (longest or result["operation"].startswith("train"))
        ):
            rows.append([result["label"], *(f"{peak / 2**20:.0f} MiB" for peak in peaks)])
    return _table(["case", "fastpe", "torch, table prebuilt"], rows)


def sections(device: str, stored: dict) -> dict[str, str]:
    results, machine = stored["results"], stored["machine"]
    hardware = (
        machine["cuda"] if device == "cuda" else f"{machine['cpu']}, {machine['threads']} threads"
    )
    found = {
        "machine": f"{hardware}. {machine['versions']}. Medians of {results[0]['rounds']} rounds.",
        "allocating": _speeds([each for each in results if not each["out"]]),
        "out": _speeds([each for each in results if each["out"]]),
        "losses": _losses(results),
    }
    if device == "cpu":
        times = stored["startup"]
        rows = [
            [n, report.duration(t), f"{t / times['import numba']:.2f}"] for n, t in times.items()
        ]
        found |= {
            "memory": _memory(results),
            "startup": _table(["process", "time", "÷ import"], rows),
        }
    return {f"{device} {name}": text for name, text in found.items()}


def fill(page: str, reports: dict[str, dict]) -> str:
    for device, stored in reports.items():
        for name, text in sections(device, stored).items():
            slot = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
            page, count = re.subn(
                slot, lambda m, text=text: f"{m[1]}{text}\n{m[2]}", page, flags=re.S
            )
            if count != 1:
                raise ValueError(f"the page has {count} places for {name}")
    return page


def chart(reports: dict[str, dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((5.5 * len(reports), 4.2), layout="constrained")
    for axes, (device, stored) in zip(
        figure.subplots(1, len(reports), squeeze=False)[0], reports.items(), strict=True
    ):
        results = [
            each
            for each in stored["results"]
            if each["operation"] in CHARTED and not each["out"] and each["bytes"] > 2**25
        ]
        for shift, name, colour in ((-0.2, "torch", "#2a6fb0"), (0.2, "torch.compile", "#e08a2e")):
            shown = {
                k + shift: r["contenders"][name]["speedup"]
                for k, r in enumerate(results)
                if name in r["contenders"]
            }
            bars = axes.barh(
                list(shown), list(shown.values()), 0.4, color=colour, label=f"over {name}"
            )
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.set_yticks(
            range(len(results)), [_case(r).replace(" ", "\n", 1) for r in results], fontsize=8
        )
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
        machine = stored["machine"]
        title = re.split(r" \(", machine[device])[0] + f", {machine['threads']} threads" * (
            device == "cpu"
        )
        axes.set(title=title, xlabel="speed-up, allocating the result")
        axes.legend(frameon=False, fontsize=8, loc="upper right")
    figure.savefig(path, dpi=110)


def stored_reports() -> dict[str, dict]:
    paths = {device: ROOT / "bench" / "results" / f"{device}.json" for device in ("cpu", "cuda")}
    return {device: report.load(path) for device, path in paths.items() if path.exists()}


if __name__ == "__main__":
    PAGE.write_text(fill(PAGE.read_text(encoding="utf-8"), stored_reports()), encoding="utf-8")
    chart(stored_reports(), ROOT / "docs" / "images" / "speed.png")
