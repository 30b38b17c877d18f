"""The disk cache of compiled code, which spares each new process the time of compiling.

    cubin = fetch("cuda", key, compile_it)  # This compiles only if no earlier process has.

A file's name is a hash of the key and of the kernels' sources, so an edit never finds stale code.
Its content starts with a checksum. Nothing that goes wrong with the cache is fatal: if a file is
damaged, or cannot be read or written, the code is compiled again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = 32
#: The sources that each kind of code is compiled from.
_FOLDERS = {
    "cpu": ("dsl", "parts", "cpu", "replay"),
    "cuda": ("dsl", "parts", "cuda"),
    "replay": ("dsl", "cpu", "replay"),
}


def directory() -> Path:
    if chosen := os.environ.get("FASTPE_CACHE_DIR"):
        return Path(chosen).expanduser()  # No shell expands "~" in a Dockerfile or a .env file.
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fastpe"


@functools.cache
def _source_hash(backend: str) -> bytes:
    root = Path(__file__).parent
    files = [root / "plan.py", root / "polynomials.py"]
    for folder in _FOLDERS[backend]:
        files += root.glob(f"{folder}/*.py")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).digest()


def fetch(backend: str, key: object, build: Callable[[], bytes]) -> bytes:
    """Returns what `build` makes, from disk if these sources have already made it for this key."""
    try:
        name = hashlib.sha256(_source_hash(backend) + repr(key).encode()).hexdigest()[:32]
        path = directory() / f"{backend}-{name}.bin"
    except (OSError, RuntimeError):  # There are no sources to hash, or no home directory.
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
        draft.replace(path)  # This is atomic, so a racing process reads a whole file or none.
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
    return content
