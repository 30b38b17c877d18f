"""The report in which `convert` says what it did with each module."""

import dataclasses
from typing import NamedTuple

from ..encodings import Sinusoidal


class Doubt(Exception):
    """Raised with the reason why a module must be left alone."""


class Recipe(NamedTuple):
    """The arguments of the `PositionalEncoding` that does what a hand-written module does."""

    encoding: Sinusoidal
    scale: float
    dropout: float
    batch_first: bool

    def call(self, dim: int, states_axes: bool) -> str:
        """Return the constructor call as source code, without the arguments that are defaults.

        With `states_axes` it has `batch_first` all the same, which loading the old table needs.
        """
        changed = [
            f"{field.name}={value!r}"
            for field in dataclasses.fields(self.encoding)
            if (value := getattr(self.encoding, field.name)) != field.default
        ]
        words = [f"fastpe.Sinusoidal({', '.join(changed)})"] if changed else []
        if self.scale != 1:
            words.append(f"scale={dim}**0.5" if self.scale == dim**0.5 else f"scale={self.scale}")
        if self.dropout:
            words.append(f"dropout={self.dropout}")
        if states_axes or not self.batch_first:
            words.append(f"batch_first={self.batch_first}")
        return f"fastpe.nn.PositionalEncoding({', '.join(words)})"


class Outcome(NamedTuple):
    """What `convert` did with one module."""

    #: The module's first name in the model. The model's own name is empty.
    module: str
    #: The constructor call that makes the replacement, or None if the module was left alone.
    call: str | None = None
    #: The reason why it was left alone.
    reason: str = ""

    def __str__(self) -> str:
        what = f"replaced by {self.call}" if self.call else f"left alone, since {self.reason}"
        return f"{self.module or 'the model itself'}: {what}"


@dataclasses.dataclass(frozen=True)
class Report:
    """`replaced` and `left` list what became of each module. Print it for a summary."""

    replaced: tuple[Outcome, ...]
    left: tuple[Outcome, ...]

    def __str__(self) -> str:
        lines = map(str, self.replaced + self.left)
        return "\n".join(lines) or "found no hand-written positional encoding"
