"""What is measured, and the speed that each case aims for."""

from __future__ import annotations

import itertools
import random
from typing import Any

from fastpe._benchmark.contest import Setting, Sweep

_CHANNELS_FIRST = (("image", (16, 256, 64, 64)), ("audio", (16, 384, 1500)))


def _cpu() -> list[Setting]:
    settings = []

    def add(operation: str, shape: tuple[int, ...], dtype: str = "float32", *, out: bool = False,
            targets: dict[str, float] | None = None, huge_pages: bool = False) -> None:  # fmt: skip
        wanted = tuple((targets or {}).items())
        settings.append(Setting(operation, shape, dtype, "cpu", out, wanted, huge_pages))

    shape: tuple[int, ...]
    large = [(32, 512, 768), (1, 32768, 1024), (8, 4096, 1024)]
    for dtype, slack in (("float32", 0.8), ("float16", 1), ("bfloat16", 1)):
        for shape in large:
            add("add", shape, dtype, out=True, targets={"copy": 1 / slack})
    for shape in large:
        built = {"build-then-add": 15.0} if shape[0] == 1 else {}
        add("add", shape, targets={"torch": 3, "NumPy": 1.25, **built})
    add("add", (24, 2048, 768), targets={"torch": 1, "NumPy": 1 / 0.75}, huge_pages=True)
    add("add", (1, 32768, 1024), targets={"torch": 1 / 0.85}, huge_pages=True)
    ordinary = [(1, 512, 512), (8, 128, 768), (8, 512, 512)]
    for shape in sorted([*ordinary, (2, 1024, 512), (4, 384, 1024), (16, 256, 768)]):
        add("add", shape, targets={"torch": 1 / 0.95})
    add("add", (32, 128, 768), targets={"torch": 1})
    # The kernel takes rows in groups of four, and these batches leave one, two and three over.
    for shape in ((5, 256, 512), (6, 384, 512), (7, 384, 768)):
        for out in (False, True):
            add("add", shape, out=out, targets={"torch": 1})
    for shape in (*ordinary, (32, 128, 768)):
        add("add", shape, "bfloat16", targets={"torch": 1 / 0.75})
    for shape in ((1, 512, 512), (8, 512, 512)):
        add("add-after-matmul", shape, targets={"torch": 1})
    add("add", (10, 32768, 1024), out=True)
    add("add", (1, 327680, 1024), out=True)
    add("add-channels-first", (8, 4096, 256))
    for operation, shape in _CHANNELS_FIRST:
        add(operation, shape, out=True, targets={"copy": 1 / 1.2})
    for shape in ((16, 256, 25, 34), (1, 256, 128, 128)):
        add("image", shape, out=True)
    for operation in ("padded", "packed", "learned", "grid"):
        add(operation, (32, 1024, 768), out=True, targets={"copy": 1 / 1.25})
    for shape in (*large[:2], (8, 512, 512)):
        add("add-jax", shape, targets={"JAX": 1 / 1.1, "build-then-add": 2})
    for shape in ((4, 8, 512, 64), (3, 5, 333, 80)):
        add("rotary-jax", shape, targets={"JAX": 1 / 1.1})
    for operation in ("sequence-first", "sequence-first-learned"):
        add(operation, (300, 12, 512), targets={"torch": 1})
    add("scattered", (12, 300, 512), targets={"torch": 1})
    add("concat", (32, 512, 768))
    add("embed", (32, 512, 768), targets={"torch": 8, "torch.compile": 4})
    add("encode", (32768, 1024), targets={"torch": 15})
    add("gaussian", (262144, 3, 256), targets={"torch": 12, "torch.compile": 6})
    add("gaussian", (262144, 3, 256), out=True, targets={"fill": 1 / 1.2})
    add("gaussian", (2048, 3, 256), out=True, targets={"fill": 1 / 3.5})
    add("gaussian", (32768, 128, 256), targets={"torch": 1 / 1.1})
    add("nerf", (262144, 3, 10), out=True, targets={"fill": 1 / 1.5})
    add("nerf", (262144, 3, 10), targets={"torch": 6, "torch.compile": 4})
    add("rotary", (1, 32, 4096, 128), targets={"torch": 10, "torch.compile": 5})
    add("rotary", (1, 32, 4096, 128), out=True, targets={"copy": 1 / 1.25})
    add("rotary", (1, 32, 4096, 128), "bfloat16", out=True, targets={"copy": 1 / 1.5})
    for operation, dtype in itertools.product(
        ("rotary-axes", "rotary-given", "rotary-channels", "rotary-strided"),
        ("float32", "bfloat16"),
    ):
        add(operation, (1, 32, 4096, 128), dtype, out=True, targets={"plain rotary": 1 / 1.15})
    for out in (False, True):
        add("rotary-transposed", (1, 512, 32, 128), "bfloat16", out=out, targets={"copy": 1 / 1.5})
    add("rotary-transposed", (1, 384, 24, 128), "bfloat16", targets={"clone": 1 / 1.8})
    for dtype in ("float32", "bfloat16"):
        for shape in ((1, 512, 16, 128), (3, 701, 14, 80), (1, 4096, 32, 128)):
            wanted = {"plain rotary": 1 / 1.35, "torch.compile": 1 / 0.6}
            add("rotary-norm", shape, dtype, targets=wanted)
            add("train-rotary-norm", shape, dtype, targets={"torch.compile": 1 / 0.6})
    add("embed", (32, 512, 768), huge_pages=True)
    add("gaussian", (262144, 3, 256), huge_pages=True)
    add("rotary", (1, 32, 4096, 128), huge_pages=True)
    add("train-add", (32, 512, 768), targets={"torch": 2})
    add("train-embed", (32, 512, 768), targets={"torch": 1.5})
    for dtype, shapes in (
        ("float32", ((4, 256, 512), (16, 256, 512), (7, 1001, 300), (32, 1024, 512))),
        ("bfloat16", ((8, 256, 512), (7, 1001, 300), (64, 1024, 512))),
    ):
        for shape in shapes:
            add("dropout", shape, dtype, out=True, targets={"plain add": 1 / 2.5})
            add("train-dropout", shape, dtype, targets={"torch": 5, "torch.compile": 5})
    add("train-converted", (300, 12, 512), targets={"unconverted": 5})
    add("train-transformer", (16, 128, 256), targets={"unconverted": 1})
    field = (65536, 3, 19)
    for operation, share in (("hash", 0.15), ("field", 0.33), ("field-eikonal", 0.3)):
        peers = ("index_select", "torch", *["torch.compile"] * ("eikonal" not in operation))
        add(f"train-{operation}", field, targets=dict.fromkeys(peers, 1 / share))
    add("hash", field)
    add("train-hash-rays", field)
    for shape in ((1024, 3, 19), (10**6, 3, 19), (65536, 2, 19), (65536, 3, 14), (65536, 3, 22)):
        add("train-hash", shape)
    add("harmonics", (65536, 4), targets={"torch": 4, "torch.compile": 4})
    add("nerf-faded", (65536, 3, 10), targets={"plain nerf": 1 / 1.5})
    add("train-gaussian", (262144, 3, 256), targets={"torch": 5})
    add("train-nerf", (262144, 3, 10), targets={"torch": 5})
    for operation in ("llama-prefill", "llama-decoding"):
        add(operation, (1, 256), targets={"unpatched": 1})
    for operation, shape, slack in (
        ("onnx-add", (1, 512, 512), 1.2),
        ("onnx-add", (3, 333, 200), 1.2),
        ("onnx-add-unbounded", (1, 512, 512), 1.5),
        ("onnx-rotary", (1, 8, 512, 64), 1.2),
        ("onnx-gaussian", (4096, 3, 256), 2),
        ("onnx-nerf", (16384, 3, 10), 2),
    ):
        add(operation, shape, targets={"onnxruntime": 1 / slack})
    for operation, shape in (
        ("flux-rotation", (1, 4608, 24, 128)),
        ("qwen-image-rotation", (1, 4096, 24, 128)),
        ("wan-rotation", (1, 8192, 12, 128)),
        ("timm-rotation", (8, 256, 6, 64)),
    ):
        for dtype in ("float32", "bfloat16"):
            add(operation, shape, dtype, targets={"unpatched": 1 / 0.4})
    add("qwen-image-rotation", (1, 1024, 24, 128), targets={"unpatched": 1 / 0.4})
    add("flux-tables", (4608,))
    add("llama-tables", (1, 1))
    add("llama-tables", (1, 2048))
    for shape in ((1, 1), (1, 512)):
        add("qwen3-layers", shape, targets={"unpatched": 1 / 0.97})
        add("gemma3-layers", shape, targets={"unpatched": 1})
        add("olmo2-layers", shape, targets={"unpatched": 1})
    add("timm-model", (4, 16), targets={"unpatched": 1})
    add("flux-block", (1, 256, 24, 128), targets={"unpatched": 1})
    add("wan-block", (1, 512, 12, 128), targets={"unpatched": 1})
    token = (1, 1, 512)
    add("add-token", token, targets={"torch": 1, "NumPy": 1 / 1.25})
    add("add-token", token, out=True, targets={"torch": 1 / 1.25, "NumPy": 1 / 1.5})
    for operation, shape, slack in (
        ("learned-token", token, 1.5),
        ("learned-module-token", token, 1.5),
        ("offsets-token", (4, 1, 512), 1),
        ("embed-token", token, 1),
        ("timestep-token", (2, 320), 1),
        ("gaussian-token", (4, 3, 256), 1),
        ("grid-token", (1, 16, 256), 3),
        ("module-token", (1, 1, 512), 1),
        ("gradient-token", token, 3),
        ("rotary-token", (1, 32, 1, 128), 1 / 3),
        ("rotary-positions-token", (1, 32, 1, 128), 0.5),
        ("new-length-token", (1, 2, 64), 3),
    ):
        add(operation, shape, targets={"torch": 1 / slack})
    for operation, shape, slack in (
        ("train-small-scale", (2, 3, 64), 1.15),
        ("train-small-dropout", (2, 3, 64), 1),
        ("train-small-learned", (2, 3, 64), 1.3),
        ("train-small-embed", (2, 3, 64), 1),
        ("train-small-rotary", (1, 4, 6, 64), 0.5),
        ("train-small-rotary-norm", (1, 4, 6, 64), 0.5),
        ("train-nerf", (8, 3, 10), 0.75),
    ):
        add(operation, shape, targets={"torch": 1 / slack})
    add("rotary-qk-token", (1, 32, 1, 128), targets={"two calls": 1 / 0.6})
    add("rotary-norm-token", (1, 1, 16, 128), targets={"torch": 4, "plain rotary": 1 / 1.6})
    add("rotary-dynamic-token", (1, 32, 1, 128), targets={"torch": 1})
    add("compiled-token", (1, 4, 512), targets={"torch.compile": 1 / 1.5})
    return settings


