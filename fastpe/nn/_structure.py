"""What `convert` can tell about a module without running it: its tables, layers and arguments."""

import inspect
import re
from types import FunctionType

import torch
from torch import Tensor, nn

from .._torch import internals
from .._torch.state import PLAIN_TYPES
from ._converted import PLAIN_LAYERS
from ._report import Doubt
from ._stored_table import encoding_of, is_table
from .sequences import _Additive

# A module is reported if its class, or one of its tables, has such a name.
_OF_CLASSES = re.compile(r"(Pos(?!t)|Time|Temporal)\w*(Enc|Emb)|Positional|Sinus|PE$")
_OF_TABLES = re.compile(r"(^|_)(pe|pos|positions?|positional)($|_)", re.IGNORECASE)
# The first few rows tell a sinusoidal table from a weight matrix.
_GLANCE = 32
# With these names, code can tell a stand-in from a tensor without an error: `apply` may be that of
# an autograd function.
_REVEALING = {"Tensor", "is_tensor", "apply"}


def tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's own parameters, buffers and plain tensors, by name."""
    everything = vars(module) | module._parameters | module._buffers
    return {name: each for name, each in everything.items() if isinstance(each, Tensor)}


def tables(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's ordinary tensors that have a table's shape, and its embeddings' too."""
    layers = {name: each for name, each in module.named_children() if type(each) is nn.Embedding}
    found = tensors(module) | {f"{name}.weight": each.weight for name, each in layers.items()}
    return {
        name: each
        for name, each in found.items()
        if type(each) in PLAIN_TYPES and each.layout == torch.strided
        if is_table(each) and each.element_size() > 1 and each.numel() > each.shape[-1] > 1
    }


def is_candidate(module: nn.Module) -> bool:
    """Return whether the module may be a hand-written encoding, and so belongs in the report."""
    if isinstance(module, _Additive):
        return False
    if _OF_CLASSES.search(type(module).__name__):
        return True
    return not type(module).__module__.startswith("torch.") and any(
        _OF_TABLES.search(name.removesuffix(".weight"))
        or (each.ndim == 3 and not each.requires_grad)
        or encoding_of(each.flatten(0, -2)[:_GLANCE])
        for name, each in tables(module).items()
    )


def check_plain(module: nn.Module) -> None:
    """Refuse a module whose `forward` could not safely run on a stand-in for x."""
    for name, child in module.named_children():
        if type(child) not in PLAIN_LAYERS:
            raise Doubt(f"it also has {name}, a {type(child).__name__}")
        if internals.is_hooked(child):
            raise Doubt(f"its {name} has hooks")
    if "forward" in vars(module) or not isinstance(type(module).forward, FunctionType):
        raise Doubt("it has had its forward replaced")
    if not tables(module):
        raise Doubt("it has no table of its own")
    forward = inspect.unwrap(type(module).forward)
    if names := sorted(_REVEALING.intersection(forward.__code__.co_names)):
        raise Doubt(f"its forward uses {names[0]}, which may need x itself")


def argument_names(module: nn.Module) -> list[str]:
    """Return the names of the arguments of `forward`, which must need only the first."""
    signature = inspect.signature(module.forward)
    try:
        signature.bind(None)
    except TypeError:
        names = ", ".join(signature.parameters)
        raise Doubt(f"its forward takes ({names}), and not just one tensor") from None
    return list(signature.parameters)
