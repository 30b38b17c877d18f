"""The processor that the kernels are compiled for."""

from __future__ import annotations

import functools
import os

import llvmlite.binding as llvm


@functools.cache
def processor() -> tuple[str, str]:
    """Return LLVM's name and feature string for the processor.

    As in Numba, `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override them.
    """
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        try:
            features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot detect the features on this platform.
            features = ""
    return name, features


def is_x86() -> bool:
    return str(llvm.get_process_triple()).startswith("x86")


def is_zen5() -> bool:
    return processor()[0] == "znver5"


def has(feature: str) -> bool:
    return f"+{feature}" in processor()[1].split(",")


def vector_bytes() -> int:
    """Return the width of the kernels' vectors in bytes.

    It is at least 32. Where registers are narrower, LLVM splits each vector, which in effect
    unrolls the loop.
    """
    return 64 if has("avx512f") else 32


def converts_float16() -> bool:
    """Return whether the processor has instructions that convert to and from float16.

    Without them, LLVM would call conversion routines that the process may not have.
    """
    arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    return arm or has("f16c")


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    name, features = processor()
    return target.create_target_machine(
        cpu=name,
        features=features,
        opt=3,
        reloc="static" if is_x86() else "default",
        codemodel="jitdefault",
        jit=True,
    )
