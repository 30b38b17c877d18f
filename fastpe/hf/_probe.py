"""The probe of an apply function: a numerical search for the calls in which it is a rotation.

A signature does not say what a function does, and remote code may do anything. So the function is
called on a few random numbers, with each usual rank, order of axes and value of its options, and
each result is compared with `fastpe.reference` under every `Form`:

    findings = probe(apply_rotary_pos_emb)
    findings.calls["apart", 4, 3, 1].form  # For x of rank 4, cos of rank 3 and unsqueeze_dim=1.

The tables are random too, so their columns all differ. The `Form` therefore also holds for tables
that a hook has edited.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _stored, reference
from .._torch.state import FLOATS
from ..encodings import Rotary
from ._forms import COLUMNS, Form, planned, rotate
from ._functions import is_simple, signature_of

__getattr__ = _stored.former_names(__name__)
#: The sizes of the test inputs. They all differ, so a wrong order of axes cannot broadcast.
_SIZES, _WIDTH, _SPARE_CHANNELS = (3, 5, 7), 12, 6
#: The values to try for an int option, which is usually an axis.
_AXES = (1, 2, -1, -2)


class Checked(NamedTuple):
    """What is known about one kind of call."""

    form: Form
    #: The dtype of the result, by the dtypes of x and of cos.
    dtypes: dict[tuple[torch.dtype, torch.dtype], torch.dtype]


class Findings(NamedTuple):
    """The calls of one apply function that fastpe can make in its place."""

    #: The number of tensors to rotate, of table arguments, and of all positional arguments.
    inputs: int
    tables: int
    arguments: int
    #: The places among the arguments of the options that the function reads.
    options: tuple[int, ...]
    #: A key is the packing of the tables, the ranks of x and cos, and then the options' values.
    calls: dict[tuple[object, ...], Checked]


class _Trial(NamedTuple):
    """An apply function, with the way to pack its tables and the arguments that follow them."""

    function: FunctionType
    inputs: int
    packing: str
    others: tuple[object, ...]

    def packed(self, cos: Tensor, sin: Tensor) -> list[Any]:
        if self.packing == "complex":
            return [torch.complex(cos, sin)]
        return [cos, sin] if self.packing == "apart" else [(cos, sin)]

    def run(self, inputs: list[Tensor], tables: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Returns the function's results, or None unless they are new tensors like the inputs."""
        given = [each.clone() for each in inputs]
        # Whatever the model's code raises, it cannot be called in this way.
        with contextlib.suppress(Exception):
            found = self.function(*given, *self.packed(*(t.clone() for t in tables)), *self.others)
            found = (found,) if self.inputs == 1 else found
            if type(found) is tuple and all(
                result.shape == x.shape and torch.equal(x, after)
                for result, x, after in zip(found, inputs, given, strict=True)
            ):
                return found
        return None

    def matching(
        self, forms: Sequence[Form], shape: Sequence[int], table: Sequence[int]
    ) -> Form | None:
        """Returns the first form that gives the function's results for these shapes, or None."""
        generator = np.random.default_rng(0)
        *inputs, cos, sin = (
            torch.from_numpy(generator.uniform(-1, 1, each).astype("f4"))
            for each in [shape] * self.inputs + [table] * 2
        )
        theirs = self.run(inputs, (cos, sin))
        for form in forms if theirs else ():
            if (call := planned(form, [shape], table)) is None:
                continue
            ours = (rotate(call, [x], (cos, sin), _by_reference)[0] for x in inputs)
            if all(
                torch.allclose(a.double(), b.double(), rtol=0, atol=1e-5)
                for a, b in zip(ours, theirs or (), strict=True)
            ):
                return form
        return None

    def keeps_order(self, shape: Sequence[int], table: Sequence[int]) -> bool:
        x = torch.ones(shape).transpose(1, 2).contiguous().transpose(1, 2)
        results = self.run([x] * self.inputs, [torch.ones(table)] * 2)
        return results is not None and all(each.stride() == x.stride() for each in results)

    def dtypes(self, shape: Sequence[int], table: Sequence[int]) -> dict[Any, torch.dtype]:
        found = {}
        of_tables = FLOATS[:2] if self.packing == "complex" else FLOATS
        for of_x, of_table in itertools.product(FLOATS, of_tables):
            inputs = [torch.ones(shape, dtype=of_x)] * self.inputs
            results = self.run(inputs, [torch.ones(table, dtype=of_table)] * 2) or ()
            dtypes = {each.dtype for each in results}
            if dtypes in ({of_x}, {torch.promote_types(of_x, of_table)}, {torch.float32}):
                found[of_x, of_table] = dtypes.pop()
        return found


