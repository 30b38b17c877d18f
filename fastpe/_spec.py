"""The base of all descriptions of an encoding, and those that only fastpe itself makes."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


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


class Spec:
    """A frozen dataclass that is identified by `_text`, a Python literal of its name and fields.

    The text is also how an encoding passes through a PyTorch operator, so exported programs store
    it: `parse` must go on reading it.
    """

    _text: str

    def _settle(self, **fields: object) -> None:
        """Replace the fields by their checked, canonical values."""
        texts = []
        for name, value in fields.items():
            object.__setattr__(self, name, value)
            texts.append(f"'{name}': {value._text if isinstance(value, Spec) else repr(value)}")
        object.__setattr__(self, "_text", f"['{type(self).__name__}', {{{', '.join(texts)}}}]")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __getstate__(self) -> dict[str, object]:
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        return {name: dict(v) if isinstance(v, Frozen) else v for name, v in state.items()}

    def __setstate__(self, state: dict[str, object]) -> None:
        type(self).__init__(self, **state)  # a field added since then takes its default


@dataclass(frozen=True, eq=False)
class Learned(Spec):
    """The rows of the request's table."""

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
    """Any tokens of a `Grid`, such as a shard's, at positions that the grid's step multiplies."""

    grid: Any

    def __post_init__(self) -> None:
        self._settle(grid=self.grid)


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Spec:
    def build(literal: object) -> object:
        if not isinstance(literal, list):
            return literal
        name, fields = literal
        kind = {each.__name__: each for each in Spec.__subclasses__()}[name]
        return kind(**{field: build(value) for field, value in fields.items()})

    spec = build(ast.literal_eval(text))
    assert isinstance(spec, Spec)
    return spec
