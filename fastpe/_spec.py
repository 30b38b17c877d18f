"""`Spec`, the base of every description of an encoding, and the specs that only fastpe makes.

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
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar


class Frozen(Mapping[str, Any]):
    """A hashable mapping that prints as a dict."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = {key: items[key] for key in sorted(items)}

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(tuple(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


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


@dataclass(frozen=True, eq=False)
class Learned(Spec):
    """Says that the encoding is the rows of the request's learned table.

    A request with no table has no encoding at all. That is how dropout is applied to a gradient.
    """

    def __post_init__(self) -> None:
        self._settle()


LEARNED = Learned()


@dataclass(frozen=True, eq=False)
class Fourier(Spec):
    """The order of the columns of `fourier_features`."""

    layout: str
    cos_first: bool

    def __post_init__(self) -> None:
        self._settle(layout=self.layout, cos_first=self.cos_first)


@dataclass(frozen=True, eq=False)
class Nerf(Spec):
    levels: tuple[int, ...]
    convention: str

    def __post_init__(self) -> None:
        self._settle(levels=self.levels, convention=self.convention)

    @property
    def keeps_input(self) -> bool:
        return self.convention in ("nerf-code", "shap-e")


@dataclass(frozen=True, eq=False)
class Cells(Spec):
    """A selection of a `Grid`'s tokens, such as those of one shard.

    The positions are the cells' indices, which the grid's step multiplies. A plain `Grid` would
    take positions as finished coordinates.
    """

    grid: Any

    def __post_init__(self) -> None:
        self._settle(grid=self.grid)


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
