"""The random numbers of dropout, which depend only on a seed and on an element's index.

They come from Philox4x32-10, which scrambles a counter of four 32-bit words under a 64-bit key.
The 128 bits of counter n are the 16-bit *draws* of elements 8n to 8n + 7, lowest bits first. With a
key of 0, for example, counter 0 gives 0x6627E8D5 as its first word, so element 0 draws 0xE8D5 and
element 1 draws 0x6627.
"""

from __future__ import annotations

from ..coefficients import PHILOX_INCREMENTS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS
from ..dsl.values import Value, constant, vector, where


def _swapped(word: Value) -> Value:
    """Swaps the middle two of each four lanes, and leaves a scalar as it is."""
    return word.pick([lane & -4 | (0, 2, 1, 3)[lane & 3] for lane in range(word.lanes)])


def _product(word: Value, multiplier: int) -> tuple[Value, Value]:
    """Returns the high half of a 64-bit product, `_swapped`, and its low half.

    A CPU's widening multiplication takes every other lane. One shuffle gathers the high halves of
    the even and the odd lanes in that order, where their own order would take two.
    """
    if word.lanes == 1:
        whole = word.to("int64", signed=False) * multiplier
        return (whole >> 32).to("int32"), whole.to("int32")
    pairs, lanes = word.view("int64"), word.lanes
    even, odd = (((each & 0xFFFFFFFF) * multiplier).view("int32") for each in (pairs, pairs >> 32))
    picks = [first + k for first in range(0, lanes, 4) for k in (1, 3, lanes + 1, lanes + 3)]
    return even.pick(picks, odd), word * multiplier


def words(key: Value, low: Value, high: Value) -> list[Value]:
    """Returns the four int32 words of a counter, or of each in a vector, given its int32 halves.

    Between rounds, the lanes of words 1 and 3 are `_swapped` against those of words 0 and 2. Each
    round swaps them all, and the number of rounds is even.
    """
    keys, zero = [key.to("int32"), (key >> 32).to("int32")], constant(0, "int32")
    state = [low, _swapped(high), zero, zero]
    for _ in range(PHILOX_ROUNDS):
        first, second = map(_product, state[::2], PHILOX_MULTIPLIERS)
        state = [
            second[0] ^ (state[1] ^ keys[0]),
            second[1],
            first[0] ^ (state[3] ^ keys[1]),
            first[1],
        ]
        keys = [each + step for each, step in zip(keys, PHILOX_INCREMENTS, strict=True)]
    return [state[0], _swapped(state[1]), state[2], _swapped(state[3])]


def draws(key: Value, element: Value, count: int = 1) -> Value:
    """Returns the int16 draws of `count` consecutive elements, from a multiple of `count` on.

    `count` is 1, 2, 4 or 8. If it is 1, `element` may be a vector of unrelated indices.
    """
    counter = element >> 3
    found = words(key, counter.to("int32"), (counter >> 32).to("int32"))
    while len(found) > max(count // 2, 1):
        half, is_low = len(found) // 2, (element & len(found)).equals(0)
        found = [where(is_low, *each) for each in zip(found[:half], found[half:], strict=True)]
    if count > 1:
        return vector(found).view("int16")
    return (found[0] >> (element.to("int32") & 1) * 16).to("int16")


def is_kept(draws: Value, drop_below: Value) -> Value:
    """Returns whether dropout keeps the element of each draw. `drop_below` is at least 1."""
    return (drop_below - 1).to("int16").below(draws)
