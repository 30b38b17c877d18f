"""The disk cache of compiled code, and what a first call compiles."""

import logging
import os
import stat
import sys

import pytest

from fastpe_kernels import store

from .support.marks import thorough_for
from .support.processes import run_python


def test_a_tilde_in_the_cache_folder(monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("FASTPE_CACHE_DIR", "~/fc")
    assert store.directory() == tmp_path / "fc"


def test_the_disk_cache_spares_numba_and_is_never_fatal(tmp_path):
    script = """
        import sys, numpy, fastpe
        assert not {"numba", "llvmlite", "torch", "cupy"} & set(sys.modules)
        print(fastpe.add_positional(numpy.zeros((1, 2), "f4"))[0, 1], "numba" in sys.modules)
    """
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1) == "1.0 True"
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path) == "1.0 False"
    first, second = tmp_path.glob("cpu-*")
    first.write_bytes(second.read_bytes())  # another kernel's code under this one's name
    second.write_bytes(second.read_bytes()[:99])
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path) == "1.0 True"
    assert run_python(script, FASTPE_CACHE_DIR=first / "not-a-folder") == "1.0 True"


@pytest.mark.parametrize(
    ("library", "backend"), [("numpy", "portable"), ("numpy", "reference"), ("jax.numpy", None)]
)
@thorough_for("jax.numpy")
def test_a_call_without_a_kernel_compiles_nothing(tmp_path, library, backend):
    pytest.importorskip(library)
    script = f"""
        import sys, fastpe, {library} as xp
        x, at = xp.zeros((2, 3, 4), "float32"), xp.arange(3)
        fastpe.add_positional(x, x[0], positions=at, backend={backend!r})
        fastpe.embed(at, x[0], backend={backend!r})
        print(fastpe.add_positional(x, backend={backend!r})[0, 0, 1], "llvmlite" in sys.modules)
    """
    assert run_python(script, FASTPE_CACHE_DIR=tmp_path) == "1.0 False"


@pytest.mark.skipif(sys.platform == "win32", reason="reads POSIX modes")
@pytest.mark.parametrize(("umask", "folder", "file"), [(0, 0o755, 0o644), (0o27, 0o750, 0o640)])
def test_others_may_read_the_cache_but_never_write_it(monkeypatch, tmp_path, umask, folder, file):
    monkeypatch.setenv("FASTPE_CACHE_DIR", str(tmp_path / "a" / "b"))
    before = os.umask(umask)
    try:
        store.write("cpu", "key", b"code")
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in sorted(tmp_path.rglob("*"))]
    assert modes == [folder, folder, file]


def test_an_unusable_folder_gives_one_warning(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTPE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(store, "_warned", False)
    assert [store.fetch("cpu", key, lambda: b"code") for key in range(3)] == [b"code"] * 3
    (warning,) = caplog.records
    assert warning.levelno == logging.WARNING and "FASTPE_CACHE_DIR" in warning.getMessage()
    assert store.describe().startswith("unusable")


def test_each_compile_is_logged_with_its_reason(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("FASTPE_CACHE_DIR", str(folder := tmp_path / "new"))
    caplog.set_level("INFO", "fastpe")
    assert store.describe() == f"{folder}: writable, 0 files, 0.0 MiB"
    for _ in range(2):
        store.fetch("cpu", "the key", lambda: bytes(1 << 19))
    assert store.describe() == f"{folder}: writable, 1 files, 0.5 MiB"
    (file,) = folder.iterdir()
    file.write_bytes(b"")
    store.fetch("cpu", "the key", bytes)
    assert [each.partition(" s, because ")[2] for each in caplog.messages] == [
        "it is not in the cache: the key",
        f"{file} is damaged: the key",
    ]
