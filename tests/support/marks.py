"""Marks that leave the costliest corners of a test's matrix to `make test-all`."""

import pytest

#: One call of each operation, from `cases`. They run in every corner under `make test` too.
CORE = ("add", "add-table", "concat", "embed", "encode", "fourier")
CORE += ("rotate", "rotate-pairs", "rotate-both", "hash", "harmonics")
#: Training takes these calls, and on a GPU it does so in bfloat16.
TRAINED = ("add-dropout", "embed-dropout", "rotate-norm", "rotate-norm-across")


def thorough_when(condition):
    """Marks those runs of a test `thorough` for whose parameters, a dict, the condition holds."""
    return pytest.mark.thorough_when.with_args(condition)


def _has_one_of(choices, given):
    """A choice is the value of a parameter, or a list of values that must come together."""

    def has(value):
        return any(type(each) is type(value) and each == value for each in given.values())

    return any(all(map(has, c)) if isinstance(c, list) else has(c) for c in choices)


def thorough_for(*choices):
    """Marks those runs of a test `thorough` that have one of the choices."""
    return thorough_when(lambda given: _has_one_of(choices, given))


def thorough_unless(*choices):
    """Marks those runs of a test `thorough` that have none of the choices."""
    return thorough_when(lambda given: not _has_one_of(choices, given))


def _is_beyond_the_core(given):
    # The portable backend compiles nothing, so its corners are cheap.
    return given["name"] not in CORE and given.get("place") != "portable"


def _turn(given):
    """Alternates between 0 and 1 along `CORE`, so that two options can take turns."""
    return CORE.index(given["name"]) % 2


def _is_in_a_rare_dtype(given):
    if given["dtype"] == "float32" or given.get("place") == "portable":
        return False
    if given["name"] not in CORE:
        in_training = given["name"] in TRAINED and given["dtype"] == "bfloat16"
        return not (in_training and given.get("place") == "ptx")
    return given["dtype"] == ("float16", "float64")[_turn(given)]


def _is_at_a_rare_width(given):
    if not given["width"] % 2 or given.get("place") == "portable":
        return False
    if given["name"] not in CORE:
        return True
    return "dtype" in given and given["dtype"] != ("float32", "bfloat16")[_turn(given)]


thorough_beyond_the_core = thorough_when(_is_beyond_the_core)
#: `make test` runs each core call in float32, in bfloat16, and in one of float16 and float64.
thorough_in_rare_dtypes = thorough_when(_is_in_a_rare_dtype)
#: It runs each core call at an odd width in one dtype, which is float32 or bfloat16.
thorough_at_rare_widths = thorough_when(_is_at_a_rare_width)
#: At odd widths, `make test` then runs one wide dtype and one narrow one: float32 and bfloat16.
thorough_at_odd_widths_in_float16_and_float64 = thorough_when(
    lambda given: given["dtype"] in ("float16", "float64") and given["width"] % 2
)
