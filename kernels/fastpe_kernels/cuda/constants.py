"""Small host arrays kept on a device: frequencies, and host-side arguments beside device data.

Their memory is reused and never freed, because freeing waits for the whole device, which is an
error while any stream is being captured. It can be reused once each stream that read it has been
waited for, and a stream is touched only in a call that runs on it, when it surely still exists.

    constant = resident(device, content)  # This uploads only if the content is new.
    address = constant.use(stream)        # This notes that the stream may be reading it.
    release_unused(device, stream)        # This recycles the memory of dropped constants.
"""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from .. import memo
from . import driver

#: Streams are waited for only once this many bytes are unused.
RELEASE_BYTES = 64 << 20
#: Each unused block counts as at least this large, so that at most a few thousand gather.
_LEAST_BYTES = 16 << 10


class _Place(NamedTuple):
    """What two blocks must have in common for one to be reused as the other."""

    device: int
    incarnation: int
    size: int  # This is a power of two.


class _Block(NamedTuple):
    place: _Place
    address: int
    #: The streams that may still be reading it.
    readers: set[Hashable]


_resident = memo.cache()
_captured: set[Constant] = set()
_unused: collections.deque[_Block] = collections.deque()
_unused_bytes = 0
#: Unused blocks that a stream may still be reading. Each is filed under one such stream.
_waiting: dict[Hashable, list[_Block]] = {}
#: The addresses of the unused blocks that no stream is reading, which are ready for reuse.
_spare: dict[_Place, list[int]] = {}
_lock = threading.Lock()


def _reader(device: int, stream: int) -> Hashable:
    """Returns a key for a stream. The per-thread handle means another stream in each thread."""
    return device, stream, stream == driver.PER_THREAD_STREAM and threading.get_ident()


def _retire(block: _Block) -> None:
    global _unused_bytes
    _unused.append(block)
    _unused_bytes += max(block.place.size, _LEAST_BYTES)


def _shelve(block: _Block) -> None:
    """Files an unused block under its next reader, or as spare if it has none left."""
    if block.readers:
        _waiting.setdefault(next(iter(block.readers)), []).append(block)
    else:
        _spare.setdefault(block.place, []).append(block.address)


class Constant:
    """A copy of a host array on a device. Its memory is recycled after the object is dropped."""

    def __init__(self, device: int, content: np.ndarray) -> None:
        size = 1 << max(content.nbytes - 1, 511).bit_length()
        place = _Place(device, driver.incarnation(device), size)
        with _lock:
            spare = _spare.get(place)
            self.address = spare.pop() if spare else driver.allocate(device, size)
        self._block, self._pinned = _Block(place, self.address, set()), False
        #: The streams that `use` has nothing more to do for.
        self.settled: set[int] = set()
        weakref.finalize(self, _retire, self._block)
        driver.upload(device, self.address, content)

    def use(self, stream: int) -> int:
        """Notes that a launch on this stream will read the constant, and returns its address.

        A CUDA graph may replay at any time, so a constant that one captures is kept for ever.
        """
        if not self._pinned:
            self._block.readers.add(_reader(self._block.place.device, stream))
            if driver.capturing(stream):
                self._pinned = True
                _captured.add(self)
        if stream <= driver.LEGACY_STREAM:  # The legacy stream can never be captured.
            self.settled.add(stream)
        return self.address


def resident(device: int, content: bytes) -> Constant:
    """Returns a constant with this content, uploading it only if the device does not have it.

    A repeated call therefore uploads nothing, and can be captured in a CUDA graph.
    """
    found: Constant | None = _resident.get((device, content))
    if found is None:
        found = Constant(device, np.frombuffer(content, np.uint8))
        memo.remember(_resident, (device, content), found, len(content))
    return found


def release_unused(device: int, stream: int) -> None:
    """Recycles unused blocks once there are enough, waiting for this stream if it read any."""
    global _unused_bytes
    if _unused_bytes > RELEASE_BYTES:
        with _lock:
            _unused_bytes = 0
            while _unused:
                _shelve(_unused.popleft())
    if _waiting and (reader := _reader(device, stream)) in _waiting:
        if not driver.capturing(stream):
            with _lock:
                blocks = _waiting.pop(reader, [])
            driver.wait(device, stream)
            with _lock:
                for block in blocks:
                    block.readers.discard(reader)
                    _shelve(block)
