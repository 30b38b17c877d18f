"""`Spec`, the base of every description of an encoding, and the specs that only fastpe makes.

Every encoding answers the same questions about itself, which `Spec` lists with their usual answers.
So other code need not ask which kind it has, and a new kind overrides only the answers that differ.

An encoding has to be a key in caches, and has to pass through PyTorch operators, which take no
Python objects. So every spec has a text form: a Python literal of its class's name and its fields,
which `parse` reads back.

    Fourier("halves", True)._text == "['Fourier', {'layout': 'halves', 'cos_first': True}]"

A grid's sizes may follow the input's, and so may be symbolic in a compiled program, where printing
them would fix their values. A spec therefore keeps its text as a `_template` with `SIZE` in place
of each size, and the `_sizes` apart from it:

    Grid((2, 3))._template  # "['Grid', {'shape': ('?', '?'), ...}]"
    Grid((2, 3))._sizes     # (2, 3)
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from ._call import scalings, values
from ._call.scalings import Config, Frozen
from ._plan import columns
from ._plan.columns import Column

#: The placeholder for a size in a spec's template.
SIZE = "?"
_KINDS: dict[str, type[Spec]] = {}


class Spec:
    """A frozen dataclass that is identified by `_text`, a Python literal of its kind and fields.

    The text is also how an encoding passes through a PyTorch operator, so exported programs store
    it, and `parse` must go on reading the texts of earlier releases.
    """

    #: The name of the spec's class. A caller's subclass keeps the name of the class that it
    #: extends.
    _kind: ClassVar[str]
    _template: str
    _sizes: tuple[int, ...]

    def __init_subclass__(cls) -> None:
        if Spec in cls.__bases__:
            cls._kind = cls.__name__
            _KINDS[cls._kind] = cls

    def _settle(
        self, sizes: tuple[int, ...] = (), without_sizes: dict[str, object] | None = None,
        **fields: object,
    ) -> None:  # fmt: skip
        """Replaces the fields by their checked, canonical values, and builds the template.

        `without_sizes` has each field that holds any of the `sizes`, with `SIZE` in their places.
        """
        texts = []
        for name, value in fields.items():
            object.__setattr__(self, name, value)
            shown = (without_sizes or {}).get(name, value)
            if isinstance(value, Spec):
                sizes += value._sizes
            texts.append(f"'{name}': {shown._template if isinstance(shown, Spec) else repr(shown)}")
        object.__setattr__(self, "_template", f"['{self._kind}', {{{', '.join(texts)}}}]")
        object.__setattr__(self, "_sizes", sizes)

    @property
    def _text(self) -> str:
        text = self._template
        for size in self._sizes:
            text = text.replace(f"'{SIZE}'", str(operator.index(size)), 1)
        return text

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec) or type(self) is not type(other):
            return False
        return self._template == other._template and self._sizes == other._sizes

    def __hash__(self) -> int:
        return hash((self._template, self._sizes))

    def __getstate__(self) -> dict[str, object]:
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        return {name: dict(v) if isinstance(v, Frozen) else v for name, v in state.items()}

    def __setstate__(self, state: dict[str, object]) -> None:
        # Going through `__init__` gives its default to any field that is newer than the pickle.
        type(self).__init__(self, **state)

    def _columns(self, width: int, inputs: int, stepped: bool) -> list[Column]:
        """Returns the columns. The arguments are the fields of a `Recipe` in `_plan/waves.py`."""
        raise NotImplementedError

    def _check_width(self, width: int) -> None:
        """Refuses a number of columns that the encoding cannot have."""
        if self._computed:
            values.check_width(width)

    @property
    def _computed(self) -> bool:
        """Whether its columns are waves for a kernel to compute, unlike a learned table's."""
        return True

    @property
    def _of_points(self) -> bool:
        """Whether its tokens are points with real coordinates, and not places in a sequence."""
        return False

    @property
    def _weighted(self) -> bool:
        """Whether its frequencies are the rows of the request's `weights`."""
        return False

    @property
    def _keeps_input(self) -> bool:
        """Whether the result also has the points themselves."""
        return False

    @property
    def _input_last(self) -> bool:
        """Whether those come after the encoded columns, and not before them."""
        return False

    @property
    def _point_kernel(self) -> Any:
        """The `Variant.encoding` of its own kernel, or None if it takes the general one."""
        return None

    @property
    def _features(self) -> int:
        """The value of `Variant.features`."""
        return 1

    @property
    def _for_kernels(self) -> Any:
        """The value of `Plan.hash_grid`."""
        return None

    @property
    def _coordinates(self) -> int | None:
        """The size of the last axis of its positions, or None if a position is one number."""
        return None

    @property
    def _grid(self) -> Any:
        """The `Grid` that gives each coordinate a block of columns, or None."""
        return None

    @property
    def _whole_grid(self) -> Any:
        """The `Grid` whose cells the tokens are, all of them and in order, or None."""
        return None

    @property
    def _prefix(self) -> int:
        """The number of leading tokens that get no encoding."""
        return 0

    @property
    def _start(self) -> int:
        """What the caller must add to every position. A grid's start is part of its columns."""
        return 0

    @property
    def _amplitude(self) -> float:
        """The factor on every column."""
        return 1.0

    @property
    def _interleaved(self) -> bool:
        """Whether it rotates neighbouring channels together."""
        return False

    @property
    def _paired_within(self) -> tuple[int, ...]:
        """The widths of the blocks in which it pairs a first half with a second, if it does."""
        return ()

    @property
    def _scaling(self) -> Config | None:
        return None

    @property
    def _follows_length(self) -> bool:
        """Whether it has a scaling that depends on the length, and no length fixed yet."""
        scaling = self._scaling
        return scalings.trained_length(scaling) is not None and "length" not in (scaling or ())


