"""Compiles Numba functions to object code, caches that on disk, and loads it.

Numba's own cache fails in read-only installs, goes stale when another file changes, and needs Numba
imported to be read. A self-contained object file needs only llvmlite, and loads in a fraction of
the time.

For example, `address("cpu.transpose", 4)` returns the address of native code for the function that
`build(4)` returns in `cpu/transpose.py`. It imports Numba only if that code is not on disk.
"""

from __future__ import annotations

import gc
import importlib
import importlib.machinery

import llvmlite
import llvmlite.binding as llvm

from .. import loading, store
from ..errors import BackendError
from .target import processor, target_machine

_SYMBOL = "fastpe_kernel"
#: Compiled code calls CPython's C API, and has the offsets of fields in its objects built in. Those
#: differ between releases, and between the ordinary, debug and free-threaded builds of one release.
_PYTHON_ABI = (*importlib.machinery.EXTENSION_SUFFIXES[:1], object.__basicsize__)


def optimised_module(module_name: str, *choices: object) -> llvm.ModuleRef:
    """Return optimised LLVM code for `build(*choices)` of a module such as "cpu.kernel"."""
    try:
        import numba

        numba.core.config  # noqa: B018
    except ImportError as error:
        raise BackendError(f"the CPU backend needs Numba ({error}): pip install numba") from error
    except AttributeError as error:
        raise BackendError(
            f"Numba is half imported ({error}), as after Ctrl-C during its import: restart Python"
        ) from error
    # A compile makes many objects and frees few, so collecting during it only wastes time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        from . import routines

        function = importlib.import_module(f"..{module_name}", __package__).build(*choices)
        module = routines.linked(function, _SYMBOL)
    except Exception as error:  # `routines` uses Numba's private passes, which a release can change
        raise BackendError(
            f"Numba {numba.__version__} could not compile {module_name} ({type(error).__name__}: "
            f"{error}): install a release of Numba that fastpe allows, or pass "
            'backend="portable" or backend="reference"'
        ) from error
    finally:
        if collecting:
            gc.enable()
    # Making all but the entry point internal lets LLVM remove Numba's error reporting as dead code.
    # After that, nothing refers to Numba's runtime.
    for each in (*module.functions, *module.global_variables):
        if each.name != _SYMBOL and not each.is_declaration:
            each.linkage = "internal"
    # Level 3 makes kernels no faster, and each compile takes a fifth longer.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = False  # The parts already work on vectors.
    options.loop_unrolling = False
    passes = llvm.create_pass_builder(target_machine(), options)
    passes.getModulePassManager().run(module, passes)
    return module


def object_code(module_name: str, *choices: object) -> bytes:
    """Return a module's compiled function as an object file, from the disk cache if it is there."""
    machine = target_machine()
    key = (module_name, *choices, processor(), machine.triple, llvmlite.__version__, _PYTHON_ABI)
    return store.fetch(
        module_name.partition(".")[0],
        key,
        lambda: machine.emit_object(optimised_module(module_name, *choices)),
    )


@loading.once
def address(module_name: str, *choices: object) -> int:
    """Return the address of a module's compiled function. It is valid until the process ends."""
    code = object_code(module_name, *choices)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    found = int(engine.get_function_address(_SYMBOL))
    # The code is never freed, because the pool's threads may still be running it as Python exits.
    engine.detach()
    return found
