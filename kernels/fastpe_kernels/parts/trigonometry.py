"""The cosine of a phase that is measured in turns.

cos(2 pi t) = sin(2 pi (1/4 - |t|)) for |t| <= 1/2, so one absolute value folds the whole turn onto
the range of one odd polynomial, with no quadrant to select and no sign to restore.
"""

from __future__ import annotations

from ..dsl.machine import Machine
from ..dsl.values import Value, fma

# sin(2 pi r) / r in powers of r**2, for |r| <= 1/4. The float32 terms were fitted one at a time to
# make up for each other's rounding: the error is 1.3e-7, and r = 1/4 gives exactly 1.
_SINE = {
    "float32": (
        6.283185005187988,
        -41.34164047241211,
        81.60052490234375,
        -76.54312133789062,
        39.503334045410156,
    ),
    "float64": (
        6.283185307179586,
        -41.341702240399755,
        81.60524927607362,
        -76.70585975282492,
        42.058693925428685,
        -15.0946416761179,
        3.8199280942271643,
        -0.7177337921413454,
        0.10089695501646812,
    ),
}


def _sine(turns: Value) -> Value:
    square = turns * turns
    *lower, second, top = _SINE[turns.dtype]
    total = fma(square, top, second)
    for term in reversed(lower):
        total = fma(square, total, term)
    return turns * total


def leading_bits(phase: Value, dtype: str) -> Value:
    """As much of a 64-bit fixed-point phase as arithmetic in `dtype` can use."""
    return phase if dtype == "float64" else (phase >> 32).to("int32")


def quarter_turn(phase: Value) -> int:
    return 1 << (phase.width - 2)


def fixed_cosine(phase: Value) -> Value:
    """For a phase whose integer type wraps at one turn. int32 gives float32, int64 float64."""
    folded = quarter_turn(phase) - abs(phase)
    return _sine(folded.to(f"float{phase.width}") * 2.0**-phase.width)


def real_cosine(machine: Machine, turns: Value, dtype: str) -> Value:
    """For a float64 phase of any size. Not finite gives NaN."""
    return _sine((0.25 - abs(turns - machine.nearest_integer(turns))).to(dtype))
