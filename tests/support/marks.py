"""Marks that leave the costliest corners of a test's matrix to `make test-all`."""

import pytest

#: One call of each operation, from `cases`. They run in every corner under `make test` too.
CORE = ("add", "add-table", "concat", "embed", "encode", "fourier")
CORE += ("rotate", "rotate-pairs", "rotate-both")


def thorough_when(condition):
    """Marks those runs of a test `thorough` for whose parameters, a dict, the condition holds."""
    return pytest.mark.thorough_when.with_args(condition)


def _is_beyond_the_core(given):
    # The portable backend compiles nothing, so its corners are cheap.
    return given["name"] not in CORE and given.get("place") != "portable"


thorough_beyond_the_core = thorough_when(_is_beyond_the_core)
thorough_in_rare_dtypes = thorough_when(
    lambda given: given["dtype"] != "float32" and _is_beyond_the_core(given)
)
thorough_at_rare_widths = thorough_when(
    lambda given: given["width"] % 2 and _is_beyond_the_core(given)
)
#: At odd widths, `make test` then runs one wide dtype and one narrow one: float32 and bfloat16.
thorough_at_odd_widths_in_float16_and_float64 = thorough_when(
    lambda given: given["dtype"] in ("float16", "float64") and given["width"] % 2
)
