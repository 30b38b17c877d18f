"""Seeing whether a patched model's rotations go to fastpe's kernel, and give the same results."""

import contextlib
from unittest import mock

from torch.testing import assert_close

from fastpe.hf import _tables
from fastpe.hf._wrapping import _Wrapper


@contextlib.contextmanager
def own_rotations():
    """Yields a list that gets the name of each apply function that runs its own code.

    At the end, at least one call must have gone to the kernel.
    """
    own, fused, attempt = [], [], _Wrapper._fused

    def noted(self, args):
        found = attempt(self, args)
        (own if found is None else fused).append(self.own.__name__)
        return found

    with mock.patch.object(_Wrapper, "_fused", noted):
        yield own
    assert fused, f"nothing was fused: {own}"


def own_tables():
    """Returns a context whose mock is called whenever a patched rotary module runs its own code."""
    return mock.patch.object(_tables, "checked", wraps=_tables.checked)


def assert_same(got, expected, share=1e-4):
    """Compares two lists of tensors, each within that share of its largest expected value."""
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(ours, theirs, rtol=0, atol=share * float(theirs.abs().max()) + 1e-7)
