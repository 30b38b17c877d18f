"""The rules of docs/architecture.md that can be read off the source."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__"): path
    for top, package in ((ROOT, "fastpe"), (ROOT / "kernels", "fastpe_kernels"))
    for path in (top / package).rglob("*.py")
}
TEXTS = {name: path.read_text("utf-8") for name, path in SOURCES.items()}


def imports(module):
    """All that it imports, inside functions too."""
    package = module.split(".")[: None if SOURCES[module].stem == "__init__" else -1]
    for node in ast.walk(ast.parse(TEXTS[module])):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = package[: len(package) + 1 - node.level] if node.level else []
            origin = ".".join(filter(None, [*parts, node.module]))
            for each in node.names:
                yield f"{origin}.{each.name}" if f"{origin}.{each.name}" in SOURCES else origin


def test_no_import_cycle():
    graph = {module: set(imports(module)) & set(SOURCES) for module in SOURCES}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises, naming any cycle
    assert order.index("fastpe_kernels.plan") < order.index("fastpe.additive")


def test_the_kernels_import_no_framework():
    used = {each.partition(".")[0] for m in SOURCES if "_kernels" in m for each in imports(m)}
    assert "numba" in used and not used & {"fastpe", "torch", "cupy", "jax"}
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_pytorchs_private_names_are_in_one_file():
    private = r"\b(torch|Tensor|forward_ad)(\.[a-z]\w*)*\._[A-Za-z]"
    code = {module: re.sub(r'"torch\._dynamo"', "", text) for module, text in TEXTS.items()}
    code = {module: re.sub(r"fastpe\._torch", "", text) for module, text in code.items()}
    assert [m for m, text in code.items() if re.search(private, text)] == [
        "fastpe._torch.internals"
    ]


@pytest.mark.slow
@pytest.mark.thorough
def test_what_a_type_checker_sees(tmp_path):
    (tmp_path / "user.py").write_text("""
# mypy: warn-unused-ignores
from typing import assert_type
import numpy as np, torch, fastpe

tensor, array = torch.zeros(2, 4), np.zeros((2, 4), np.float32)
assert_type(fastpe.add_positional(tensor, "whisper", positions=array[0]), torch.Tensor)
assert_type(fastpe.apply_rotary(tensor), torch.Tensor)
assert_type(fastpe.embed([[0]], torch.nn.Parameter(tensor)), torch.Tensor)
assert_type(fastpe.fourier_features(tensor, array), torch.Tensor)
kept: np.typing.NDArray[np.float32] = fastpe.concat_positional(array, 2)
listed: np.ndarray = fastpe.nerf_features([[0.5]], 2)
wrong: torch.Tensor = fastpe.add_positional(array)  # type: ignore[assignment]
fastpe.add_positional(array, backend="gpu")  # type: ignore[arg-type]
fastpe.Sinusoidal(layout="split")  # type: ignore[arg-type]
fastpe.nerf_features(array, 2, convention="mip")  # type: ignore[arg-type]
""")
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
