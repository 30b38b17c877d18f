"""Marks that leave the costliest corners of a test's matrix to `make test-all`."""

import pytest

#: One call of each operation, from `cases`. They run in every corner under `make test` too.
CORE = ("add", "add-table", "concat", "embed", "encode", "rotate", "rotate-pairs", "fourier")


def thorough_when(condition):
    """Marks those runs of a test `thorough` for whose parameters, a dict, the condition holds."""
    return pytest.mark.thorough_when.with_args(condition)


def _is_rare(given):
    unusual = given.get("dtype", "float32") != "float32" or given.get("layout") == "off-by-a-byte"
    # The portable backend compiles nothing, so its corners are cheap.
    return unusual and given["name"] not in CORE and given.get("place") != "portable"


thorough_beyond_the_core = thorough_when(lambda given: given["name"] not in (*CORE, "rotate-both"))
thorough_in_rare_dtypes_and_layouts = thorough_when(_is_rare)
