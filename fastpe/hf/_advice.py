"""Saying why a model has nothing to patch, and what to use instead."""

from __future__ import annotations

import re

from torch import nn

from ._functions import methods

_ROTATES = re.compile(r"apply_\w*(rotary|rope)|rotate_(half|queries)")
_TABLE = re.compile(r"(^|\.)(wpe|pos_embed|position(al)?_embeddings?|embed_positions)(\.weight)?$")
_RECIPES = "docs/recipes.md has the call for each kind of model"
BY_HAND = "To rotate in your own code, call fastpe.apply_rotary: see docs/rotary.md"


def for_unrotated(named: dict[str, nn.Module]) -> str:
    """Returns the reason and the remedy for a model in which the survey found no rotation."""
    for cls in dict.fromkeys(map(type, named.values())):
        if method := next(filter(_ROTATES.search, methods(cls)), None):
            return (
                f"it rotates in the method {cls.__name__}.{method}, and patch can replace only "
                f"functions. {BY_HAND}"
            )
    reason = "it has no rotary module, and none of its layers uses an apply function to rotate"
    tables = [
        f"{name}.{inner}".lstrip(".")
        for name, module in named.items()
        for inner, _ in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        )
    ]
    if (table := next(filter(_TABLE.search, reversed(tables)), None)) is None:
        return f"{reason}. For other positional encodings, {_RECIPES}"
    advice = (
        f"{reason}. It keeps a table of positions in {table}: fastpe.add_positional(x, table) adds "
        "such a table, and fastpe.embed(ids, weight, table) also looks up the tokens"
    )
    if any(type(each).__name__ == "WhisperEncoder" for each in named.values()):
        advice += '. Whisper\'s encoder needs no table: fastpe.add_positional(x, "whisper")'
    return f"{advice}; {_RECIPES}"
