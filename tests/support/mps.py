"""The limits of Apple's GPUs, imposed on the CPU."""

import functools
from importlib import resources

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@functools.cache
def _operators():
    """Those that PyTorch's own table gives an MPS kernel, or one for every device."""
    import yaml  # here, since the GPU tests import this file and do not need it

    table = resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = {
        e["func"].partition("(")[0]: e for e in yaml.load(table.read_bytes(), yaml.CSafeLoader)
    }

    def runs(entry):
        delegate, keys = entry.get("structured_delegate"), ",".join(entry.get("dispatch", ()))
        if delegate:
            return "MPS" in keys.replace("SparseMPS", "") or runs(entries[delegate])
        return not keys or "Composite" in keys or "MPS" in keys.replace("SparseMPS", "")

    return {name for name, entry in entries.items() if runs(entry)}


def _has_float64(values):
    return any(getattr(each, "dtype", None) == torch.float64 for each in tree_leaves(values))


class LikeMps(TorchDispatchMode):
    """Refuses an operator that MPS lacks, and float64 in any that was not given it."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.name().removeprefix("aten::")
        assert name in _operators(), f"MPS has no {name}"
        result = operator(*args, **kwargs or {})
        assert name == "view.dtype" or _has_float64(args) or not _has_float64(result), (
            f"{name} made float64"
        )
        return result