def _by_reference(x: Tensor, rotary: Rotary, cos: Tensor, sin: Tensor, seq_axis: int) -> Tensor:
    given: dict[str, Any] = {"cos": cos.numpy(), "sin": sin.numpy(), "seq_axis": seq_axis}
    return torch.from_numpy(reference.apply_rotary(x.numpy(), rotary, **given))


def _hypotheses(axes: tuple[int, ...], columns: Sequence[str]) -> list[Form]:
    """Returns the forms to try, the most common first."""
    pairings: list[Any] = [("halves", False), ("interleaved", False), ("halves", True)]
    return [
        Form(axes, each, layout, deinterleaves, sin_first, backwards)
        for backwards, sin_first in itertools.product((False, True), repeat=2)
        for each in columns
        for layout, deinterleaves in pairings
    ]


def _checked(trial: _Trial, rank: int, axes: tuple[int, ...]) -> Checked | None:
    """Probes the calls in which x has this rank, and the tables lie along these of its axes."""
    shape = (*_SIZES[: rank - 1], _WIDTH)
    for width, columns in ((_WIDTH, COLUMNS[:-1]), (_WIDTH // 2, COLUMNS[-1:])):
        table = (*(shape[axis] for axis in axes), width)
        if form := trial.matching(_hypotheses(axes, columns), shape, table):
            break
    else:
        return None
    wider = [form._replace(partial=each) for each in ("first", "last")]
    form = trial.matching(wider, (*shape[:-1], _WIDTH + _SPARE_CHANNELS), table) or form
    for index, axis in enumerate(axes):
        shorter = [form._replace(shared=(*form.shared, axis)), form._replace(prefixed=axis)]
        form = trial.matching(shorter, shape, (*table[:index], 1, *table[index + 1 :])) or form
    form = form._replace(keeps_order=rank == 4 and trial.keeps_order(shape, table))
    return Checked(form, trial.dtypes(shape, table))


def _with_joined_heads(trial: _Trial) -> Checked | None:
    batch, tokens, heads = _SIZES
    shape, table = (batch, tokens, heads * _WIDTH), (batch, heads, tokens, _WIDTH // 2)
    forms = [each._replace(joins_heads=True) for each in _hypotheses((0, 1, 2), COLUMNS[-1:])]
    form = trial.matching(forms, shape, table)
    return form and Checked(form, trial.dtypes(shape, table))


def _by_ranks(trial: _Trial) -> Iterator[tuple[tuple[int, int], Checked | None]]:
    """Yields each pair of ranks of x and of the tables, with what is known about such calls."""
    for rank in (4, 3):
        for count in range(1, rank):
            choices = itertools.combinations(range(rank - 1), count)
            found = (_checked(trial, rank, axes) for axes in choices)
            yield (rank, count + 1), next(filter(None, found), None)
    yield (3, 4), _with_joined_heads(trial)


def _values(option: inspect.Parameter) -> list[object]:
    """Returns the values to try for an option, its default first."""
    if option.default is option.empty or not is_simple(option.default):
        return []
    usual = {bool: (False, True), int: _AXES}.get(type(option.default), ())
    return list(dict.fromkeys([option.default, *usual]))


def probe(function: FunctionType) -> Findings:
    inputs, tables, others = signature_of(function)
    # Newer versions of Python load two variables in one instruction, whose value is then a tuple.
    read = {
        name
        for each in dis.get_instructions(function)
        for name in (each.argval if isinstance(each.argval, tuple) else [each.argval])
    }
    first = len(inputs) + len(tables)
    options = tuple(first + k for k, each in enumerate(others) if each.name in read)
    found = Findings(len(inputs), len(tables), first + len(others), options, {})
    if len(inputs) not in (1, 2) or len(tables) not in (1, 2) or len(options) > 3:
        return found
    packings = ("apart",) if len(tables) == 2 else ("pair", "complex")
    choices = [_values(each) if each.name in read else [None] for each in others]
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        for values, packing in itertools.product(itertools.product(*choices), packings):
            for ranks, checked in _by_ranks(_Trial(function, len(inputs), packing, values)):
                if checked:
                    found.calls[packing, *ranks, *(values[k - first] for k in options)] = checked
    return found
