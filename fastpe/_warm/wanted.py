"""Watches calls, and lists every kernel that they can need at any size, batch or alignment."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from unittest import mock

from fastpe_kernels import memo
from fastpe_kernels.cpu import forms
from fastpe_kernels.cuda import driver
from fastpe_kernels.cuda import launch as cuda_launch
from fastpe_kernels.cuda.arguments import KernelConfig
from fastpe_kernels.launch import with_four_axes
from fastpe_kernels.plan import Plan, Variant
from fastpe_kernels.replay.tape import Tape

from .._arrays.base import ArrayProxy
from .._plan.projection import fuses
from .._run import backends
from . import calls

#: A watcher gets the plans of a call, and the GPU that holds its arrays or else None.
Watcher = Callable[[Sequence[Plan], int | None], None]


@contextlib.contextmanager
def watching(watcher: Watcher, run: bool) -> Iterator[None]:
    """Shows the plans of each new kind of call to the watcher. Without `run`, no kernel runs."""
    real = backends.launch

    def launch(tape: Tape, plans: Sequence[Plan], like: ArrayProxy, stream: object) -> None:
        watcher(plans, like.layout.device)
        if run:
            real(tape, plans, like, stream)

    # A replayed call makes no plan, so earlier recordings must go. Those that are made here must
    # not stay either, as they may lack their launch.
    memo.forget()
    try:
        with mock.patch.object(backends, "launch", launch):
            yield
    finally:
        memo.forget()


def _with_backward(plan: Plan) -> list[Plan]:
    """Returns the plan, and any other that the gradient of its source can have.

    Only dropout and a rotation need a kernel for that gradient. That of the keys often comes
    transposed.
    """
    variant, size = plan.variant, plan.variant.itemsize
    if variant.drops:
        bare = Variant(variant.combine, "none", variant.dtype, drops=True, seed=variant.seed)
        row = plan.row._replace(out_step=size, source_step=size)
        return [plan, plan._replace(variant=bare, row=row, waves=None)]
    if not variant.rotates:
        return [plan]
    if variant.norm:  # Its backward pass gets adjacent columns.
        row = plan.row._replace(out_step=size, source_step=size)
        return [plan, plan._replace(variant=variant._replace(normed=variant.dtype), row=row)]
    rows = (plan.row._replace(out_step=size, source_step=step) for step in (size, 2 * size))
    return [plan, *(plan._replace(row=row) for row in rows)]


def _with_seeds(plan: Plan) -> list[Plan]:
    """Returns the plan, and with dropout also one whose seed is on the GPU, as a tensor's is."""
    on_gpu = plan._replace(variant=plan.variant._replace(seed=plan.variant.seed or "int64"))
    return [plan, on_gpu] if plan.variant.drops else [plan]


@dataclass
class Wanted:
    """The kernels to compile, each as the arguments of its backend's compiler."""

    cpu: set[forms.Form] = field(default_factory=lambda: set(forms.HELPERS))
    cuda: set[tuple[Variant, KernelConfig, int]] = field(default_factory=set)

    def add(self, architectures: Collection[int], plans: Sequence[Plan], gpu: int | None) -> None:
        """Adds a call's kernels for the device that it ran on, and for GPUs of `architectures`."""
        variant = plans[0].variant
        joined = len(plans) == 2 and plans[1].variant == variant
        if gpu is not None:
            architectures = {*architectures, driver.describe(gpu).architecture}
        elif not (variant.rotates or fuses(variant.coordinates, on_gpu=True)):
            architectures = ()  # A GPU has another plan for points with so many coordinates.
        for plan in (each for p in plans for each in _with_backward(with_four_axes(p))):
            if gpu is None:
                self.cpu |= forms.forms(plan)
            for architecture, each in itertools.product(architectures, _with_seeds(plan)):
                found = cuda_launch.forms(each, architecture, joined)
                self.cuda |= {(*form, architecture) for form in found}

    def add_operation(self, architectures: Collection[int], operation: str, dtype: str) -> None:
        """Adds the kernels of an operation's usual calls, without compiling or running any.

        NumPy has no bfloat16 of its own. Its plans differ from those of float16 only in the name.
        """
        stand_in = "float16" if dtype == "bfloat16" else dtype

        def renamed(plan: Plan) -> Plan:
            is_ours = plan.variant.dtype == stand_in
            return plan._replace(variant=plan.variant._replace(dtype=dtype)) if is_ours else plan

        def watcher(plans: Sequence[Plan], gpu: int | None) -> None:
            self.add(architectures, list(map(renamed, plans)), gpu)

        with watching(watcher, run=False):
            calls.BY_OPERATION[operation](stand_in)
