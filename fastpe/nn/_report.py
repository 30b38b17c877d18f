"""The report in which `convert` says what it did with each module."""

import dataclasses
from typing import NamedTuple

from ..encodings import Sinusoidal


class Doubt(Exception):
    """Raised with the reason why a module must be left alone."""


class Recipe(NamedTuple):
    """The arguments of fastpe's module that does what a hand-written one did on the probes."""

    #: This is None if the table is not sinusoidal.
    encoding: Sinusoidal | None
    scale: float
    dropout: float
    batch_first: bool

    def call(self, rows: int, dim: int, states_axes: bool) -> str:
        """Return the constructor call as source code, without the arguments that are defaults.

        With `states_axes` it has `batch_first` all the same, which loading the old table needs.
        """
        name, words = "LearnedPositionalEncoding", [str(rows), str(dim)]
        if self.encoding is not None:
            changed = [
                f"{field.name}={value!r}"
                for field in dataclasses.fields(self.encoding)
                if (value := getattr(self.encoding, field.name)) != field.default
            ]
            name = "PositionalEncoding"
            words = [f"fastpe.Sinusoidal({', '.join(changed)})"] if changed else []
        if self.scale != 1:
            words.append(f"scale={dim}**0.5" if self.scale == dim**0.5 else f"scale={self.scale}")
        if self.dropout:
            words.append(f"dropout={self.dropout}")
        if states_axes or not self.batch_first:
            words.append(f"batch_first={self.batch_first}")
        return f"fastpe.nn.{name}({', '.join(words)})"


class Outcome(NamedTuple):
    """What `convert` did with one module."""

    #: The module's first name in the model. The model's own name is empty.
    module: str
    #: The constructor call of fastpe's module that computes the same, or None if there is none.
    call: str | None = None
    #: The reason why it was left alone, or empty if it was sped up.
    reason: str = ""

    def __str__(self) -> str:
        what = f"left alone, since {self.reason}" if self.reason else "sped up"
        what += f", and computes what {self.call} does" if self.call else ""
        return f"{self.module or 'the model itself'}: {what}"


@dataclasses.dataclass(frozen=True)
class Report:
    """`replaced` lists the modules that were sped up, and `left` the others. It is printable."""

    replaced: tuple[Outcome, ...]
    left: tuple[Outcome, ...]

    def __str__(self) -> str:
        lines = map(str, self.replaced + self.left)
        return "\n".join(lines) or "found no hand-written positional encoding"
