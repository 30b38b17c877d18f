"""Speeding up a model's hand-written positional encodings."""

import operator
import warnings

from torch import Tensor, nn

from .. import _stored
from . import _structure
from ._converted import MARK, Conversion, keep_table
from ._extended import Table
from ._probe import Findings, probe
from ._report import Doubt, Outcome, Recipe, Report
from ._stored_table import is_sequence_first
from .sequences import _Additive

__getattr__ = _stored.former_names(__name__)


def _constructor(module: nn.Module, table: Table, found: Findings) -> str | None:
    """Return the call that builds fastpe's module for the same job, if there is one."""
    stored: Tensor = operator.attrgetter(table.layout.name)(module)
    others = [each for each in module.parameters() if each is not stored and each.requires_grad]
    if others or stored.is_meta:
        return None
    encoding, batch_first = table.encoding(module), table.layout.outer_axis == 1
    recipe = Recipe(encoding, float(found.scale), found.dropout, batch_first)
    rows, width = table.of(module).shape
    return recipe.call(rows, width, is_sequence_first(stored))


def _convert(module: nn.Module) -> str | None:
    """Mark the module as converted and return `Outcome.call`, or raise `Doubt`."""
    _structure.check_plain(module)
    argument, *others = _structure.argument_names(module)
    found = probe(module)
    table = Table(found.layout) if found.layout and not others else None
    if MARK not in vars(module):
        module.register_load_state_dict_pre_hook(keep_table)
    vars(module)[MARK] = Conversion(type(module), argument, table, bool(found.scale != 1))
    return _constructor(module, table, found) if table else None


def convert(model: nn.Module) -> Report:
    """Speeds up the model's hand-written positional encodings, in place.

    Each module keeps its class, table, attributes and state dict, and still runs its own `forward`.
    Where that computes `dropout(scale * x + table)`, one kernel does the arithmetic. If the model
    ends up with no fused encoding, this also warns.

    Args:
        model: any `torch.nn.Module`. It may be the encoding module itself.

    Returns:
        A printable report, with each module that was sped up, and the reason for each one that
        looks like an encoding and was left alone.

    >>> class Encoding(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.register_buffer("pe", fastpe.encode(100, 16, dtype=torch.float32))
    ...
    ...     def forward(self, x):
    ...         return 4 * x + self.pe[: x.size(1)]
    >>> print(fastpe.nn.convert(torch.nn.Sequential(Encoding())))
    0: sped up, and computes what fastpe.nn.PositionalEncoding(scale=16**0.5) does
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    replaced, left = [], []
    for name, module in model.named_modules():
        if _structure.is_candidate(module):
            try:
                replaced.append(Outcome(name, _convert(module)))
            except Doubt as doubt:
                left.append(Outcome(name, reason=str(doubt)))
    report = Report(tuple(replaced), tuple(left))
    if not any(isinstance(each, _Additive) or MARK in vars(each) for each in model.modules()):
        warnings.warn(f"fastpe.nn.convert replaced nothing: {report}", stacklevel=2)
    return report
