"""The disk cache of compiled code. Nothing that goes wrong with it is fatal."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable
from pathlib import Path

#: Held while compiling or loading code. A child forked in the middle of either would inherit
#: LLVM's locks with no thread to release them, so a fork waits for it. It must wait before
#: `logging` takes the lock that the compiler needs too, so its hook is registered after that one.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )

_DIGEST_BYTES = 32
#: The sources that each kind of code is compiled from.
_FOLDERS = {
    "cpu": ("dsl", "parts", "cpu"),
    "cuda": ("dsl", "parts", "cuda"),
    "replay": ("dsl", "cpu", "replay"),
}


def directory() -> Path:
    if chosen := os.environ.get("FASTPE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastpe"


@functools.cache
def _source_hash(backend: str) -> bytes:
    root = Path(__file__).parent
    files = [root / "plan.py"]
    for folder in _FOLDERS[backend]:
        files += root.glob(f"{folder}/*.py")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).digest()


def fetch(backend: str, key: object, build: Callable[[], bytes]) -> bytes:
    """The bytes that `build` makes, from disk if these sources have made them for this key."""
    try:
        name = hashlib.sha256(_source_hash(backend) + repr(key).encode()).hexdigest()[:32]
        path = directory() / f"{backend}-{name}.bin"
    except (OSError, RuntimeError):  # no sources to hash, or no home
        return build()

    def digest(content: bytes) -> bytes:
        return hashlib.sha256(name.encode() + content).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if digest(stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    content = build()
    draft = path.with_suffix(f".{os.urandom(6).hex()}.tmp")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(digest(content) + content)
        draft.replace(path)  # atomic, so a racing process reads a whole file or none
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
    return content
