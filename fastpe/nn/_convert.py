"""Replacing a model's hand-written sinusoidal modules by ours."""

import functools
import warnings
from typing import Any

from torch import nn

from . import _structure
from ._callers import check_callers
from ._probe import probe
from ._report import Doubt, Outcome, Recipe, Report
from ._stored_table import is_sequence_first
from .sequences import PositionalEncoding


def _rename_input(
    name: str, module: nn.Module, args: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Let callers go on passing x under the name that the replaced module had for it.

    Pickled models refer to this hook by its name, so that must not change.
    """
    return args, {"x" if key == name else key: value for key, value in named.items()}


def _build(old: nn.Module, recipe: Recipe) -> PositionalEncoding:
    """Return our module in the old one's mode, with its dropout layer if it used one."""
    new = PositionalEncoding(**recipe._asdict()).train(old.training)
    layers = [each for each in old.children() if isinstance(each, nn.Dropout)]
    # The very layer is kept, because it has a mode of its own and the model may share it.
    new.dropout = next((each for each in layers if each.p == recipe.dropout), new.dropout)
    return new


def _carry_over(old: nn.Module, new: nn.Module) -> tuple[list[str], list[str]]:
    """Copy plain attributes, such as `d_model`. Return the names that are lost, and those kept."""
    lost = [type(old).__name__]
    kept: list[str] = []
    for name, value in _structure.own_attributes(old).items():
        is_plain = isinstance(value, bool | int | float | str | None)
        if is_plain and not hasattr(new, name):
            setattr(new, name, value)
        ours = getattr(new, name, new)
        (kept if ours is value or (is_plain and ours == value) else lost).append(name)
    return lost, kept


def _replacement(model: nn.Module, old: nn.Module) -> tuple[PositionalEncoding, str]:
    """Return the module to put in `old`'s place and its constructor call, or raise `Doubt`."""
    _structure.check_plain(old)
    argument = _structure.input_name(old)
    name, encoding = _structure.find_table(old)
    table = getattr(old, name)
    recipe = probe(old, table, encoding)
    new = _build(old, recipe)
    check_callers(model, old, *_carry_over(old, new))
    new._table_name = name
    if argument != "x":
        new.register_forward_pre_hook(functools.partial(_rename_input, argument), with_kwargs=True)
    return new, recipe.call(table.shape[-1], is_sequence_first(table))


def convert(model: nn.Module) -> Report:
    """Replaces the model's hand-written sinusoidal modules by `PositionalEncoding`, in place.

    A copy of each is run on test inputs to learn its sequence axis, scale and dropout. It is
    replaced, with fused dropout, only if ours then gives its numbers. Old checkpoints still load.
    If the model ends up without a `PositionalEncoding`, this also warns.

    Args:
        model: any `torch.nn.Module` that has its values. It may be the encoding module itself.

    Returns:
        A printable report, with the constructor call of each replacement and the reason for each
        module that was left alone.

    >>> class Encoding(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.register_buffer("pe", fastpe.encode(100, 16, dtype=torch.float32))
    ...
    ...     def forward(self, x):
    ...         return 4 * x + self.pe[: x.size(1)]
    >>> print(fastpe.nn.convert(torch.nn.Sequential(Encoding())))
    0: replaced by fastpe.nn.PositionalEncoding(scale=16**0.5)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    replaced, left, moves = [], [], []
    for name, old in model.named_modules():
        if _structure.is_candidate(old):
            try:
                new, call = _replacement(model, old)
            except Doubt as doubt:
                left.append(Outcome(name, reason=str(doubt)))
            else:
                replaced.append(Outcome(name, call))
                moves.append((old, new))
    # The old object itself becomes our module. So every reference to it follows: a second name, a
    # plain list, or the caller's own variable when the model is the encoding.
    for old, new in moves:
        old.__class__, old.__dict__ = type(new), vars(new)
    report = Report(tuple(replaced), tuple(left))
    if not any(isinstance(each, PositionalEncoding) for each in model.modules()):
        warnings.warn(f"fastpe.nn.convert replaced nothing: {report}", stacklevel=2)
    return report
