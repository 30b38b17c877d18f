"""Running a copy of a hand-written module, to learn whether its calls would reach the kernel.

The probe decides only whether a module is worth converting, and what the report says. A converted
module's results do not depend on it, because its own code runs at every call.
"""

import contextlib
import copy
import operator
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ._converted import MARK
from ._extended import Layout
from ._report import Doubt
from ._stand_in import Call, Escaped, StandIn, sequence_axis
from ._structure import tables, tensors


class Sum(NamedTuple):
    """One sum that a module made, as the kernel would get it."""

    axis: int
    rows: Tensor
    scale: Any
    dropout: float


class Findings(NamedTuple):
    scale: Any
    dropout: float
    #: This is None unless the module adds the first rows of one of its tables.
    layout: Layout | None


class _Failure(Doubt):
    """The module does not work on an input of this shape, which may be as it should be."""


class _Watched(Call):
    """A call that notes what is done to x, and runs no kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: list[Sum] = []
        self.others: list[str] = []

    def add(self, x: Tensor, rows: Tensor, scale: Any, dropout: float) -> Tensor:
        self.sums.append(Sum(sequence_axis(x.shape, rows.shape) or 0, rows, scale, dropout))
        result: Tensor = x * scale + rows
        return result

    def compute(self, x: Tensor, scale: Any = 1.0, rows: Any = None, dropout: float = 0.0) -> Any:
        if rows is None:
            self.others.append("dropout" if dropout else "mul")
            return x * scale
        return self.add(x, rows, scale, dropout)

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function is nn.functional.dropout:
            self.others.append("dropout")
            return args[0]
        result = super().run(function, args, kwargs)
        if isinstance(result, Tensor) and result.requires_grad:
            self.others.append(function.__name__.strip("_"))
        return result


def _run(twin: nn.Module, shape: tuple[int, ...], training: bool) -> Sum:
    """Return the one sum that the module makes for an x of this shape, or raise `Doubt`."""
    x, call = torch.zeros(shape, dtype=torch.float32, requires_grad=True).clone(), _Watched()
    try:
        result = twin.train(training).forward(call.stand_in(x, x))
        kind, result = type(result), call.value(result)
    except Escaped as error:
        raise Doubt(f"it {error}") from None
    except Exception as error:
        raise _Failure(f"it raises {type(error).__name__} for x of shape {shape}") from None
    if x._version:
        raise Doubt("it overwrites its input, which its caller may rely on")
    if not isinstance(result, Tensor):
        raise Doubt(f"it returns a {kind.__name__}, and not one tensor")
    if call.others == ["add"] and not call.sums:
        raise _Failure(f"what it adds to x of shape {shape} is not a row for each position")
    if call.others:
        raise Doubt(f"it also applies {call.others[0]} to x")
    if len(call.sums) != 1 or kind is not StandIn:
        raise Doubt("it does not return its input plus one table")
    if call.escaped():
        raise Doubt("it keeps x, or a tensor that is computed from x")
    return call.sums[0]


def _observe(twin: nn.Module, name: str) -> Findings:
    """Run the module on the first shape that suits both it and the table of this name."""
    table = operator.attrgetter(name)(twin).flatten(0, -2)
    rows, width = table.shape
    failures = []
    batch = 3 if rows == 2 else 2  # The two sizes must differ, to tell their axes apart.
    # A module that adds its whole table takes only the last two shapes.
    for tokens in ((2, 3), (batch, rows), (rows, batch)):
        try:
            sums = [_run(twin, (*tokens, width), training) for training in (False, True)]
        except _Failure as failure:
            failures.append(failure)
            continue
        added = [each.rows.flatten(0, -2) for each in sums]
        layout, outer = None, int(len(added[0]) == tokens[1])
        if all(torch.equal(each, table[: len(each)]) for each in added):
            longer = (rows + 1, 1, width) if outer == 0 else (1, rows + 1, width)
            layout = Layout(name, outer, sums[0].axis, _fails(twin, longer))
        return Findings(sums[1].scale, sums[1].dropout, layout)
    raise failures[0]


def _fails(twin: nn.Module, shape: tuple[int, ...]) -> bool:
    with contextlib.suppress(Exception):
        twin.eval().forward(torch.zeros(shape, dtype=torch.float32))
        return False
    return True


@contextlib.contextmanager
def _drawing_nothing() -> Iterator[None]:
    """Refuse a module that draws from a global generator, and undo what it drew."""

    def states() -> tuple[Any, ...]:
        return torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()

    before = states()
    try:
        yield
    finally:
        if pickle.dumps(states()) != pickle.dumps(before):
            torch.set_rng_state(torch.from_numpy(before[0]))
            np.random.set_state(before[1])
            random.setstate(before[2])
            raise Doubt("it draws random numbers other than for dropout of the sum")


def _on_host(tensor: Tensor) -> Tensor:
    """Return a float32 copy on the CPU. A tensor on the meta device gets values that all differ."""
    if tensor.is_meta:
        tensor = torch.arange(tensor.numel()).view(tensor.shape).to(tensor.dtype)
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True)


def _twin(module: nn.Module) -> nn.Module:
    """Return an unconverted copy of the module on the CPU, which has no hooks."""
    try:
        copies: dict[int, Any] = {
            id(each): _on_host(each) for m in module.modules() for each in tensors(m).values()
        }
        copies |= {id(v): type(v)() for k, v in vars(module).items() if k.endswith("_hooks")}
        twin = copy.deepcopy(module, copies)
    except Exception as error:
        raise Doubt(f"it cannot be copied for a probe: {error}") from error
    vars(twin).pop(MARK, None)
    return twin


def probe(module: nn.Module) -> Findings:
    """Return what the module computes, or raise `Doubt` unless one kernel can do all of it."""
    found, doubts = [], []
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"), _drawing_nothing():
        for name in tables(module):
            try:
                found.append(_observe(_twin(module), name))
            except _Failure as failure:
                doubts.append(failure)
    if not found:
        raise doubts[0]
    return next((each for each in found if each.layout), found[0])