def _cuda() -> list[Setting]:
    roof, tie = (("copy", 0.96),), (("torch.compile", 1),)
    rows: list[Any] = [
        ("add", shape, dtype, True, roof)
        for dtype in ("float32", "float16", "bfloat16")
        for shape in ((1, 131072, 1024), (8, 4096, 4096), (64, 2048, 1024))
    ]
    for dtype, share in (("float32", 0.9), ("bfloat16", 0.75)):
        rows += [
            ("add", (1, 131072, 4096), dtype, False, (("torch", 1.35), ("build-then-add", 3))),
            *(
                (name, (128, 1024, 1024), dtype, True, roof)
                for name in ("padded", "packed", "learned", "grid")
            ),
            ("embed", (128, 1024, 1024), dtype, True, roof),
            ("concat", (128, 1024, 1024), dtype, True, roof),
            ("encode", (131072, 1024), dtype, True, ()),
            ("rotary", (4, 32, 8192, 128), dtype, True, roof),
            ("gaussian", (1048576, 3, 256), dtype, True, (("fill", share),)),
        ]
    rows += [
        ("dropout", (128, 1024, 1024), "float32", True, (("copy", 1 / 1.15),)),
        ("dropout", (128, 1024, 1024), "bfloat16", True, (("copy", 1 / 1.3),)),
        ("train-dropout", (64, 1024, 1024), "bfloat16", False, tie),
        ("train-hash", (262144, 3, 19), "float32", False, (("torch.compile", 1 / 0.3),)),
        ("harmonics", (4194304, 4), "float32", False, tie),
        ("nerf", (4194304, 3, 10), "float32", True, (("fill", 0.85),)),
        ("rotary", (4, 32, 8192, 128), "bfloat16", False, tie),
        ("rotary-axes", (4, 32, 8192, 128), "bfloat16", True, (("plain rotary", 1 / 1.15),)),
        ("rotary-given", (4, 32, 8192, 128), "bfloat16", True, (("plain rotary", 1 / 1.15),)),
        ("rotary-norm", (4, 8192, 32, 128), "bfloat16", False, (("copy", 1 / 1.15), *tie)),
        ("train-rotary-norm", (4, 8192, 32, 128), "bfloat16", False, tie),
        ("llama-prefill", (1, 2048), "bfloat16", False, (("unpatched", 1),)),
        ("llama-decoding", (1, 256), "bfloat16", False, (("unpatched", 1.1),)),
        ("rotary-qk-token", (1, 32, 1, 128), "bfloat16", False, (("two calls", 1 / 0.6),)),
        ("gaussian", (1048576, 3, 256), "float32", False, ()),
        ("train-gaussian", (1048576, 3, 256), "float32", False, ()),
        ("add-channels-first", (64, 4096, 256), "float32", False, ()),
        *((name, shape, "float32", True, (("copy", 0.9),)) for name, shape in _CHANNELS_FIRST),
        ("add", (1, 512, 512), "float32", False, (("torch", 1),)),
        ("add", (8, 512, 512), "float32", False, tie),
        ("add-token", (1, 1, 512), "float32", False, (("torch", 1),)),
        ("rotary-token", (1, 32, 1, 128), "bfloat16", False, ()),
    ]
    return [Setting(name, shape, dtype, "cuda", *rest) for name, shape, dtype, *rest in rows]


