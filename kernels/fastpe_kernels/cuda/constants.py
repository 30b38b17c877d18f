"""Small host arrays kept on a device: frequencies, and host-side arguments beside device data."""

from __future__ import annotations

import weakref

import numpy as np

from .. import memo
from . import driver

#: Freeing waits for the device, so unused constants are freed only once this much has gathered.
RELEASE_BYTES = 64 << 20
_GRANULE = 512

_resident = memo.cache()
_captured: set[Constant] = set()
_unused: list[tuple[int, int, int]] = []


class Constant:
    def __init__(self, device: int, content: np.ndarray) -> None:
        self.address = driver.allocate(device, content.nbytes)
        self.pinned = False
        cost = max(content.nbytes, _GRANULE)
        weakref.finalize(self, _unused.append, (device, self.address, cost))
        driver.upload(device, self.address, content)

    def use(self, stream: int) -> int:
        """The address, for a launch. A graph may replay at any time, so it pins what it uses."""
        if not self.pinned and driver.capturing(stream):
            self.pinned = True
            _captured.add(self)
        return self.address


def resident(device: int, content: bytes) -> Constant:
    """Found by content, so that a repeated call uploads nothing and can be captured."""
    found: Constant | None = _resident.get((device, content))
    if found is None:
        found = Constant(device, np.frombuffer(content, np.uint8))
        memo.remember(_resident, (device, content), found, len(content))
    return found


def release_unused(stream: int) -> None:
    if (
        _unused
        and sum(cost for *_, cost in _unused) > RELEASE_BYTES
        and not driver.capturing(stream)
    ):
        while _unused:
            driver.free(*_unused.pop()[:2])
