"""What happens when a new release of Python, Numba or PyTorch lacks something that fastpe uses."""

import re
from pathlib import Path

import pytest

from fastpe._torch import internals

from .support.processes import run_python

_SOURCE = Path(internals.__file__).read_text("utf-8")
PRIVATE_NAMES = {
    *re.findall(r'_private\(\s*"([\w.]+)"', _SOURCE),
    "_C._dynamo.guards._empty_strided_cpu",
    "_C._dynamo.guards._empty_strided_cuda",
}
#: The features that a release without each of these names loses. Any other name costs only time.
LOSSES = {
    "autograd.forward_ad._set_fwd_grad_enabled": {"jvp"},
    "_C._AutoDispatchBelowAutograd": {"make_fx", "trace"},
    "_C._get_value_trace": {"trace"},
}
WITHOUT = """
    import operator, warnings, torch
    from torch.fx.experimental.proxy_tensor import make_fx
    warnings.simplefilter("ignore")

    # PyTorch's own code still needs the names, so they are hidden only while ours looks for them.
    hidden = []
    for path in {names}:
        owner, _, name = path.rpartition(".")
        if hasattr(owner := operator.attrgetter(owner)(torch), name):
            hidden.append((owner, name, getattr(owner, name)))
            delattr(owner, name)
    import fastpe, fastpe._torch.internals
    for each in hidden:
        setattr(*each)

    def call(x):
        return fastpe.apply_rotary_qk(fastpe.add_positional(x, scale=x.shape[0]), x)[0]

    def exact(x):
        return fastpe.reference.apply_rotary(fastpe.reference.add_positional(x, scale=3))

    def gradient():
        call(leaf := x.clone().requires_grad_()).mul(y).sum().backward()
        return leaf.grad, 3 * fastpe.reference.apply_rotary(y, positions=[0, -1, -2])

    def in_place():
        z = fastpe.add_positional(z := x.clone(), out=z)
        assert z._version == 1
        return z, fastpe.reference.add_positional(x)

    x, y = torch.rand(2, 3, 4)
    features = {{
        "eager": lambda: (call(y), exact(y)),
        "gradient": gradient,
        "out": in_place,
        "vmap": lambda: (torch.func.vmap(call)(y[None])[0], exact(y)),
        "jvp": lambda: (torch.func.jvp(call, (x,), (y,))[1], 3 * fastpe.reference.apply_rotary(y)),
        "make_fx": lambda: (make_fx(call)(x)(y), exact(y)),
        "trace": lambda: (getattr(torch.jit, "trace", lambda f, _: f)(call, x)(y), exact(y)),
    }}
    for name, feature in 2 * list(features.items()):  # recorded, then replayed
        try:
            got, expected = feature()
        except fastpe.BackendError as error:
            assert "update fastpe" in str(error)
            print(name)
        else:
            assert abs(got.numpy() - expected).max() < 2e-6, name
"""


@pytest.mark.parametrize(
    "names",
    [
        sorted(PRIVATE_NAMES - set(LOSSES)),
        pytest.param(sorted(LOSSES), marks=pytest.mark.thorough),
        *(pytest.param([name], marks=pytest.mark.thorough) for name in sorted(PRIVATE_NAMES)),
    ],
    ids=" ".join,
)
def test_a_missing_private_name_of_pytorch_costs_only_its_feature(names):
    lost = set(run_python(WITHOUT.format(names=names)).split())
    assert lost <= {feature for name in names for feature in LOSSES.get(name, ())}


def test_the_backends_without_kernels_work_when_numba_cannot_compile(tmp_path):
    script = """
        import numpy, pytest, fastpe
        from numba.core import untyped_passes
        del untyped_passes.ReconstructSSA
        ids, weight = numpy.array([1, 0]), numpy.eye(2)
        for backend in ("reference", "portable") * 2:
            print(fastpe.embed(ids, weight, backend=backend)[0, 1].round(6))
            with pytest.raises(IndexError):
                fastpe.embed(ids + 1, weight, backend=backend)
        with pytest.raises(fastpe.BackendError, match=r"Numba .* could not compile.*reference"):
            fastpe.embed(ids, weight)
    """
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path).split() == ["2.0"] * 4


def test_another_build_of_python_gets_code_of_its_own(tmp_path):
    script = """
        import importlib.machinery, os
        if os.environ["BUILD"]:
            importlib.machinery.EXTENSION_SUFFIXES.insert(0, os.environ["BUILD"])
        from fastpe_kernels.cpu import compiler
        compiler.address("cpu.transpose", 8)
    """
    counts = []
    for build in ("", "", ".cpython-399t-x86_64-linux-gnu.so"):
        run_python(script, FASTPE_CACHE_DIR=tmp_path, BUILD=build)
        counts.append(len(list(tmp_path.glob("cpu-*"))))
    assert counts == [1, 1, 2]
