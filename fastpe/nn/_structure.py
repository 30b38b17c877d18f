"""What `convert` can tell about a module without running it: its table, and all else it has."""

import inspect
import re

import torch
from torch import Tensor, nn

from ..analysis import identify
from ..encodings import Sinusoidal
from ._report import Doubt
from ._stored_table import is_table, mismatch
from .sequences import _Additive

# A module with such a name is reported even if it has no sinusoidal table.
_SUGGESTIVE = re.compile(r"Pos\w*(Enc|Emb)|Sinus")
# The first few rows tell a sinusoidal table from a weight matrix, and more rows fix its base.
_GLANCE, _FITTED = 32, 4096
# A hand-written module may define these methods of `nn.Module`. Any other would be lost.
_REPLACEABLE = {"__init__", "forward", "extra_repr", "__repr__"}


def tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's own parameters, buffers and plain tensors, by name."""
    everything = vars(module) | module._parameters | module._buffers
    return {name: each for name, each in everything.items() if isinstance(each, Tensor)}


def own_attributes(module: nn.Module) -> dict[str, object]:
    """Return the attributes and methods that the module has beyond those of every module."""
    found: dict[str, object] = {}
    for cls in reversed(type(module).__mro__):
        found |= {} if cls in nn.Module.__mro__ else vars(cls)
    found |= vars(module) | module._parameters | module._buffers | module._modules
    usual = {*dir(nn.Module()), "_abc_impl"}
    return {name: each for name, each in found.items() if name not in usual and name[:2] != "__"}


def _tables(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's ordinary tensors that look like sinusoidal tables, as (S, D)."""
    shaped = {
        name: each.detach().flatten(0, -2)
        for name, each in tensors(module).items()
        if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided
        if is_table(each) and not each.is_meta and each.element_size() > 1
    }
    return {
        name: each
        for name, each in shaped.items()
        if len(each) >= 3 and each.shape[1] >= 4 and identify(each[:_GLANCE])
    }


def is_candidate(module: nn.Module) -> bool:
    """Return whether the module may be a hand-written encoding, and so belongs in the report."""
    if isinstance(module, _Additive):
        return False
    if _SUGGESTIVE.search(type(module).__name__):
        return True
    return not type(module).__module__.startswith("torch.") and bool(_tables(module))


def find_table(module: nn.Module) -> tuple[str, Sinusoidal]:
    """Return the name and the encoding of the module's table, which must be its only state."""
    own, tables = tensors(module), _tables(module)
    if any(each.is_meta for each in own.values()):
        raise Doubt("it is on the meta device, which has no values: convert it once it has them")
    if trained := [name for name, each in own.items() if each.requires_grad]:
        raise Doubt(f"its {trained[0]} is trainable")
    if len(tables) != 1:
        raise Doubt(f"it has {'more than one' if tables else 'no'} sinusoidal table of its own")
    ((name, table),) = tables.items()
    encoding = identify(table[:_FITTED])
    if encoding is None:
        raise Doubt(f"only the first rows of its {name} are sinusoidal")
    if reason := mismatch(table, encoding):
        raise Doubt(f"its {name} is not wholly sinusoidal: {reason}")
    if others := [each for each in module.state_dict() if each != name]:
        raise Doubt(f"its state dict also holds {others[0]}")
    return name, encoding


def check_plain(module: nn.Module) -> None:
    """Refuse a module that has hooks, layers or behaviour that its replacement would not have."""
    for name, child in module.named_children():
        if type(child) not in (nn.Dropout, nn.Identity):
            raise Doubt(f"it also has {name}, a {type(child).__name__}")
    for name, each in module.named_modules():
        who = f"its {name}" if name else "it"
        if any(key.endswith("_hooks") and hooks for key, hooks in vars(each).items()):
            raise Doubt(f"{who} has hooks")
        # Libraries wrap a module's methods in this way, and so does `module.compile()`.
        if wrapped := [k for k, v in vars(each).items() if callable(v) and hasattr(nn.Module, k)]:
            raise Doubt(f"{who} has had its {wrapped[0]} replaced")
    for cls in type(module).__mro__:
        for name in () if cls in nn.Module.__mro__ else sorted(vars(cls).keys() - _REPLACEABLE):
            overrides = inspect.isfunction(getattr(nn.Module, name, None))
            if overrides or (name == "__slots__" and vars(cls)[name]):
                raise Doubt(f"its class defines {name}")


def input_name(module: nn.Module) -> str:
    """Return the name of the argument of `forward`, which must have only one."""
    signature = inspect.signature(module.forward, follow_wrapped=False)
    given = list(signature.parameters.values())
    if len(given) != 1 or given[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        bare = [each.replace(annotation=each.empty) for each in given]
        raise Doubt(f"its forward takes ({', '.join(map(str, bare))}), and not just one tensor")
    return given[0].name
