"""The disk cache of compiled code, which spares each new process the time of compiling.

    cubin = fetch("cuda", key, compile_it)  # This compiles only if no earlier process has.

A file's name is a hash of the key and of the kernels' sources, so an edit never finds stale code.
Its content starts with a checksum. Nothing that goes wrong with the cache is fatal: if a file is
damaged, or cannot be read or written, the code is compiled again. Each compile is logged.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = 32
#: The sources that each kind of code is compiled from.
_FOLDERS = {
    "cpu": ("dsl", "parts", "cpu", "replay"),
    "cuda": ("dsl", "parts", "cuda"),
    "replay": ("dsl", "cpu", "replay"),
}
#: `Path.expanduser` raises RuntimeError if there is no home folder.
_UNUSABLE = (OSError, RuntimeError)

_log = logging.getLogger("fastpe.cache")
_warned = False


def directory() -> Path:
    if chosen := os.environ.get("FASTPE_CACHE_DIR"):
        return Path(chosen).expanduser()  # No shell expands "~" in a Dockerfile or a .env file.
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fastpe"


@functools.cache
def _source_hash(backend: str) -> bytes:
    root = Path(__file__).parent
    files = [root / "plan.py", root / "coefficients.py", root / "harmonics.py"]
    for folder in _FOLDERS[backend]:
        files += root.glob(f"{folder}/*.py")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).digest()


def _path(backend: str, key: object) -> Path:
    name = hashlib.sha256(_source_hash(backend) + repr(key).encode()).hexdigest()[:32]
    return directory() / f"{backend}-{name}.bin"


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(backend: str, key: object) -> bytes | str:
    """Returns what is stored for a key, or else the reason why there is nothing."""
    try:
        path = _path(backend, key)
        stored = path.read_bytes()
    except FileNotFoundError:
        return "it is not in the cache"
    except _UNUSABLE as error:
        return f"the cache cannot be read ({error})"
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if _digest(path, content) == digest else f"{path} is damaged"


def read(backend: str, key: object) -> bytes | None:
    found = _read(backend, key)
    return found if isinstance(found, bytes) else None


def _write(path: Path, content: bytes) -> None:
    # The files hold code that gets run, so whatever the umask, only their owner may write them.
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(mode=0o755, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(6).hex()}.tmp")
    try:
        draft.touch(mode=0o644)
        draft.write_bytes(_digest(path, content) + content)
        draft.replace(path)  # This is atomic, so a racing process reads a whole file or none.
    finally:
        draft.unlink(missing_ok=True)


def write(backend: str, key: object, content: bytes) -> None:
    """Stores the content. The first time that this fails in a process, it logs a warning."""
    global _warned
    try:
        _write(_path(backend, key), content)
    except _UNUSABLE as error:
        if not _warned:
            _warned = True
            _log.warning(
                "fastpe cannot keep compiled kernels (%s), so every process will compile them "
                "again. Set FASTPE_CACHE_DIR to a folder that this user can write.",
                error,
            )


def require_writable() -> None:
    """Raises OSError unless the folder takes a file now, and took all that this process wrote."""
    remedy = "set FASTPE_CACHE_DIR to a folder that this user can write"
    try:
        probe = directory() / f"probe-{os.urandom(6).hex()}"
        _write(probe, b"")
        probe.unlink()
    except _UNUSABLE as error:
        raise OSError(f"the kernel cache cannot be written ({error}): {remedy}") from error
    if _warned:
        raise OSError(f"a file could not be written to the kernel cache: {remedy}")


def fetch(backend: str, key: object, build: Callable[[], bytes]) -> bytes:
    """Returns what `build` makes, from disk if these sources have already made it for this key."""
    found = _read(backend, key)
    if isinstance(found, bytes):
        return found
    start = time.perf_counter()
    content = build()
    _log.info("compiled in %.1f s, because %s: %s", time.perf_counter() - start, found, key)
    write(backend, key, content)
    return content


def describe() -> str:
    """Returns the cache's folder, whether this user can use it, and what it holds."""
    try:
        folder = directory()
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        files = [each for each in nearest.iterdir() if each.parent == folder]
        sizes = [each.stat().st_size for each in files if each.suffix == ".bin"]
    except _UNUSABLE as error:
        return f"unusable ({error}): set FASTPE_CACHE_DIR"
    access = "writable" if os.access(nearest, os.W_OK) else "read-only"
    return f"{folder}: {access}, {len(sizes)} files, {sum(sizes) / 2**20:.1f} MiB"