def _sweeps() -> dict[str, Sweep]:
    # The seed is fixed, so that every report has the same shapes.
    counts, generator, adds = range(1, 41), random.Random(0), []
    for batch in counts:
        width = generator.choice((128, 200, 256, 300, 384, 500, 512, 640, 768, 1000, 1024))
        size = 2**20 * 12 ** generator.random()  # This is 1 to 12 MiB, on a logarithmic scale.
        adds.append(Setting("add", (batch, round(size / (4 * batch * width)), width)))
    sweeps = {"add": Sweep(adds, "torch", {"median": 1.0, "worst": 1.15})}
    batches = []
    for _ in counts:
        batch, size = round(2 * 32 ** generator.random()), 2**20 * 12 ** generator.random()
        width = generator.choice((128, 200, 256, 300, 384, 500, 512, 640, 768))
        batches.append((batch, round(size / (4 * batch * width)), width))
    for operation, order in (
        ("sequence-first", (1, 0, 2)),
        ("sequence-first-learned", (1, 0, 2)),
        ("audio", (0, 2, 1)),
        ("scattered", (0, 1, 2)),
    ):
        settings = [Setting(operation, tuple(shape[k] for k in order)) for shape in batches]
        sweeps[operation] = Sweep(settings, "torch", {"median": 1.0, "worst": 1.2})
    # The length falls as the heads rise, so that every x is about as large as 24 heads of 384
    # tokens. Otherwise the effect of the size would hide that of the head count.
    views = {
        "rotary": [(1, heads, 24 * 384 // heads, 128) for heads in counts],
        "rotary-transposed": [(1, 24 * 384 // heads, heads, 128) for heads in counts],
    }
    for operation, shapes in views.items():
        for dtype, targets in (("float32", {}), ("bfloat16", {"median": 1.8})):
            settings = [Setting(operation, shape, dtype) for shape in shapes]
            sweeps[f"{operation}-{dtype}"] = Sweep(settings, "clone", targets)
    return sweeps


SUITES = {"cpu": _cpu(), "cuda": _cuda()}
SWEEPS = _sweeps()
