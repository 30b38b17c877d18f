"""The processor that the kernels are compiled for.

Code is compiled for one of a few instruction-set *levels*, and not for the exact model. So a cache
that was filled on an AMD Zen 3 also serves an Intel Haswell, since both have the level x86-64-v3.
"""

from __future__ import annotations

import functools
import itertools
import os
from typing import NamedTuple

import llvmlite.binding as llvm


class Processor(NamedTuple):
    """LLVM's name for a processor, and its features, as in "+avx2,+fma"."""

    name: str
    features: str


#: Each level of x86-64, with the features that it adds to the one before.
_X86_LEVELS = (
    ("x86-64", "+sse2"),
    ("x86-64-v2", ",+cx16,+popcnt,+sahf,+sse3,+ssse3,+sse4.1,+sse4.2"),
    ("x86-64-v3", ",+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"),
    ("x86-64-v4", ",+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"),
    ("x86-64-v4", ",+avx512bf16"),
)
#: If this is set, code is compiled for it and not for this machine, and so must not be run here.
foreign: Processor | None = None


def is_x86() -> bool:
    return str(llvm.get_process_triple()).startswith("x86")


def is_arm() -> bool:
    return str(llvm.get_process_triple()).startswith(("aarch64", "arm64"))


@functools.cache
def host() -> Processor:
    """Return this machine's processor.

    As in Numba, `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override what is detected.
    """
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        try:
            generic = os.environ.get("NUMBA_CPU_NAME") == "generic"
            features = "" if generic else llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot detect the features on this platform.
            features = ""
    return Processor(name, features)


def levels() -> list[Processor]:
    """Return the levels of this machine's architecture, from the lowest."""
    if not is_x86():
        return [Processor("generic", "+neon") if is_arm() else host()]
    names, added = zip(*_X86_LEVELS, strict=True)
    return list(map(Processor, names, itertools.accumulate(added)))


@functools.cache
def _level_of(found: Processor) -> Processor:
    (lowest, *higher), present = levels(), set(found.features.split(","))
    return [lowest, *(each for each in higher if present >= set(each.features.split(",")))][-1]


def processor() -> Processor:
    """Return the level that code is compiled for, which is the highest that this machine has."""
    return foreign or _level_of(host())


def has(feature: str) -> bool:
    return f"+{feature}" in processor().features.split(",")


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
    return is_arm() or has("f16c")


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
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
