"""The report in which `patch` says what it did with each rotation."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .. import _stored
from ..encodings import Rotary

Status = Literal["exact", "fused", "left"]
_WORDS = {
    "exact": "replaced, with exact angles",
    "fused": "fused with the model's own cos and sin",
    "left": "left alone",
}


class Outcome(NamedTuple):
    """What `patch` did with one rotary module, for one layer type and one apply function."""

    module: str
    layer_type: str | None
    function: str | None
    status: Status
    #: The reason why the status is not "exact".
    reason: str = ""
    rotary: Rotary | None = None


@dataclass(frozen=True)
class Report:
    """`exact`, `fused` and `left` are the `parts` of each status. Print it for a summary."""

    parts: tuple[Outcome, ...]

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
        for outcome in self.parts:
            alike[outcome._replace(module="")].append(outcome.module)
        return "\n".join(
            f"{first}{f' and {len(rest)} more' * bool(rest)}"
            f"{''.join(f', {each}' for each in (outcome.layer_type, outcome.function) if each)}: "
            f"{_WORDS[outcome.status]}{f', since {outcome.reason}' * bool(outcome.reason)}"
            for outcome, (first, *rest) in alike.items()
        )


__getattr__ = _stored.former_names(__name__)
