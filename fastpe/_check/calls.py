"""The calls that are checked, with their arrays made."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from types import ModuleType

import numpy as np

from .._call.names import Array
from .._cases import CASES, Call, Case


@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    """A call of a public function. Its real arrays are float64 here, and run as its `dtype`."""

    function: str
    how: Call
    arrays: Mapping[str, np.ndarray]
    options: Mapping[str, object]

    def run(self, module: ModuleType, **arguments: object) -> tuple[Array, ...]:
        """Returns the results of the function in `module`, which is fastpe or its reference."""
        results = getattr(module, self.function)(**arguments, **self.options)
        return results if isinstance(results, tuple) else (results,)

    def __str__(self) -> str:
        arrays = [f"{name}=<{'x'.join(map(str, a.shape))}>" for name, a in self.arrays.items()]
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        return f"{self.function}({', '.join(arrays + options)})"


def _prepared(case: Case, call: Call) -> Prepared:
    rng = np.random.default_rng(0)
    given = case.arguments_of(call, lambda *shape: rng.uniform(-1, 1, shape))
    arrays = {name: given.pop(name) for name in list(given) if hasattr(given[name], "shape")}
    return Prepared(case.function, call, arrays, given)


def by_operation() -> dict[str, list[Prepared]]:
    """Returns the calls of each row of the table. They are the same on every machine."""
    return {name: [_prepared(case, c) for c in case.checked] for name, case in CASES.items()}
