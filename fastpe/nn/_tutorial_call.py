"""The error for a `PositionalEncoding` that is built with the tutorial module's arguments."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._call import values

_Init = TypeVar("_Init", bound=Callable[..., None])
#: Hand-written modules take their width and their greatest length under these names.
_SIZES = {"d_model", "dim", "embed_dim", "emb_size", "d_hid"}
_SIZES |= {"max_len", "maxlen", "max_length", "max_seq_len", "n_position"}


def explained(init: _Init) -> _Init:
    """Make `init` say what to write in place of such a call. Its signature stays as it is."""

    @functools.wraps(init)
    def checked(self: object, *args: Any, **named: Any) -> None:
        has_width = bool(args) and values.is_integer(args[0])
        if not (has_width or len(args) > 1 or _SIZES & named.keys()):
            return init(self, *args, **named)
        given = [*map(repr, args), *(f"{name}={value!r}" for name, value in named.items())]
        rates = [each for each in args[1:] if isinstance(each, float) and 0 <= each <= 1]
        kept = ({"dropout": rates[0]} if rates else {}) | named
        wanted = [] if has_width else [*map(repr, args[:1])]
        wanted += [f"{name}={value!r}" for name, value in kept.items() if name not in _SIZES]
        raise TypeError(
            f"PositionalEncoding({', '.join(given)}): this module takes no width and no maximum "
            "length. Its encoding must be None, a preset's name, a Sinusoidal or a Grid, and the "
            f"other arguments are keywords. Write PositionalEncoding({', '.join(wanted)}), and "
            "pass batch_first=False if x is (S, B, D)"
        )

    return cast(_Init, checked)
