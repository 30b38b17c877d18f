"""The types in public signatures: the names that arguments can take, and arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, get_args

import numpy as np

Backend = Literal["cpu", "cuda", "portable", "reference"]
ColumnLayout = Literal["interleaved", "halves"]
Convention = Literal["paper", "nerf-code", "shap-e", "nerfstudio"]
Preset = Literal[
    "vaswani", "marian", "tensor2tensor", "whisper", "fairseq", "musicgen", "stable-diffusion"
]

BACKENDS: tuple[Backend, ...] = get_args(Backend)
LAYOUTS: tuple[ColumnLayout, ...] = get_args(ColumnLayout)
CONVENTIONS: tuple[Convention, ...] = get_args(Convention)
FLOATS = ("float16", "bfloat16", "float32", "float64")

#: An array of any library, or a nested list. What it can do depends on which, so it has no type.
Array = Any

if TYPE_CHECKING:  # checkers bring this package along, for a type variable's default
    from typing_extensions import TypeVar

    Result = TypeVar("Result", covariant=True, default=np.ndarray)
else:
    from typing import TypeVar

    Result = TypeVar("Result", covariant=True)


class Like(Protocol[Result]):
    """An array whose library's operations give a `Result`: a `Tensor` for a `Parameter`, say."""

    def squeeze(self) -> Result: ...


Numbers: TypeAlias = Sequence["float | Numbers"]
ArrayLike: TypeAlias = Like[object] | Numbers
