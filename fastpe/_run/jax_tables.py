"""Puts a small encoding into a JAX program as a constant, if its positions are known.

XLA would otherwise compute the encoding again for each batch row and each head. A token gets the
same bits from the constant as from the formula, so decoding still equals a whole sequence.
"""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from .._portable import phases
from .._portable.encoding import Tokens, integer_phases
from .._portable.space import Space

#: A table with more entries than this stays a formula, so that programs stay small.
MOST_ENTRIES = 1 << 21

_ON_HOST = Space(np, np.asarray, functools.partial(np.arange, dtype="int32"))


def _cosine(phase: jax.Array) -> jax.Array:
    # The bound changes no value. It keeps XLA from fusing the formula's last product with a sum
    # that follows it, which would round differently from the constant.
    cosine = phases.cosine(phase)
    return jnp.where(cosine < 2, cosine, 2)


@functools.lru_cache(maxsize=4)
def _table(data: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the cosines of these phases. Layers get one array, which a program stores once."""
    # This is compiled, as the formula is, because operations run one by one round differently.
    with jax.core.eval_context():
        return np.asarray(jax.jit(_cosine)(np.frombuffer(data, dtype).reshape(shape)))


def of_integers(tokens: Tokens) -> jax.Array:
    arrays, problem = tokens.request.arrays, tokens.problem
    given = {name: getattr(arrays, name) for name in ("positions", "offsets")}
    given = {name: each for name, each in given.items() if each is not None}
    shapes = [tokens.given(name).shape[: len(problem.tokens)] for name in given]
    shapes += [] if "positions" in given else [tokens.shape(problem.counted)]
    is_known = not any(isinstance(each, jax.core.Tracer) for each in given.values())
    # Under `jax.export`, a size may be symbolic.
    is_known &= all(isinstance(n, int) for shape in shapes for n in shape)
    if not is_known or math.prod(np.broadcast_shapes(*shapes)) * problem.encoded > MOST_ENTRIES:
        return _cosine(integer_phases(tokens))
    found = integer_phases(
        Tokens(_ON_HOST, problem, tokens.request.having(**jax.device_get(given)))
    )
    return jnp.asarray(_table(found.tobytes(), found.dtype, found.shape))
