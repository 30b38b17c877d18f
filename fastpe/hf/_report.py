"""The report in which `patch` says what it did with each rotation and each norm."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .. import _stored
from ..encodings import RMSNorm, Rotary

Status = Literal["exact", "fused", "left"]
_WORDS = {
    "exact": "replaced, with exact angles",
    "fused": "fused with the model's own cos and sin",
    "left": "left alone",
}


class Outcome(NamedTuple):
    """What `patch` did with a norm, or with a rotary module for one layer type and function."""

    module: str
    layer_type: str | None
    function: str | None
    status: Status
    #: The reason why the status is not "exact".
    reason: str = ""
    rotary: Rotary | None = None
    #: What the probe found a norm to be, if it is "exact".
    norm: RMSNorm | None = None

    def __str__(self) -> str:
        names = filter(None, (self.module, self.layer_type, self.function))
        what = f"replaced by {self.norm}" if self.norm else _WORDS[self.status]
        return f"{', '.join(names)}: {what}{f', since {self.reason}' * bool(self.reason)}"


@dataclass(frozen=True)
class Report:
    """`exact`, `fused` and `left` are the `parts` of each status. Print it for a summary."""

    parts: tuple[Outcome, ...]
    norms: tuple[Outcome, ...] = ()
    is_16_bit: bool = False

    @property
    def exact(self) -> tuple[Outcome, ...]:
        return tuple(each for each in self.parts if each.status == "exact")

    @property
    def fused(self) -> tuple[Outcome, ...]:
        return tuple(each for each in self.parts if each.status == "fused")

    @property
    def left(self) -> tuple[Outcome, ...]:
        return tuple(each for each in self.parts if each.status == "left")

    def __str__(self) -> str:
        alike = collections.defaultdict(list)
        for outcome in self.parts + self.norms:
            alike[outcome._replace(module="")].append(outcome.module)
        lines = [
            str(outcome._replace(module=first + f" and {len(rest)} more" * bool(rest)))
            for outcome, (first, *rest) in alike.items()
        ]
        note = "The model is 16-bit, so its last bits can change, and with them a greedy text."
        return "\n".join(lines + [note] * self.is_16_bit)


__getattr__ = _stored.former_names(__name__)
