"""Putting fastpe's rotation into one model, and taking it out."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping

from torch import nn

from .._torch import redirect
from . import _advice, _marks, _norms, _survey
from ._functions import classes_of
from ._report import Report


def _named_modules(model: object) -> dict[str, nn.Module]:
    """Returns the modules of a model, or of all the models in a pipeline of diffusers."""
    if isinstance(model, nn.Module):
        return dict(model.named_modules())
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(
            f"model must be a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}"
        )
    found: dict[str, nn.Module] = {}
    seen: set[nn.Module] = set()
    for name, each in components.items():
        if isinstance(each, nn.Module):
            found.update(each.named_modules(seen, name))
    return found


def patch(model: object) -> Report:
    """Makes a model norm and rotate its queries and keys with fastpe's kernel.

    Each rotation is first compared with the model's own on a few tokens. It gets exact angles if
    fastpe reproduces its frequencies, and otherwise keeps the model's own cos and sin. A rotation
    that fastpe cannot reproduce at all is left alone, with a warning. The norms of q and k are
    compared in the same way. If no rotation can be patched, this raises `ValueError` and the model
    is as it was.

    Args:
        model: a model of transformers, diffusers or timm, or a pipeline of diffusers. It is changed
            in place, and other models are not affected.

    Returns:
        A printable report, which says what was done with each rotation and norm, and why.

    >>> from transformers import LlamaConfig, LlamaModel
    >>> model = LlamaModel(LlamaConfig(vocab_size=8, hidden_size=64, num_hidden_layers=1))
    >>> print(fastpe.hf.patch(model))
    rotary_emb, apply_rotary_pos_emb: replaced, with exact angles
    """
    named = _named_modules(model)
    findings = _survey.survey(named)
    report = Report(tuple(outcome for each in findings for outcome in each.outcomes))
    users = dict.fromkeys(user for each in findings for user in each.users)
    if not users:
        why = f"{report}. {_advice.BY_HAND}" if findings else _advice.for_unrotated(named)
        raise ValueError(f"nothing in this {type(model).__name__} can be patched: {why}")
    # Warn before changing the model, because a filter may turn a warning into an exception.
    if report.left:
        warnings.warn(f"fastpe.hf.patch: {Report(report.left)}", stacklevel=2)
    if odd := [each.outcomes[0].module for each in findings if each.contradicts]:
        warnings.warn(
            f"fastpe.hf.patch: inv_freq in {', '.join(odd)} contradicts the config, and the model "
            "keeps using inv_freq. If you did not mean to change it, as after to_empty(), "
            "build the rotary module again from the config, and patch again",
            stacklevel=2,
        )
    for module in named.values():
        _marks.remove(module)
    shared = functools.cache(lambda classes, is_norm: _marks.Mark(classes, {}, is_norm))
    for user in users:
        _marks.put(user, shared(classes_of(user), False))
    for each in findings:
        if each.angles:
            _marks.put(each.module, _marks.Mark(classes_of(each.module), each.angles, False))
    norms = tuple(_norms.survey(named, users))
    for module in (named[each.module] for each in norms if each.norm):
        _marks.put(module, shared(classes_of(module), True))
    narrow = any(each.element_size() == 2 for user in users for each in user.parameters())
    return Report(report.parts, norms, narrow)


def unpatch(model: object) -> None:
    """Gives a model its own rotation and norms back.

    Args:
        model: a model or a pipeline, as for `patch`. Nothing happens if it is not patched.

    >>> from transformers import LlamaConfig, LlamaModel
    >>> model = LlamaModel(LlamaConfig(vocab_size=8, hidden_size=64, num_hidden_layers=1))
    >>> report = fastpe.hf.patch(model)
    >>> fastpe.hf.unpatch(model)
    >>> "patched by fastpe" in repr(model)
    False
    """
    for module in _named_modules(model).values():
        _marks.remove(module)
    redirect.restore_unused()
