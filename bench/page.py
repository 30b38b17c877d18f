"""Writes the pages' tables of speeds, and their chart, from the reports in bench/results."""

import re
from pathlib import Path

from fastpe._benchmark import report

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / each for each in ("README.md", "docs/performance.md", "bench/results/README.md")]
#: For each column of speed-ups, the names that its contender can have.
RIVALS = {
    "eager PyTorch": ("torch", "unpatched", "unconverted"),
    "`torch.compile`": ("torch.compile",),
    "NumPy": ("NumPy",),
}
_HUGE = ", torch in huge pages"
#: The rows of the performance page, with the label of each one's case on the CPU and on a GPU. The
#: README and the chart have those that are marked True.
CASES = {
    "Add with dropout, forward and backward": (True, "train-dropout 16×256×512 float32", None),
    "The same on six tokens": (True, "train-small-dropout 2×3×64 float32", None),
    "Hash grid, forward and backward": (True, "train-hash 65536×3×19 float32", None),
    "Norm and rotate q and k": (True, "rotary-norm 1×512×16×128 float32", None),
    "The same, forward and backward": (False, "train-rotary-norm 1×512×16×128 float32", None),
    "Rotate a long sequence": (
        True,
        f"rotary 1×32×4096×128 float32{_HUGE}",
        "rotary 4×32×8192×128 bfloat16",
    ),
    "Rotate one token": (
        False,
        "rotary-token 1×32×1×128 float32",
        "rotary-token 1×32×1×128 bfloat16",
    ),
    "Flux's rotation, patched": (False, "flux-rotation 1×4608×24×128 float32", None),
    "Fourier features": (
        True,
        f"gaussian 262144×3×256 float32{_HUGE}",
        "gaussian 1048576×3×256 float32",
    ),
    "NeRF features": (False, "nerf 262144×3×10 float32", None),
    "Look up ids and add": (False, f"embed 32×512×768 float32{_HUGE}", None),
    "Add to a long sequence": (
        True,
        f"add 1×32768×1024 float32{_HUGE}",
        "add 1×131072×4096 float32",
    ),
    "Add to an ordinary batch": (True, "add 8×512×512 float32", "add 8×512×512 float32"),
    "The same in bfloat16": (False, "add 8×512×512 bfloat16", None),
    "Add to six tokens, forward and backward": (False, "train-small-scale 2×3×64 float32", None),
    "Add to one token": (False, "add-token 1×1×512 float32", "add-token 1×1×512 float32"),
    "A small Transformer's training step": (True, "train-transformer 16×128×256 float32", None),
    "A whole Llama reading a prompt, patched": (False, "llama-prefill 1×256 float32", None),
    "A whole block of Wan, patched": (False, "wan-block 1×512×12×128 float32", None),
}
HEADLINES = {name: labels for name, (shown, *labels) in CASES.items() if shown}


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def _rivals(result: dict) -> dict[str, dict]:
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
        ratios = ", ".join(_ratio(result, name) for name in _rivals(result))
        rows.append(
            [_case(result), timed, f"{result['bytes'] / ours['seconds'] / 1e9:.0f}", ratios]
        )
    return _table(["case", "fastpe", "GB/s", "speed-up over each rival (target)"], rows)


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


def _result(stored: dict, label: str | None) -> dict | None:
    return {each["label"]: each for each in stored["results"]}[label] if label else None


def _speedup(result: dict | None, rival: str) -> float | None:
    contenders = result["contenders"] if result else {}
    return next((contenders[name]["speedup"] for name in RIVALS[rival] if name in contenders), None)


def _cell(result: dict | None, rival: str) -> str:
    speedup = _speedup(result, rival)
    return "" if speedup is None else f"{speedup:.1f}×"


def _headlines(reports: dict[str, dict]) -> str:
    columns = [(k, rival) for k in range(2) for rival in list(RIVALS)[:2]]
    rows = []
    for name, labels in HEADLINES.items():
        results = list(map(_result, reports.values(), labels))
        rows.append([name, *(_cell(results[k], rival) for k, rival in columns)])
    return _table(["", *(f"{('CPU', 'GPU')[k]}, over {rival}" for k, rival in columns)], rows)


def _cases(stored: dict) -> str:
    rows = []
    for name, (_, label, _) in CASES.items():
        result = _result(stored, label)
        seconds = result["contenders"]["fastpe"]["seconds"]
        cells = (_cell(result, rival) for rival in RIVALS)
        rows.append([name, label.split()[1], report.duration(seconds), *cells])
    return _table(["", "shape", "fastpe's time", *(f"over {rival}" for rival in RIVALS)], rows)


def fill(page: str, reports: dict[str, dict]) -> str:
    """Returns the page with fresh text between each `<!-- name -->` and its `<!-- end -->`."""
    texts = {"headlines": _headlines(reports), "cases": _cases(reports["cpu"])}
    for device, stored in reports.items():
        texts |= sections(device, stored)
    slot = r"<!-- ([a-z ]+) -->\n.*?<!-- end -->"
    return re.sub(slot, lambda m: f"<!-- {m[1]} -->\n{texts[m[1]]}\n<!-- end -->", page, flags=re.S)


def chart(stored: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 4.8), layout="constrained")
    axes, results = figure.subplots(), [_result(stored, cpu) for cpu, _ in HEADLINES.values()]
    for shift, rival, colour in zip((-0.2, 0.2), RIVALS, ("#2a6fb0", "#e08a2e"), strict=False):
        shown = {k + shift: n for k, each in enumerate(results) if (n := _speedup(each, rival))}
        label = f"over {rival.strip('`')}"
        bars = axes.barh(list(shown), list(shown.values()), 0.4, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
    axes.set_yticks(range(len(results)), list(HEADLINES), fontsize=9)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel=f"fastpe's speed-up on a CPU with {stored['machine']['threads']} threads")
    axes.legend(frameon=False, fontsize=9, loc="lower right")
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
    for path in PAGES:
        path.write_text(fill(path.read_text("utf-8"), stored_reports()), "utf-8")
    chart(stored_reports()["cpu"], ROOT / "docs" / "images" / "speed.png")
