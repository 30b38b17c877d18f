"""Export to ONNX, which has no node for fastpe's kernels.

During an export, each call runs on the portable backend, so the graph gets only standard nodes:
`add_positional(x)` becomes a slice of a table and a sum. The encoding comes from `onnx_encoding.py`
in place of the usual integer phases, because ONNX cannot shift a signed integer.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._call import scalings, shapes
from .._call.names import Array
from .._call.request import Pair, Request, map_requests
from .._portable import operations
from .._portable.encoding import Tokens
from .._portable.space import Space
from .._spec import Spec
from . import onnx_checks, onnx_encoding, tokens
from .state import refuse_transformed_export
from .symbols import is_symbolic, with_varying_factors

_Constant = Callable[[np.ndarray, torch.device], Tensor]
#: These are the constants of each graph that is being traced. Layers that share their constants
#: have equal formulas, which are merged. The exporter itself merges only small constants.
_constants: weakref.WeakKeyDictionary[object, dict[object, Tensor]] = weakref.WeakKeyDictionary()


def node(values: np.ndarray, device: torch.device) -> Tensor:
    """Return the values as a tensor that comes from ONNX's own Constant node.

    This is for a program that torch.export has already made, which can gain no new tensors.
    """
    # The node's attributes cannot hold a float64, so it is rebuilt from two integers.
    if values.dtype == np.float64:
        fractions, exponents = np.frexp(values)
        digits, places = (
            node(each.astype(np.int64), device).double()
            for each in (fractions * 2.0**53, exponents - 53)
        )
        return digits * torch.pow(torch.full_like(places, 2), places)
    attributes = {"value_ints": values.ravel().tolist()}
    flat = torch.onnx.ops.symbolic(
        "Constant", (), attributes, dtype=torch.int64, shape=(values.size,)
    )
    return flat.reshape(values.shape).to(device)


def _needs_a_length(encoding: Spec) -> bool:
    """Return whether the frequencies depend on a length that is not known at export.

    A symbolic length counts as unknown, unless it is sure to be within the trained length. The
    export would fix it at the example's, and ONNX keeps no guard that says so.
    """
    if encoding._scaling is None or not any(map(is_symbolic, encoding._sizes)):
        return encoding._follows_length
    trained = scalings.trained_length(encoding._scaling) or 0
    return not onnx_encoding.is_sure(encoding._sizes[0] <= trained)


def evaluate(asked: Request | Pair, constant: _Constant = tokens.constant) -> Array:
    """Run a request or a pair in ONNX's operations. `constant` makes a tensor of a NumPy array."""
    claims = onnx_checks.of_lengths(asked) if isinstance(asked, Pair) else []
    return map_requests(lambda each: _evaluate(each, constant, claims), asked)


def _evaluate(request: Request, constant: _Constant, claims: list[onnx_checks.Claim]) -> Tensor:
    if _needs_a_length(request.options.encoding):
        raise ValueError(
            "dynamic scaling and longrope cannot be exported to ONNX: fix them with at_length() "
            "of a constant"
        )
    refuse_transformed_export()
    if request.options.drop_below:
        raise ValueError(
            "fused dropout cannot be exported to ONNX: export the model in eval mode, or pass "
            "dropout=0 and apply nn.Dropout to the result"
        )
    request, device = with_varying_factors(request), request.like().device
    tracer = get_proxy_mode()
    known = {} if tracer is None else _constants.setdefault(tracer, {})

    def put(array: Tensor | np.ndarray) -> Tensor:
        if isinstance(array, Tensor):
            return array.to(device)
        wide = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
        key = wide.dtype, wide.shape, wide.tobytes(), device
        if key not in known:
            known[key] = constant(wide, device)
        return known[key].float() if array.dtype == np.float32 else known[key]

    def count(n: int) -> Tensor:
        if not isinstance(n, int):
            return torch.arange(n, device=device)
        # The exporter would evaluate a fixed range, and store what follows from it once for each
        # layer, in float64. It leaves these zeros to the runtime, which merges the layers first.
        return (put(np.array(0)).new_zeros(n, dtype=torch.int64) + 1).cumsum(0) - 1

    def sinusoids(of: Tokens) -> Tensor:
        found = onnx_encoding.of(of)
        return found if zero is None else found + zero.to(found.dtype)

    problem = operations.problem_of(request)
    if isinstance(request.offset, int):
        shapes.check_offset(request.options, problem, request.offset)
    tokens.check_indices(problem, request)
    request, zero = onnx_checks.checked(problem, request, claims)
    result: Tensor = operations.evaluate(
        Space(torch, put, count, sinusoids=sinusoids), problem, request
    )
    return result.contiguous()
