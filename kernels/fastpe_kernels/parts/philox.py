"""The random numbers of dropout, which depend only on a seed and on an element's index.

They come from Philox4x32-10, which scrambles a counter of four 32-bit words under a 64-bit key.
The 128 bits of counter n are the 16-bit *draws* of elements 8n to 8n + 7, lowest bits first. With a
key of 0, for example, counter 0 gives 0x6627E8D5 as its first word, so element 0 draws 0xE8D5 and
element 1 draws 0x6627.
"""

from __future__ import annotations

from ..coefficients import PHILOX_INCREMENTS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS
from ..dsl.values import Value, vector, where


def words(key: Value, counter: Value) -> list[Value]:
    """Returns the four words of an int64 counter, or of each counter in a vector.

    A scalar's words are int32. A vector's words are the low halves of int64 lanes, whose high
    halves mean nothing. A CPU's widening multiplication takes them there, with no shuffle.
    """
    dtype = "int32" if counter.lanes == 1 else "int64"
    keys = [key.to("int32"), (key >> 32).to("int32")]
    state = [each.to(dtype) for each in (counter, counter >> 32, counter * 0, counter * 0)]
    for _ in range(PHILOX_ROUNDS):
        first, second = (
            (word.to("int64", signed=False) & 0xFFFFFFFF) * multiplier
            for word, multiplier in zip(state[::2], PHILOX_MULTIPLIERS, strict=True)
        )
        low, high = (each.to(dtype, signed=False) for each in keys)
        state = [
            (second >> 32).to(dtype) ^ (state[1] ^ low),
            second.to(dtype),
            (first >> 32).to(dtype) ^ (state[3] ^ high),
            first.to(dtype),
        ]
        keys = [each + step for each, step in zip(keys, PHILOX_INCREMENTS, strict=True)]
    return state


def draws(key: Value, element: Value, count: int = 1) -> Value:
    """Returns the int16 draws of `count` consecutive elements, from a multiple of `count` on.

    `count` is 1, 2, 4 or 8. If it is 1, `element` may be a vector of unrelated indices.
    """
    found = words(key, element >> 3)
    while len(found) > max(count // 2, 1):
        half, is_low = len(found) // 2, (element & len(found)).equals(0)
        found = [where(is_low, *each) for each in zip(found[:half], found[half:], strict=True)]
    if count > 1:
        return vector(found).view("int16")
    return (found[0] >> (element.to(found[0].dtype) & 1) * 16).to("int16")
