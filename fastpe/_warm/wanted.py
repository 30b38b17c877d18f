"""Watches calls, and lists every kernel that they can need at any size, batch or alignment."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import fastpe
from fastpe_kernels import memo
from fastpe_kernels.cpu import forms
from fastpe_kernels.cuda import driver
from fastpe_kernels.cuda import launch as cuda_launch
from fastpe_kernels.cuda.arguments import KernelConfig
from fastpe_kernels.launch import with_four_axes
from fastpe_kernels.plan import Plan, Target, Variant

from .._call import shapes
from .._call.request import Arrays, Request
from .._cases import CASES, Arguments, Case
from .._plan import lowering
from .._plan.projection import fuses
from .._run import pipeline

#: A watcher gets the plans of a call, and the GPU that holds its arrays or else None.
Watcher = Callable[[Sequence[Plan], int | None], None]


def _backward(request: Request, plan: Plan, gap: int) -> Iterator[Plan]:
    """Yields the plans of the call's backward kernels, for a gradient with columns `gap` apart."""
    given = Arrays(*(each and each.layout for each in request.arrays))
    problem, device = shapes.check(request.options, given), request.like().layout.device
    result = lowering.contiguous(problem.shape, problem.dtype, device)
    gradient = result._replace(strides=tuple(gap * stride for stride in result.strides))
    operation = request.options.operation
    request = Request(request.options, given._replace(source=result), request.offset)
    for back in (
        operation.backward(request, gradient),
        *operation.other_kernels(request, gradient),
    ):
        if back is None or (gap > 1 and back.options.operation.adjacent_columns):
            continue
        # A seed on the host reaches the kernel as a number, and not as an array.
        layouts = {f: each for f, each in back.arrays.given() if f != "seed" or plan.variant.seed}
        problem = shapes.check(back.options, back.arrays)
        layouts["out"] = lowering.contiguous(problem.shape, problem.dtype, device)
        found = lowering.plan(back, problem, layouts, dict.fromkeys(layouts, 0), Target.FRESH)
        if plan.switch is not None:
            switched = found.variant._replace(switched=True, amplified=plan.variant.amplified)
            found = found._replace(variant=switched)
        yield found


@contextlib.contextmanager
def watching(watcher: Watcher, run: bool) -> Iterator[None]:
    """Shows the watcher the plans of each new kind of call, and those of its backward pass.

    Without `run`, no kernel runs.
    """

    def watch(requests: list[Request], plans: list[Plan]) -> bool:
        gpu = requests[0].like().layout.device
        watcher(plans, gpu)
        for gap in (1, 2):  # The gradient of the keys often comes transposed.
            found = (_backward(*each, gap) for each in zip(requests, plans, strict=True))
            for backward in zip(*found, strict=False):
                watcher(backward, gpu)
        return run

    # A replayed call makes no plan, so earlier recordings must go. Those that are made here must
    # not stay either, as they may lack their launch.
    memo.forget()
    pipeline.watchers.append(watch)
    try:
        yield
    finally:
        pipeline.watchers.remove(watch)
        memo.forget()


def _with_seeds(plan: Plan) -> list[Plan]:
    """Returns the plan, and with dropout also one whose seed is on the GPU, as a tensor's is."""
    on_gpu = plan._replace(variant=plan.variant._replace(seed=plan.variant.seed or "int64"))
    return [plan, on_gpu] if plan.variant.drops else [plan]


def _dtype_of_result(case: Case, given: Arguments, dtype: str) -> Arguments:
    """Returns the `dtype` argument of `encode`. A backward pass asks for at least float32."""
    if case.function != "encode":
        return {}
    is_backward = np.asarray(given["positions"]).dtype == np.float64
    return {"dtype": np.promote_types(dtype, np.float32) if is_backward else dtype}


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
        for plan in map(with_four_axes, plans):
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
            fields = [name for name, each in plan.variant._asdict().items() if each == stand_in]
            changes: dict[str, Any] = dict.fromkeys(fields, dtype)
            return plan._replace(variant=plan.variant._replace(**changes))

        def watcher(plans: Sequence[Plan], gpu: int | None) -> None:
            self.add(architectures, list(map(renamed, plans)), gpu)

        with watching(watcher, run=False):
            for case in (each for name, each in CASES.items() if name.startswith(operation)):
                for call in case.warmed:
                    given = case.arguments_of(call, lambda *shape: np.zeros(shape, stand_in))
                    function = getattr(fastpe, case.function)
                    function(**given, **_dtype_of_result(case, given, stand_in))
