"""What a release's fixtures hold, and writing them.

python -m tests.support.release NEW_FOLDER    (at the release's own commit)
"""

import io
import sys
import zipfile
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fastpe
from fastpe import Grid, Rotary, Sinusoidal, nn

from .differentiable import calls, leaves

OPERATORS = ("add", "concat", "embed", "encode", "rotate", "features", "pullback")
ENCODINGS = [
    Sinusoidal(500.0, "halves", True, 1, 0.5, 2),
    Grid((2, 3), "marian", order=(1, 0), widths=(4, 4), step=(0.5, 2), prefix=1),
    Rotary(
        5e5, "interleaved", 4, {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    ),
]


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
    }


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


def write(folder):
    torch.manual_seed(0)
    graph, inputs = _every_operator()
    outputs = graph(*leaves(inputs))
    looked_up = graph(*(given := leaves(inputs)))[-4]
    (padded,) = torch.autograd.grad(looked_up.sum(), given[-2])
    stored = {"inputs": inputs, "outputs": [each.detach() for each in outputs], "padded": padded}
    torch.save(stored, folder / "operators-results.pt")
    _save_trace(torch.jit.trace(graph, inputs), folder / "operators-traced.pt")
    program = torch.export.export(graph, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "operators-exported.pt2")
    whole = {name: (module, module(*given)) for name, (module, given) in modules().items()}
    torch.save(whole, folder / "pickled-modules.pt")
    schemas = (str(getattr(torch.ops.fastpe, name).default._schema) for name in OPERATORS)
    (folder / "schemas.txt").write_text("\n".join([*schemas, ""]), encoding="utf-8")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    write(Path(sys.argv[1]))
