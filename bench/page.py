"""Writes the tables of the README and docs/performance.md, and their chart, from bench/results."""

import re
from pathlib import Path

from fastpe._benchmark import report

ROOT = Path(__file__).resolve().parents[1]
PAGE, README = ROOT / "docs" / "performance.md", ROOT / "README.md"
#: These contenders compute something else, so being slower than them is no loss.
BASELINES = ("copy", "fill", "clone", "plain rotary")
CHARTED = ("add", "embed", "encode", "gaussian", "nerf", "rotary")
_HUGE = ", torch in huge pages"
#: The README's rows, with the label of each one's case on the CPU and on a GPU.
HEADLINES = {
    "add, one token": ("add-token 1×1×512 float32",) * 2,
    "add, an ordinary batch": ("add 8×512×512 float32",) * 2,
    "the same in bfloat16": ("add 8×512×512 bfloat16", None),
    "add, a long sequence": (f"add 1×32768×1024 float32{_HUGE}", "add 1×131072×4096 float32"),
    "the same with `out=`": ("add 1×32768×1024 float32 out=", "add 1×131072×1024 float32 out="),
    "rotary, one token": ("rotary-token 1×32×1×128 float32", "rotary-token 1×32×1×128 bfloat16"),
    "rotary, large": (f"rotary 1×32×4096×128 float32{_HUGE}", "rotary 4×32×8192×128 bfloat16"),
    "Fourier features": (f"gaussian 262144×3×256 float32{_HUGE}", "gaussian 1048576×3×256 float32"),
}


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
            if missed or (entry["speedup"] < 1 and name not in BASELINES):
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
        header, *rows = report.startup_rows(stored["startup"])
        found |= {"memory": _memory(results), "startup": _table(header, rows)}
    if "sweeps" in stored:
        header, *rows = report.sweep_rows(stored["sweeps"], missed="**{}**")
        found["allocating"] += "\n\n" + _table(header, rows)
    if "first_calls" in stored:
        header, *rows = report.first_call_rows(stored["first_calls"])
        found["startup"] += "\n\n" + _table(header, rows)
    return {f"{device} {name}": text for name, text in found.items()}


def _hardware(device: str, stored: dict) -> str:
    machine = stored["machine"]
    name = re.sub(r"\((R|TM)\)| Processor| @ \S+", "", machine[device].rpartition(",")[0])
    return name + f", {machine['threads']} threads" * (device == "cpu")


def _over_the_strongest(stored: dict, label: str | None) -> str:
    """Formats the speed-ups over the fastest peer and over torch, for the case with that label."""
    if label is None:
        return ""
    (result,) = (each for each in stored["results"] if each["label"] == label)
    rivals = {n: e["speedup"] for n, e in _peers(result).items() if n not in BASELINES}
    strongest = min(rivals, key=rivals.get)
    shown = dict.fromkeys((strongest, "torch"))
    return ", ".join(f"{rivals[name]:.2f} {name}" for name in shown)


def _headlines(reports: dict[str, dict]) -> str:
    rows = [
        [name, *map(_over_the_strongest, reports.values(), labels)]
        for name, labels in HEADLINES.items()
    ]
    return _table(["", *(_hardware(*each) for each in reports.items())], rows)


def fill(page: str, reports: dict[str, dict]) -> str:
    """Returns the page with fresh text between each `<!-- name -->` and its `<!-- end -->`."""
    texts = {"headlines": _headlines(reports)}
    for device, stored in reports.items():
        texts |= sections(device, stored)
    slot = r"<!-- ([a-z ]+) -->\n.*?<!-- end -->"
    return re.sub(slot, lambda m: f"<!-- {m[1]} -->\n{texts[m[1]]}\n<!-- end -->", page, flags=re.S)


def chart(reports: dict[str, dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((5.5 * len(reports), 4.2), layout="constrained")
    for axes, (device, stored) in zip(
        figure.subplots(1, len(reports), squeeze=False)[0], reports.items(), strict=True
    ):
        results = [
            each
            for each in stored["results"]
            if each["operation"] in CHARTED
            and not each["out"]
            and each["bytes"] > 2**25
            and (device == "cuda" or each["label"].endswith(_HUGE))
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
            range(len(results)),
            [_case(r).removesuffix(_HUGE).replace(" ", "\n", 1) for r in results],
            fontsize=8,
        )
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(title=_hardware(device, stored), xlabel="speed-up, allocating the result")
        axes.legend(frameon=False, fontsize=8, loc="upper right")
    figure.savefig(path, dpi=110)


def stored_reports() -> dict[str, dict]:
    """Returns the latest stored report for each kind of device."""
    folder = ROOT / "bench" / "results"
    return {
        device: max(
            map(report.load, folder.glob(f"{device}-*.json")), key=lambda r: r.get("date", "")
        )
        for device in ("cpu", "cuda")
    }


if __name__ == "__main__":
    for path in (PAGE, README):
        path.write_text(fill(path.read_text("utf-8"), stored_reports()), "utf-8")
    chart(stored_reports(), ROOT / "docs" / "images" / "speed.png")
