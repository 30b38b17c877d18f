"""Small host arrays kept on a device: frequencies, and host-side arguments beside device data."""

from __future__ import annotations

import contextlib
import weakref

import numpy as np

from .. import memo
from . import driver

#: Freeing waits for the device, so unused constants are freed only once this much has gathered.
RELEASE_BYTES = 64 << 20
_LEAST_BYTES = 16 << 10  # counted for each, so that a release frees a few thousand at most

_resident = memo.cache()
_captured: set[Constant] = set()
_unused: list[tuple[int, int]] = []
_unused_bytes = 0


def _retire(device: int, address: int, size: int) -> None:
    global _unused_bytes
    _unused.append((device, address))
    _unused_bytes += max(size, _LEAST_BYTES)


class Constant:
    def __init__(self, device: int, content: np.ndarray) -> None:
        self.address = driver.allocate(device, content.nbytes)
        self.pinned = False
        weakref.finalize(self, _retire, device, self.address, content.nbytes)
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
    global _unused_bytes
    if _unused_bytes > RELEASE_BYTES and not driver.capturing(stream):
        _unused_bytes = 0
        with contextlib.suppress(IndexError):  # until it is empty, whichever thread empties it
            while True:
                driver.free(*_unused.pop())