@dataclass(frozen=True, eq=False)
class Learned(Spec):
    """Says that the encoding is the rows of the request's learned table."""

    _computed = False

    def __post_init__(self) -> None:
        self._settle()


@dataclass(frozen=True, eq=False)
class NoEncoding(Spec):
    """Stands in a request that only scales its source and applies dropout."""

    _computed = False

    def __post_init__(self) -> None:
        self._settle()


LEARNED, NO_ENCODING = Learned(), NoEncoding()


@dataclass(frozen=True, eq=False)
class Fourier(Spec):
    """The order of the columns of `fourier_features`."""

    layout: str
    cos_first: bool
    _of_points = _weighted = True

    def __post_init__(self) -> None:
        self._settle(layout=self.layout, cos_first=self.cos_first)

    def _columns(self, width: int, inputs: int, stepped: bool) -> list[Column]:
        rates = [1 / math.tau] * inputs
        return columns.arranged(rates, range(inputs), self.layout, self.cos_first)[:width]


@dataclass(frozen=True, eq=False)
class Nerf(Spec):
    #: The exponents of the frequencies.
    levels: tuple[float, ...]
    convention: str
    include_input: bool | None = None
    _of_points = True

    def __post_init__(self) -> None:
        self._settle(
            levels=self.levels, convention=self.convention, include_input=self.include_input
        )

    def _columns(self, width: int, inputs: int, stepped: bool) -> list[Column]:
        return columns.nerf(self.levels, self.convention, inputs)

    @property
    def _keeps_input(self) -> bool:
        if self.include_input is None:
            return self.convention in ("nerf-code", "shap-e")
        return self.include_input

    _input_last = property(lambda self: self.convention == "nerfstudio")


@dataclass(frozen=True, eq=False)
class Harmonics(Spec):
    levels: int
    _computed = False
    _of_points = True
    _point_kernel = "harmonics"

    def __post_init__(self) -> None:
        self._settle(levels=self.levels)

    _features = property(lambda self: self.levels**2)


@dataclass(frozen=True, eq=False)
class Cells(Spec):
    """A selection of a `Grid`'s tokens, such as those of one shard.

    The positions are the cells' indices, which the grid's step multiplies. A plain `Grid` would
    take positions as finished coordinates.
    """

    grid: Any

    def __post_init__(self) -> None:
        self._settle(grid=self.grid)

    def _columns(self, width: int, inputs: int, stepped: bool) -> list[Column]:
        return list(self.grid._columns(width, inputs, True))

    def _check_width(self, width: int) -> None:
        self.grid._check_width(width)

    _grid = property(lambda self: self.grid)
    _coordinates = property(lambda self: self.grid._coordinates)
    _amplitude = property(lambda self: self.grid._amplitude)


def build(template: str, sizes: Iterable[int]) -> Spec:
    """Makes a spec from its template and the sizes to fill in, which may be symbolic."""
    remaining = iter(sizes)

    def fill(literal: Any) -> Any:
        if isinstance(literal, list):
            kind, fields = literal
            return _KINDS[kind](**fill(fields))
        if isinstance(literal, dict):
            return {name: fill(value) for name, value in literal.items()}
        if isinstance(literal, tuple):
            return tuple(map(fill, literal))
        return next(remaining) if literal == SIZE else literal

    spec: Spec = fill(ast.literal_eval(template))
    return spec


@functools.lru_cache(maxsize=256)
def parse(text: str, *sizes: int) -> Spec:
    """Makes a spec from its text, or from its template and plain int sizes, and caches it."""
    return build(text, sizes)
