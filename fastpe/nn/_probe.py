"""Running a copy of a hand-written module, to learn what it does and to compare ours with it.

Equal numbers on a few probes would not rule out a clamp at some large value, say. So each probe
also watches which of PyTorch's functions are applied to x, and allows only a few.
"""

import contextlib
import copy
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..additive import encode
from ..encodings import Sinusoidal
from ._report import Doubt, Recipe
from ._structure import tensors
from .sequences import PositionalEncoding

# A module may ask x for these facts.
_FACTS = {"size", "shape", "dim", "ndim", "len", "dtype", "device", "is_cuda"}
# It may apply these functions to x.
_STEPS = {"add", "mul", "div", "truediv", "transpose", "permute", "contiguous", "clone"}
_STEPS |= {"radd", "iadd", "rmul", "imul", "itruediv"}
# It may pass x to these methods of its table, which read none of x's values.
_LIKE = {"to", "type_as", "expand_as"}
# Dropout multiplies by this during a probe. That draws no mask, and shows what was dropped out.
_MARK = -2.0


class _Failure(Doubt):
    """The module does not work on an input of this shape, which may be as it should be."""


class _Watch(TorchFunctionMode):
    """Notes each dropout, and anything else that is done to x that our module would not do.

    Only x needs a gradient, so a tensor that needs one has been computed from x.
    """

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.x = x
        self.rates: list[float] = []
        self.doubts: list[str] = []

    def _dropout(self, input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        if not training:
            return input
        self.rates.append(float(p))
        if not input.requires_grad:
            self.doubts.append("it applies dropout to something other than the sum")
        return input.mul_(_MARK) if inplace else input * _MARK

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.dropout:
            return self._dropout(*args, **kwargs)
        # Reading a property arrives as the `__get__` of that property.
        spelled = getattr(func, "__name__", str(func))
        spelled = func.__self__.__name__ if spelled == "__get__" else spelled  # type: ignore[attr-defined]
        name = spelled.strip("_")
        given = [
            each
            for argument in (*args, *kwargs.values())
            for each in (argument if isinstance(argument, (list, tuple)) else [argument])
            if isinstance(each, Tensor)
        ]
        if name not in _FACTS and any(each.requires_grad for each in given):
            writes = spelled == f"{name}_" or name[0] == "i"
            if any(each.requires_grad and each.is_leaf and each is not self.x for each in given):
                self.doubts.append("it uses a trainable tensor from elsewhere")
            elif name not in _STEPS and (name not in _LIKE or given[0].requires_grad):
                self.doubts.append(f"it also applies {name} to x")
            elif writes and given[0].data_ptr() == self.x.data_ptr():
                self.doubts.append("it overwrites its input, which its caller may rely on")
            elif name in _STEPS and not torch.is_grad_enabled():
                self.doubts.append("it changes the gradient")
        return func(*args, **kwargs)


def _summary(value: object) -> object:
    """Describe a module's attributes well enough to tell whether a call has changed them."""
    if isinstance(value, dict):
        return {name: _summary(each) for name, each in value.items()}
    if isinstance(value, Tensor):
        return id(value), value.shape, repr(value.sum().item())
    return repr(value)


def _run(twin: nn.Module, x: Tensor, training: bool) -> tuple[Tensor, list[float]]:
    """Return the module's result, and the rate of each dropout that it applied."""
    twin.train(training)
    before, watch = _summary(vars(twin)), _Watch(x)
    failure = result = None
    try:
        with watch:
            result = twin.forward(x)
    except Exception as error:
        failure = f"it raises {type(error).__name__} for x of shape {tuple(x.shape)}"
    if watch.doubts:
        raise Doubt(watch.doubts[0])
    if _summary(vars(twin)) != before:
        raise Doubt("a call changes its own attributes")
    if failure:
        raise _Failure(failure)
    if not isinstance(result, Tensor):
        raise Doubt(f"it returns a {type(result).__name__}, and not one tensor")
    if not result.requires_grad:
        raise Doubt("it does not add its table to its input")
    if result.shape != x.shape:
        raise _Failure(f"it turns x of shape {tuple(x.shape)} into {tuple(result.shape)}")
    return result, watch.rates


def _learn(twin: nn.Module, encoding: Sinusoidal, rows: int, dim: int) -> Recipe:
    """Measure the sequence axis, the scale and the dropout, on the first shape that works."""
    failures = []
    # A module that adds its whole table takes only the last two shapes.
    for tokens in ((2, 3), (2, rows), (rows, 2)):
        x = torch.zeros(*tokens, dim, dtype=torch.float64, requires_grad=True)
        try:
            (result, _), (_, rates) = _run(twin, x, False), _run(twin, x, True)
        except _Failure as failure:
            failures.append(failure)
            continue
        scale = torch.autograd.grad(result[0, 0, 0], x)[0][0, 0, 0].item()
        if not np.isfinite(scale) or not all(0 <= each <= 1 for each in rates):
            raise Doubt(f"its scale is {scale} and its dropout rates are {rates}")
        return Recipe(encoding, scale, rates[0] if rates else 0.0, torch.equal(*result[:2]))
    raise failures[0]


def _compare(twin: nn.Module, recipe: Recipe, rows: int, dim: int) -> None:
    """Check that our module gives the same numbers wherever this one works, in both modes."""
    ours = PositionalEncoding(recipe.encoding, scale=recipe.scale, batch_first=recipe.batch_first)
    tokens = [(2, 3), (3, 2), (4, 1), (1, rows // 2), (1, rows), (1, rows + 1)]
    usual = [(*(each if recipe.batch_first else each[::-1]), dim) for each in tokens]
    generator, compared = torch.Generator().manual_seed(0), False
    for shape in (*usual, (3, dim), (2, 3, 4, dim), (2, 3, dim - 2)):
        x = torch.rand(shape, dtype=torch.float32, generator=generator).requires_grad_()
        for training in (False, True):
            try:
                result, rates = _run(twin, x, training)
            except _Failure:
                continue
            if rates and not training:
                raise Doubt("it applies dropout in eval mode too")
            if len(rates) > 1 or (training and sum(rates) != recipe.dropout):
                raise Doubt("it applies dropout more than once, or at a rate that varies")
            error = ours(x.detach()).sub_(result.detach(), alpha=1 / _MARK if rates else 1)
            # Both sides round a product, a sum and the encoding to float32.
            allowed = 4e-7 * (abs(recipe.scale) + abs(recipe.encoding.amplitude))
            if result.dtype != x.dtype or not error.abs_().max() <= allowed:
                raise Doubt(
                    f"its result is not dropout(scale * x + PE) for x of shape {shape}, in "
                    f"{'training' if training else 'eval'} mode"
                )
            compared = True
    if not compared:
        raise Doubt("it fails on every float32 probe")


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
            raise Doubt("it draws random numbers other than through nn.Dropout or F.dropout")


def _twin(module: nn.Module, table: Tensor, exact: Tensor) -> nn.Module:
    """Return a copy of the module on the CPU, with `exact` in place of its table.

    The stored table has been checked already. Without its rounding, the results can be compared
    closely even where it is in bfloat16.
    """
    others = [each for each in tensors(module).values() if each is not table]
    try:
        copies = {id(each): each.detach().to("cpu", copy=True) for each in others}
        return copy.deepcopy(module, copies | {id(table): exact.reshape(table.shape)})
    except Exception as error:
        raise Doubt(f"it cannot be copied for a probe: {error}") from error


def probe(module: nn.Module, table: Tensor, encoding: Sinusoidal) -> Recipe:
    """Return the arguments with which our module gives this one's numbers, or raise `Doubt`."""
    rows, dim = table.numel() // table.shape[-1], table.shape[-1]
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"), _drawing_nothing():
        twin = _twin(module, table, encode(rows, dim, encoding, dtype=torch.float32))
        recipe = _learn(twin, encoding, rows, dim)
        _compare(twin, recipe, rows, dim)
    return recipe
