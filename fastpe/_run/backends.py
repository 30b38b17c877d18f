"""Says which backends can run and how many threads they use, and launches plans on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType

from fastpe_kernels import launch as kernels
from fastpe_kernels import loading
from fastpe_kernels.cpu import threads
from fastpe_kernels.cuda import compiler, driver
from fastpe_kernels.cuda import launch as cuda
from fastpe_kernels.errors import BackendError
from fastpe_kernels.plan import Plan
from fastpe_kernels.replay.tape import Tape

from .._arrays.base import ArrayProxy
from .._arrays.registry import is_tensor
from .._call import values
from .._call.names import Array, Backend
from .._call.request import Request


def why_no_cuda() -> str | None:
    if not compiler.installed():
        return f"numba-cuda is missing: {compiler.INSTALL}"
    try:
        driver.describe(0)
    except BackendError as error:
        return str(error)
    return None


def require_cuda() -> None:
    if reason := why_no_cuda():
        raise BackendError(f'backend="cuda" cannot run: {reason}')


def available_backends() -> tuple[Backend, ...]:
    """The names that `backend=` can take here. Starts the CUDA driver, if there is one.

    >>> "cpu" in fastpe.available_backends()
    True
    """
    return (
        ("cpu", "portable", "reference")
        if why_no_cuda()
        else ("cuda", "cpu", "portable", "reference")
    )


def set_num_threads(n: int) -> None:
    """Limits the threads that a call on the CPU uses, in place of the environment's settings.

    Args:
        n: the most threads to use, which is 1 or more.

    >>> fastpe.set_num_threads(1)  # doctest: +SKIP
    """
    threads.choose(values.integer("n", n, 1))


def get_num_threads() -> int:
    """Returns the most threads that a call uses. For tensors, torch's count is a further limit.

    >>> fastpe.get_num_threads() >= 1
    True
    """
    return threads.limits().arrays


@loading.once
def _cpu() -> ModuleType:
    try:
        from fastpe_kernels.cpu import launch
    except (ImportError, OSError) as error:
        raise BackendError(f"the CPU backend needs Numba ({error}): pip install numba") from error
    return launch


def builtin(name: str, state: object = None) -> Callable[..., Array]:
    """Returns one of the kernels' native helper functions, such as "cpu.extremes", by its name."""
    return _cpu().builtin.function(name, state)


def runs_on_its_device(request: Request) -> bool:
    """Whether the request runs in a kernel on the device that already holds its data.

    The request's arrays must be `ArrayProxy`s.
    """
    on_gpu = request.like().layout.device is not None
    return request.options.backend in (None, "cuda" if on_gpu else "cpu")


def launch(tape: Tape, plans: Sequence[Plan], like: ArrayProxy, stream: object) -> None:
    """Runs the plans on the device that holds the array `like`."""
    if (device := like.layout.device) is not None:
        return kernels.launch(tape, plans, lambda each: cuda.prepare(each, device, stream))
    return kernels.launch(
        tape, plans, lambda each: _cpu().prepare(tape, each, is_tensor(like.value))
    )
