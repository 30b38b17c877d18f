"""Which backends can run, how many threads they use, and binding a plan to one."""

from __future__ import annotations

from fastpe_kernels import plan as kernel_plan
from fastpe_kernels.cpu import threads
from fastpe_kernels.errors import BackendError

from . import _values


def why_no_cuda() -> str | None:
    from fastpe_kernels.cuda import compiler, driver

    if not compiler.installed():
        return f"numba-cuda is missing: {compiler.INSTALL}"
    try:
        driver.describe(0)
    except BackendError as error:
        return str(error)
    return None


def available_backends() -> tuple[str, ...]:
    """The names that `backend=` can take here. Starts the CUDA driver, if there is one.

    >>> "cpu" in fastpe.available_backends()
    True
    """
    return ("cpu", "reference") if why_no_cuda() else ("cuda", "cpu", "reference")


def set_num_threads(n: int) -> None:
    """Use at most `n` threads on the CPU, in place of the environment's settings."""
    threads.choose(_values.integer("n", n, 1))


def get_num_threads() -> int:
    """The most threads that a call uses. For tensors, torch's own count is a further limit."""
    return threads.limits()[0]


def bind(plan: kernel_plan.Plan, device: int | None, tensors: bool) -> kernel_plan.Launch:
    if device is not None:
        from fastpe_kernels.cuda import launch as cuda

        return kernel_plan.bind(plan, lambda each: cuda.bind(each, device))
    try:
        from fastpe_kernels.cpu import launch as cpu
    except (ImportError, OSError) as error:
        raise BackendError(f"the CPU backend needs Numba ({error}): pip install numba") from error
    return kernel_plan.bind(plan, lambda each: cpu.bind(each, tensors))
