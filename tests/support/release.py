"""What a release's fixtures hold, and writing them.

python -m tests.support.release NEW_FOLDER    (at the release's own commit)
"""

import inspect
import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fastpe
from fastpe import Grid, RMSNorm, Rotary, Sinusoidal, analysis, hf, nn
from fastpe._cli import main

from .differentiable import calls, leaves

OPERATORS = ("add", "concat", "embed", "encode", "rotate", "features", "pullback", "rotate_qk")
OPERATORS += ("norm_pullback",)
DYNAMIC = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 4}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0, 2.5],
    "long_factor": [2.0, 4.0, 8.0, 16.0],
    "original_max_position_embeddings": 4,
    "factor": 8.0,
}
#: A new release appends to this list, and an older one has stored the beginning of it.
ENCODINGS = [
    Sinusoidal(500.0, "halves", True, 1, 0.5, 2),
    Grid((2, 3), "marian", order=(1, 0), widths=(4, 4), step=(0.5, 2), prefix=1),
    Rotary(
        5e5, "interleaved", 4, {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    ),
    Grid((None, 3), "whisper", extent=(2, 6.5)),
    Rotary(frequencies=[1, -0.3, 0], axes=[1, 0, 1], blocks=[4, 2], first=-6, amplitude=0.5),
    Rotary.axial([2, 6], base=100.0, layout="interleaved"),
    Rotary(scaling=DYNAMIC).at_length(9),
    Rotary(scaling=LONGROPE),
    Rotary(scaling={"rope_type": "proportional", "partial_rotary_factor": 0.5}),
    Rotary(scaling={"rope_type": "dynamic", "alpha": 1000}),
    RMSNorm(1e-5, 1, True),
]


def signatures():
    """Each public callable's parameters as [name, kind, default]."""
    found = {}
    for module in (fastpe, fastpe.reference, nn, analysis, hf):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = public = getattr(module, name)
            if module is nn and isinstance(public, type):
                found[f"fastpe.nn.{name}.forward"] = public.forward
    for name in ("from_config", "at_length", "axial"):
        found[f"fastpe.Rotary.{name}"] = getattr(Rotary, name)
    return {
        name: [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(public).parameters.values()
        ]
        for name, public in found.items()
        if callable(public) and public is not fastpe.BackendError
    }


def modules():
    """Each with the inputs that its stored output came from."""
    x, ids = torch.linspace(-1, 1, 56).reshape(1, 7, 8), torch.arange(7)[None]
    return {
        "PositionalEncoding": (nn.PositionalEncoding(ENCODINGS[1], scale=2), (x,)),
        "LearnedPositionalEncoding": (nn.LearnedPositionalEncoding(9, 8), (x,)),
        "PositionalEmbedding": (nn.PositionalEmbedding(7, 8, padding_idx=0, max_length=9), (ids,)),
        "RotaryEmbedding": (nn.RotaryEmbedding(ENCODINGS[2]), (x, x)),
        "RandomFourierFeatures": (nn.RandomFourierFeatures(8, 6, 1.0, trainable=True), (x,)),
        "FourierEmbedding": (nn.FourierEmbedding(torch.rand(3, 8)), (x,)),
        "NerfEncoding": (nn.NerfEncoding(8, 2), (x,)),
        "channels first": (
            nn.PositionalEncoding(ENCODINGS[3], channel_axis=0),
            (x[..., :6].reshape(7, 2, 3),),
        ),
        "learned, channels first": (nn.LearnedPositionalEncoding(9, 7, channel_axis=1), (x,)),
        "aligned at the end": (nn.RotaryEmbedding(ENCODINGS[7], align="end"), (x[:, 5:], x)),
        "several axes": (nn.RotaryEmbedding(ENCODINGS[4]), (x, x)),
        "norm": (nn.RotaryEmbedding(norm=ENCODINGS[10]), (x, x)),
    }


class FollowsSizes(torch.nn.Module):
    """Exported with free sizes, it passes them to the operators in a scale and in an encoding."""

    def forward(self, x):
        x = fastpe.add_positional(x, Grid(x.shape[1:3]), scale=x.shape[1] ** -0.5)
        return fastpe.apply_rotary_qk(x, x[:, :1], Rotary(scaling=DYNAMIC).at_length(x.shape[2]))


def _patched_models():
    """One of each way in which `patch` replaces a rotation, with its logits at far positions."""
    from . import tiny

    small = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    longrope = {"rope_parameters": {**LONGROPE, "rope_theta": 1e4}, "max_position_embeddings": 32}
    models = {
        "exact": tiny.model("llama", **small, **heads),
        "fused": tiny.model("llama", **small, **heads),
        "longrope": tiny.model("phi3", **small, **heads, **longrope),
        "layer types": tiny.model("gemma3_text", **small | {"num_hidden_layers": 2}, **heads),
        "unzipped": tiny.model("deepseek_v3", **small),
    }
    models["fused"].model.rotary_emb.inv_freq[-2] *= 1.01
    reports = {name: hf.patch(model) for name, model in models.items()}
    inputs = {"input_ids": tiny.tokens(), "position_ids": torch.arange(9)[None] + 2**22}
    with torch.no_grad():
        return {n: (m, reports[n], inputs, m(**inputs).logits) for n, m in models.items()}


class _Tutorial(torch.nn.Module):
    def __init__(self, name, shape, scale):
        super().__init__()
        self.name, self.scale, self.dropout = name, scale, torch.nn.Dropout(0.25)
        self.register_buffer(name, fastpe.encode(20, 8, dtype=torch.float32).reshape(shape))

    def forward(self, tokens):
        table = getattr(self, self.name)
        rows = table[:, : tokens.size(1)] if len(table) == 1 else table[: len(tokens)]
        return self.dropout(self.scale * tokens + rows)


def hand_written():
    """Models for `convert`."""
    tables = {"sequence first": ("pe", (20, 1, 8), 1), "batch first": ("table", (1, 20, 8), 3)}
    return {
        name: torch.nn.Sequential(torch.nn.Linear(8, 8), _Tutorial(*each))
        for name, each in tables.items()
    }


def seeded(model, *inputs):
    torch.manual_seed(0)
    return model(*inputs)


def _write_dropout(folder):
    """Converted models and modules, each with its results in training and in eval mode."""
    x, models = torch.linspace(-1, 1, 120).reshape(3, 5, 8), hand_written()
    checkpoints = {name: dict(model.state_dict()) for name, model in models.items()}
    reports = {name: nn.convert(model) for name, model in models.items()}
    models["unfused"] = nn.PositionalEncoding(dropout=0.25, fused_dropout=False)
    models["fused"] = nn.LearnedPositionalEncoding(9, 8, dropout=0.25, fused_dropout=True)
    stored = {
        name: {
            "model": model,
            "x": x,
            "training": seeded(model.train(), x),
            "eval": model.eval()(x),
            "state": model.state_dict(),
            "hand-written state": checkpoints.get(name),
            "report": reports.get(name),
        }
        for name, model in models.items()
    }
    torch.save(stored, folder / "dropout-models.pt")


def _every_operator():
    """A graph of every call and its gradients, which between them use each operator argument."""
    table = list(calls().values())
    lookup, ids = nn.PositionalEmbedding(5, 4, padding_idx=2, scale=3), torch.tensor([[2, 4, 2]])
    weight, x = table[0][1][0].reshape(6, 4)[:5], table[0][1][0]
    table.append((lambda w: torch.func.functional_call(lookup, {"weight": w}, ids), [weight]))
    table.append((lambda x: fastpe.apply_rotary(x, ENCODINGS[2], offset=9, backend="cpu"), [x]))

    def everything(*flat):
        rest, results = iter(flat), []
        for function, given in table:
            inputs = [next(rest) for _ in given]
            results.append(result := function(*inputs))
            results += torch.autograd.grad(result, inputs, result.detach())
        return tuple(results)

    inputs = [each.clone() for _, given in table for each in given]
    return make_fx(everything)(*leaves(inputs)), tuple(inputs)


def _save_trace(traced, path):
    """Less its debugging records, which name the writer's own files."""
    torch.jit.save(traced, whole := io.BytesIO())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(entry, source.read(entry))


def _save_export(program, path):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def _write_programs(folder):
    graph, inputs = _every_operator()
    outputs = graph(*leaves(inputs))
    looked_up = graph(*(given := leaves(inputs)))[-4]
    (padded,) = torch.autograd.grad(looked_up.sum(), given[-2])
    stored = {"inputs": inputs, "outputs": [each.detach() for each in outputs], "padded": padded}
    torch.save(stored, folder / "operators-results.pt")
    _save_trace(torch.jit.trace(graph, inputs), folder / "operators-traced.pt")
    _save_export(torch.export.export(graph, inputs), folder / "operators-exported.pt2")
    _save_trace(torch.jit.trace(*modules()["PositionalEncoding"]), folder / "traced.pt")

    free = (dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC),)
    program = torch.export.export(FollowsSizes(), (torch.zeros(2, 3, 5, 8),), dynamic_shapes=free)
    _save_export(program, folder / "sizes-exported.pt2")
    schemas = (str(getattr(torch.ops.fastpe, name).default._schema) for name in OPERATORS)
    (folder / "schemas.txt").write_text("\n".join([*schemas, ""]), encoding="utf-8")


def _write_modules(folder):
    whole = {name: (module, module(*given)) for name, (module, given) in modules().items()}
    torch.save(whole, folder / "pickled-modules.pt")
    states = {name: {"state": m.state_dict(), "output": y} for name, (m, y) in whole.items()}
    torch.save(states, folder / "modules.pt")
    graphs = {name: (torch.fx.symbolic_trace(m), y) for name, (m, y) in whole.items()}
    torch.save(graphs, folder / "pickled-graphs.pt")
    torch.save(_patched_models(), folder / "patched-models.pt")


def write(folder):
    torch.manual_seed(0)
    _write_programs(folder)
    _write_modules(folder)
    _write_dropout(folder)
    (folder / "encodings.pickle").write_bytes(pickle.dumps(ENCODINGS))
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in signatures().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    main(["bench", "--shape", "2,8,16", "--out", "--json", str(folder / "benchmark.json")])


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    write(Path(sys.argv[1]))
