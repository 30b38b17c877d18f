"""How alike one word looks at different positions."""

from __future__ import annotations

import numpy as np

from .._call import values
from .._call.names import Array
from ..additive import Encoding, encode
from ._inputs import on_host


def directions(
    embedding: Array, positions: int | Array, encoding: Encoding, combine: str
) -> np.ndarray:
    """Returns the word's vector at each position, scaled to length 1."""
    combine = values.choice("combine", combine, ("add", "concat"))
    word = on_host("embedding", embedding).astype(np.float64)
    if word.ndim != 1 or word.size == 0:
        raise ValueError(
            f"embedding has shape {word.shape}, but must be one word's vector, of shape (D,)"
        )
    if not values.is_integer(positions):
        positions = on_host("positions", positions)
        if positions.ndim != 1:
            raise ValueError(
                f"positions has shape {positions.shape}, but must be an int or a 1-D array"
            )
    if hasattr(encoding, "shape") and hasattr(encoding, "dtype"):  # a learned table
        encoding = on_host("encoding", encoding).astype(np.float64)
    code = encode(positions, word.size, encoding, dtype="float64")
    if combine == "add":
        vectors = word + code
    else:
        vectors = np.concatenate([np.broadcast_to(word, code.shape), code], axis=-1)
    with np.errstate(invalid="ignore"):
        return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def position_similarity(
    embedding: Array, positions: int | Array, encoding: Encoding = None, *, combine: str = "add"
) -> np.ndarray:
    """The `(S, S)` matrix of cosines between one word's vector at each pair of positions.

    Args:
        embedding: the word's vector, `(D,)`. Zeros give the similarity of the encoding alone.
        positions: an int n, meaning `arange(n)`, or `(S,)` integer or real positions.
        encoding: None, a preset's name, a `Sinusoidal` or a learned table.
        combine: "add" for `embedding + PE`; "concat" to append an encoding of width D.

    A vector of length zero has no direction: its row and column are NaN.

    >>> fastpe.analysis.position_similarity([1.0, 0.0], 2, combine="concat").round(3)
    array([[1.  , 0.77],
           [0.77, 1.  ]])
    """
    unit = directions(embedding, positions, encoding, combine)
    return np.asarray(np.clip(unit @ unit.T, -1.0, 1.0))
