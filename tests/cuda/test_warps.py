"""The norm's warp shuffles, and that the executor fails a kernel which gets them wrong."""

import re

import numpy as np
import pytest

import fastpe

from ..support.emulator import emulated
from ..support.executor import Fault
from ..support.places import Emulated

pytestmark = pytest.mark.ptx
# With 5 rows of 128 columns, two teams of 8 threads have work, and the rest of their warp has none.
X = np.random.default_rng(0).uniform(-1, 1, (5, 1, 128)).astype("f4")
SHUFFLE = r"(shfl\.sync\.bfly\.b32\s+\S+ \S+) (\S+), (\S+), (\S+);"


def _error(replacement):
    with emulated() as emulator:
        emulator.edit = lambda ptx: re.sub(SHUFFLE, replacement, ptx, count=1)
        got = Emulated(emulator).call(fastpe.apply_rotary, X, norm=fastpe.RMSNorm())
        assert re.search(SHUFFLE, emulator.launches[0].ptx)
    return abs(got - fastpe.reference.apply_rotary(X, norm=fastpe.RMSNorm())).max()


def test_a_wrong_lane_gives_wrong_numbers():
    assert _error(r"\g<0>") < 1e-6
    assert _error(r"\1 2, \3, \4;") > 1e-3


@pytest.mark.parametrize(
    ("replacement", "words"),
    [
        (r"\1 \2, \3, 65535;", "outside its own mask"),
        (r"setp.eq.u32 %p0, %tid.x, 31; @%p0 ret; \g<0>", "a lane that has returned"),
        (r"setp.eq.u32 %p0, %tid.x, 3; @%p0 \g<0> @!%p0 \g<0>", "wait at different instructions"),
    ],
)
def test_a_wrong_mask_or_a_divergent_lane_is_a_fault(replacement, words):
    with pytest.raises(Fault, match=words):
        _error(replacement)
