"""Putting fastpe's rotation into one model, and taking it out."""

from __future__ import annotations

import warnings

from torch import nn

from . import _classes, _survey
from ._functions import original_class
from ._report import Report


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def patch(model: nn.Module) -> Report:
    """Makes this model's attention layers rotate q and k in one launch, with exact angles.

    Each rotation is first compared with the model's own on a small probe. One whose frequencies
    cannot be derived is fused with the model's own cos and sin. One that fails even that is left
    alone, with a warning. If all are, this raises `ValueError` and the model is as it was.

    >>> from transformers import LlamaConfig, LlamaModel
    >>> model = LlamaModel(LlamaConfig(vocab_size=8, hidden_size=64, num_hidden_layers=1))
    >>> print(fastpe.hf.patch(model))
    rotary_emb, apply_rotary_pos_emb: replaced, with exact angles
    """
    _check(model)
    findings = _survey.survey(model)
    report = Report(tuple(outcome for each in findings for outcome in each.outcomes))
    if not any(each.replacements for each in findings):
        why = str(report) or "it has no rotary module"
        raise ValueError(f"nothing in this {type(model).__name__} can be patched: {why}")
    # Warn before changing the model, because a filter may turn the warning into an exception.
    if report.left:
        warnings.warn(f"fastpe.hf.patch: {Report(report.left)}", stacklevel=2)
    moves = [(each.module, True) for each in findings if each.replacements]
    moves += [(user, False) for each in findings if each.replacements for user in each.users]
    classes = [_classes.subclass(original_class(type(module)), rotary) for module, rotary in moves]
    unpatch(model)
    for each in findings:
        if each.replacements:
            vars(each.module)["_fastpe_ways"] = each.replacements
    for (module, _), cls in zip(moves, classes, strict=True):
        _classes.move(module, cls)
    return report


def unpatch(model: nn.Module) -> None:
    """Gives the model its own rotation back. Harmless if it is not patched."""
    _check(model)
    for module in model.modules():
        if (base := original_class(type(module))) is not type(module):
            _classes.move(module, base)
            vars(module).pop("_fastpe_ways", None)
        elif "_fastpe_ways" in vars(module):
            # Another library, such as FSDP, has subclassed our subclass, so ours must stay. With no
            # replacements, the module returns the model's own cos and sin.
            vars(module)["_fastpe_ways"] = {}
