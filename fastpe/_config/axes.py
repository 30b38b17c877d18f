"""The schemes by which models divide their channel pairs among coordinates.

Each scheme takes the fields of a one-axis `Rotary` and the config's `mrope_section`, and returns
the fields to change.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from .._plan.frequencies import radians
from .families import Json

Sections = Sequence[int]


def _check(sections: Sections, pairs: int) -> None:
    if sum(sections) != pairs:
        raise ValueError(f"mrope_section is {sections}, but must add up to the {pairs} pairs")


def _sectioned(plain: Json, sections: Sections) -> Json:
    _check(sections, plain["dim"] // 2)
    return {"axes": [k % 3 for k, size in enumerate(sections) for _ in range(size)]}


def _interleaved(plain: Json, sections: Sections) -> Json:
    """Height and width take every third pair until they have their share, and time the rest."""
    return {"axes": [k % 3 * (k // 3 < sections[k % 3]) for k in range(plain["dim"] // 2)]}


def _time_last(plain: Json, sections: Sections) -> Json:
    _check(sections, plain["dim"] // 2)
    return {"axes": [1, 2] * sections[0] + [0] * sections[2]}


def _alternating(plain: Json, _: Sections) -> Json:
    return {"axes": [k % 2 for k in range(plain["dim"] // 2)]}


def _axial(order: Sequence[int], plain: Json, _: Sections, *, factor: float = 1) -> Json:
    """Gives each axis a run of pairs, whose frequencies are those of a rotation of that width."""
    width = plain["dim"] // len(order) // 2 * 2
    rates = [factor * each for each in radians(plain["base"], None, width)]
    axes = [axis for axis in order for _ in rates]
    return {"dim": 2 * len(axes), "frequencies": rates * len(order), "axes": axes}


def _axial_blocks(plain: Json, sections: Sections) -> Json:
    found = _axial((0, 1), plain, sections)
    return {**found, "blocks": [found["dim"] // 2] * 2}


def _axial_alternating(plain: Json, _: Sections) -> Json:
    rates = radians(plain["base"], None, plain["dim"] // 2)
    return {"frequencies": [each for each in rates for _ in "wh"], "axes": [1, 0] * len(rates)}


def _axial_odd_and_even(plain: Json, _: Sections) -> Json:
    rates = radians(plain["base"], None, plain["dim"])
    axes = [0] * len(rates[::2]) + [1] * len(rates[1::2])
    return {"frequencies": rates[::2] + rates[1::2], "axes": axes}


SCHEMES: dict[str, Callable[[Json, Sections], Json]] = {
    "sectioned": _sectioned,
    "interleaved": _interleaved,
    "time last": _time_last,
    "alternating": _alternating,
    "axial": functools.partial(_axial, (0, 1)),
    "axial, width first": functools.partial(_axial, (1, 0)),
    "axial in three": functools.partial(_axial, (0, 1, 2)),
    "axial in turns": functools.partial(_axial, (0, 1), factor=math.tau),
    "axial in blocks": _axial_blocks,
    "axial, alternating": _axial_alternating,
    "axial, odd and even": _axial_odd_and_even,
}
