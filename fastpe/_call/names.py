"""The types in public signatures: the strings that arguments accept, and the array types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, get_args

import numpy as np

Align = Literal["start", "end"]
Backend = Literal["cpu", "cuda", "portable", "reference"]
ColumnLayout = Literal["interleaved", "halves"]
Convention = Literal["paper", "nerf-code", "shap-e", "nerfstudio", "mip-nerf"]
Interpolation = Literal["linear", "smoothstep"]
Preset = Literal[
    "vaswani", "marian", "tensor2tensor", "whisper", "fairseq", "musicgen", "stable-diffusion"
]

ALIGNS: tuple[Align, ...] = get_args(Align)
BACKENDS: tuple[Backend, ...] = get_args(Backend)
LAYOUTS: tuple[ColumnLayout, ...] = get_args(ColumnLayout)
CONVENTIONS: tuple[Convention, ...] = get_args(Convention)
INTERPOLATIONS: tuple[Interpolation, ...] = get_args(Interpolation)
FLOATS = ("float16", "bfloat16", "float32", "float64")

#: An array of any library, or a nested list. These have no interface in common, so it is `Any`.
Array = Any

# A type variable's default needs typing_extensions, which type checkers bundle.
if TYPE_CHECKING:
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
